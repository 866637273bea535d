import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from ssnet_torch import list_recipes
from ssnet_torch.data import UnreadableImage
from ssnet_torch.estimators import ImageClassifier, ImageEncoder
from tests.photos import BACKBONE, QUICK, labelled, write_classes

OPTIONS = {"backbone": BACKBONE, "settings": QUICK["salient"], "pretrained": False}
PLAIN = OPTIONS | {"recipe": "gap", "settings": QUICK["gap"]}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    paths = sorted(write_classes(tmp_path_factory.mktemp("photos"), [4, 4, 4]).glob("*/*"))
    return paths, [path.parent.name for path in paths]


@pytest.mark.parametrize("recipe", list_recipes())
def test_the_classifier_is_cloned_and_pickled(recipe, photos):
    images, labels = labelled(2, first=30)
    classifier = ImageClassifier(recipe, **OPTIONS | {"settings": QUICK[recipe]}).fit(*photos)
    assert classifier.score(images, classifier.classes_[labels]) > 0.8
    for other in (clone(classifier).fit(*photos), pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_allclose(other.predict_proba(images), classifier.predict_proba(images), atol=1e-5)


@pytest.mark.parametrize("recipe", list_recipes())
def test_the_encoder_works_in_a_cross_validated_pipeline(recipe, photos):
    pipeline = make_pipeline(ImageEncoder(recipe, **OPTIONS | {"settings": QUICK[recipe]}), KNeighborsClassifier(1))
    paths = np.array(photos[0], dtype=str)
    assert cross_val_score(pipeline, paths, photos[1], cv=2, error_score="raise").mean() > 0.6


def test_a_search_over_a_pipeline_reaches_the_encoder_s_settings_and_pickles(photos):
    pipeline = make_pipeline(ImageEncoder(**OPTIONS), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"imageencoder__settings__reduce_to": [4]}, cv=2, error_score="raise").fit(*photos)
    best = search.best_estimator_[0]
    assert (best.model_.blueprint["recipe"], best.model_.blueprint["settings"]["reduce_to"]) == ("salient", 4)
    assert pipeline[0].settings["reduce_to"] == 8
    descriptors = pickle.loads(pickle.dumps(search)).best_estimator_[0].transform(photos[0])
    np.testing.assert_allclose(descriptors, best.transform(photos[0]), atol=1e-6)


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
    images, labels = labelled(2)
    with pytest.raises(ValueError, match="missing labels"):
        ImageClassifier(**PLAIN).fit(images, ["a", "b"] * 2 + [float("nan")] * 2)
    classifier = ImageClassifier(**PLAIN).fit(images, labels)
    with pytest.raises(ValueError, match="one image"):
        classifier.predict(images[0].permute(1, 2, 0).numpy())
    with pytest.raises(ValueError, match="NaN or inf for image 1"):
        classifier.predict([images[0], images[1] * float("nan")])


def test_random_state_follows_scikit_learn():
    images = labelled(1)[0]

    def described(state):
        return ImageEncoder(**PLAIN, random_state=state).fit_transform(images).tolist()

    assert described(3) == described(np.int64(3)) != described(None) != described(None)
    assert described(np.random.RandomState(1)) == described(np.random.RandomState(1))


def test_tables_go_in_and_come_out(photos):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"file": map(str, photos[0]), "kind": photos[1]}, index=range(12, 0, -1))
    columns = make_column_transformer((ImageEncoder(**PLAIN), ["file"]), verbose_feature_names_out=False)
    described = columns.set_output(transform="pandas").fit_transform(table)
    assert list(described.columns[:2]) == ["imageencoder0", "imageencoder1"] and described.index.equals(table.index)
    np.testing.assert_allclose(described, ImageEncoder(**PLAIN).fit_transform(photos[0]), atol=1e-6)
    classifier = ImageClassifier(**PLAIN).fit(table[["file"]], table[["kind"]])
    assert classifier.predict(table["file"]).tolist() == photos[1]


def test_the_cache_serves_repeated_fits_and_never_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("SSNET_CACHE", str(tmp_path))
    (images, labels), others = labelled(2, first=70), labelled(2, first=80)[0]
    classifier = ImageClassifier(**PLAIN, device="cpu").fit(images, labels)
    assert not list(tmp_path.iterdir())
    classifier.fit(images, labels)
    stored = set(tmp_path.rglob("*"))
    classifier.set_params(cache=True).predict(others)
    assert stored and set(tmp_path.rglob("*")) == stored


def test_threads_predict_as_one_does(photos):
    classifier = ImageClassifier(**PLAIN, batch_size=1).fit(*photos)
    expected = classifier.predict_proba(photos[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(classifier.predict_proba, [photos[0][i : i + 3] for i in range(0, 12, 3)] * 2))
    np.testing.assert_allclose(np.concatenate(found), np.tile(expected, (2, 1)), atol=1e-6)


def test_novelty_is_higher_for_a_class_that_was_not_fitted():
    (images, labels), (new, kinds) = labelled(10), labelled(4, first=30)
    known = [image for image, label in zip(images, labels, strict=True) if label < 2]
    novelty = ImageClassifier(**PLAIN).fit(known, labels[labels < 2]).novelty(new)
    assert novelty.shape == (12,) and novelty.min() >= 0 and novelty.max() <= 1
    assert novelty[kinds == 2].min() > np.median(novelty[kinds < 2])
