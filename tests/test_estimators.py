import math
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from ssnet_torch import list_recipes, recipe_settings
from ssnet_torch.data import UnreadableImage
from ssnet_torch.estimators import ImageClassifier, ImageEncoder
from tests.photos import BACKBONE, QUICK, SMALL, labelled, write_classes

OPTIONS = {"backbone": BACKBONE, "settings": SMALL, "pretrained": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    paths = sorted(write_classes(tmp_path_factory.mktemp("photos"), [4, 4, 4]).glob("*/*"))
    return paths, [path.parent.name for path in paths]


def other_value(recipe):
    """A setting of the recipe, and a second value for it."""
    name = next(name for name in ("num_codewords", "levels", "alpha", "size") if name in recipe_settings(recipe))
    return name, {"num_codewords": 12, "levels": 2, "alpha": 1.0, "size": 96}[name]


@pytest.mark.parametrize("recipe", list_recipes())
def test_the_classifier_is_searched_cloned_and_pickled(recipe, photos):
    (name, value), (images, labels) = other_value(recipe), labelled(2, first=30)
    untouched = ImageClassifier(recipe, **OPTIONS | {"settings": dict(QUICK[recipe])})
    search = GridSearchCV(untouched, {f"settings__{name}": [value]}, cv=2, error_score="raise").fit(*photos)
    best = search.best_estimator_
    assert best.model_.blueprint["settings"][name] == value
    assert untouched.settings == QUICK[recipe]
    assert best.score(images, best.classes_[labels]) > 0.8
    for other in (clone(best).fit(*photos), pickle.loads(pickle.dumps(best))):
        np.testing.assert_allclose(other.predict_proba(images), best.predict_proba(images), atol=1e-5)


@pytest.mark.parametrize("recipe", list_recipes())
def test_the_encoder_works_in_a_cross_validated_pipeline(recipe, photos):
    pipeline = make_pipeline(ImageEncoder(recipe, **OPTIONS | {"settings": QUICK[recipe]}), KNeighborsClassifier(1))
    paths = np.array(photos[0], dtype=str)
    assert cross_val_score(pipeline, paths, photos[1], cv=2, error_score="raise").mean() > 0.6


def test_a_search_over_a_pipeline_reaches_the_encoder_s_settings_and_pickles(photos):
    pipeline = make_pipeline(ImageEncoder(**OPTIONS), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"imageencoder__settings__reduce_to": [4, 6]}, cv=2).fit(*photos)
    width = search.best_params_["imageencoder__settings__reduce_to"]
    # A triangle for each of three layers, with three channels for the place; and the whole image's averages and theirs.
    averages = sum(search.best_estimator_[0].model_.backbone.channels)
    length = 3 * math.comb(width + 4, 2) + averages + math.comb(width + 1, 2)
    descriptors = pickle.loads(pickle.dumps(search)).best_estimator_[0].transform(photos[0])
    assert descriptors.shape == (len(photos[0]), length)
    np.testing.assert_allclose(descriptors, search.best_estimator_[0].transform(photos[0]), atol=1e-6)


def test_a_search_can_choose_among_recipes(photos):
    grid = [{"recipe": [recipe], "settings": [QUICK[recipe]]} for recipe in ("gap", "bow")]
    search = GridSearchCV(ImageClassifier(**OPTIONS), grid, scoring="neg_log_loss", cv=2).fit(*photos)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_estimator_.model_.blueprint["recipe"] == search.best_params_["recipe"]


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
