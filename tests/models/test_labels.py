import pytest
import torch
from torch.utils.data import Subset

from ssnet_torch import create_model, fit
from ssnet_torch.data import ImageSet, image_loader
from tests.photos import BACKBONE, CLASSES, labelled


def small():
    return create_model("gap", BACKBONE, 3, pretrained=False, scales=[32])


def test_fit_takes_names_from_the_loader_and_keeps_none_of_an_earlier_fit():
    images, labels = labelled(2)
    model = fit(small(), image_loader(ImageSet.from_paths(images, labels, CLASSES), 4))
    assert (model.classes, model.multilabel) == (CLASSES, False)
    numbered = image_loader(ImageSet.from_paths(images, labels), 4)
    assert fit(model, numbered).classes == ["0", "1", "2"]
    named = small()
    named.classes = CLASSES
    assert fit(named, numbered).classes == CLASSES


def test_fit_notes_that_the_labels_were_several():
    images, labels = labelled(2)
    assert fit(small(), [(images, 1 - torch.eye(3)[labels])]).multilabel


def test_names_come_through_a_subset_and_for_fewer_classes():
    images, labels = labelled(2)
    named = ImageSet.from_paths(images, labels, CLASSES)
    model = fit(small(), image_loader(Subset(named, range(6))))
    assert model.classes == CLASSES
    two = ImageSet.from_paths(images, ["b", "a", "a"] * 2)
    assert fit(model, image_loader(two)).classes == ["a", "b", "unused 2"]


def test_one_batch_in_place_of_a_list_is_refused():
    with pytest.raises(ValueError, match="takes batches"):
        fit(small(), labelled(2))
