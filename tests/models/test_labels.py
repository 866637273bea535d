import torch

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
