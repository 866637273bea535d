import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from ssnet_torch.data import UnreadableImage
from ssnet_torch.estimators import ImageClassifier, ImageEncoder
from tests.photos import BACKBONE, SMALL, labelled, write_classes

OPTIONS = {"backbone": BACKBONE, "settings": SMALL, "pretrained": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    paths = sorted(write_classes(tmp_path_factory.mktemp("photos"), [6, 6, 6]).glob("*/*"))
    return paths, [path.parent.name for path in paths]


def test_a_clone_and_a_pickle_give_the_same_probabilities(photos):
    classifier = ImageClassifier(**OPTIONS).fit(*photos)
    images, labels = labelled(2, first=30)
    assert classifier.predict(images).tolist() == classifier.classes_[labels].tolist()
    for other in (clone(classifier).fit(*photos), pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_allclose(other.predict_proba(images), classifier.predict_proba(images), atol=1e-5)


def test_grid_search_reaches_a_recipe_s_settings(photos):
    search = GridSearchCV(ImageClassifier(**OPTIONS), {"settings__reduce_to": [4, 6]}, cv=2).fit(*photos)
    width = search.best_params_["settings__reduce_to"] + 3
    assert search.best_estimator_.model_.out_features == width * (width + 1)
    assert SMALL["reduce_to"] == 8


def test_the_encoder_works_in_a_cross_validated_pipeline(photos):
    pipeline = make_pipeline(ImageEncoder(**OPTIONS), KNeighborsClassifier(1))
    assert cross_val_score(pipeline, np.array(photos[0], dtype=str), photos[1], cv=2).mean() > 0.85


def test_labels_keep_their_kind():
    images, labels = labelled(5)
    numbers = np.array([10, -1, 2])[labels]
    assert ImageClassifier(**OPTIONS).fit(images, numbers).predict(images).tolist() == numbers.tolist()
    several = np.stack([labels < 2, labels > 0], axis=1).astype(int)
    assert ImageClassifier(**OPTIONS).fit(images, several).predict(images).tolist() == several.tolist()


def test_misuse_is_named(photos, tmp_path):
    with pytest.raises(NotFittedError):
        ImageClassifier(**OPTIONS).predict(photos[0])
    with pytest.raises(UnreadableImage, match=r"(?s)gone\.jpg.*lost\.jpg"):
        ImageEncoder(**OPTIONS).fit([tmp_path / "gone.jpg", *photos[0], tmp_path / "lost.jpg"])
