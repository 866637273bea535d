import pytest
import torch

from ssnet_torch.data import ImageSet, hold_out, k_folds, overlap, split_per_class


def image_set(root="data", **sizes):
    labels = [name for name, size in sizes.items() for _ in range(size)]
    return ImageSet.from_paths([f"{root}/{name}/{i}.jpg" for i, name in enumerate(labels)], labels)


def test_split_per_class():
    images = image_set(a=10, b=30)
    splits = split_per_class(images, 4, val_per_class=2, test_per_class=5)
    assert [list(part.class_sizes().values()) for part in splits.values()] == [[4, 4], [2, 2], [4, 5]]
    assert len({name for part in splits.values() for name in part.names}) == 21
    assert split_per_class(images, 4)["test"].class_sizes() == {"a": 6, "b": 26}
    with pytest.raises(ValueError, match=r"needs 11 images.*'a' has 10"):
        split_per_class(images, 10)


@pytest.mark.parametrize(
    "draw",
    [
        lambda images, seed: split_per_class(images, 4, seed=seed)["train"],
        lambda images, seed: hold_out(images, 0.3, seed)[1],
        lambda images, seed: next(k_folds(images, 3, seed))["test"],
    ],
)
def test_splits_depend_on_the_seed_but_not_on_order_or_place(draw):
    images, moved = image_set(a=10, b=30), image_set("moved", a=10, b=30).subset(torch.randperm(40))
    assert set(draw(images, 1).names) == {name.replace("moved", "data") for name in draw(moved, 1).names}
    assert draw(images, 1).names != draw(images, 2).names


def test_hold_out_leaves_each_class_an_image():
    images = image_set(a=1, b=2, c=20)
    assert hold_out(images, 0.2, 0)[1].class_sizes() == {"a": 0, "b": 1, "c": 4}
    assert hold_out(images, 0.99, 0)[0].class_sizes() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("seed", range(5))
def test_hold_out_with_several_labels(seed):
    labels = torch.rand(40, 12, generator=torch.Generator().manual_seed(seed)) < 0.08
    images = ImageSet.from_paths([f"{i}.jpg" for i in range(40)], labels)
    rest, held = hold_out(images, 0.8, seed)
    assert torch.equal(rest.labels.any(0), labels.any(0))
    assert sorted(rest.names + held.names) == sorted(images.names) and len(held) >= 20


def test_k_folds():
    images = image_set(a=7, b=9, c=2)
    folds = list(k_folds(images, 3, 0))
    assert sorted(name for fold in folds for name in fold["test"].names) == sorted(images.names)
    for fold in folds:
        assert sorted(fold["train"].names + fold["test"].names) == sorted(images.names)
        assert len(fold["test"]) == 6 and fold["test"].class_sizes()["b"] == 3 and fold["train"].class_sizes()["c"]
    with pytest.raises(ValueError, match="folds"):
        k_folds(images, 19, 0)


def test_copies_stay_on_one_side():
    pictures = list(torch.rand(12, 3, 4, 4))
    images = ImageSet.from_paths(pictures + [picture.clone() for picture in pictures], ["a", "b"] * 12)
    assert images.copies().tolist() == [*range(12)] * 2
    pairs = [fold.values() for fold in k_folds(images, 3)] + [
        hold_out(images, 1 / 3),
        split_per_class(images, 4).values(),
    ]
    for (train, test), sizes in zip(pairs, [(16, 8)] * 4 + [(8, 4)], strict=True):
        assert (len(train), len(test)) == sizes
        assert {int(name) % 12 for name in train.names}.isdisjoint(int(name) % 12 for name in test.names)
    assert overlap(images.subset(range(5)), images.subset(range(3, 14))) == 4
    with pytest.raises(ValueError, match="'a' has 6, 'b' has 6, not counting copies"):
        split_per_class(images, 6)


def test_sets_without_copies_split_as_they_always_have():
    images = image_set(a=5, b=6)
    drawn = [
        split_per_class(images, 2, seed=3)["train"],
        hold_out(images, 0.4, 3)[1],
        next(k_folds(images, 3, 3))["test"],
    ]
    assert [[images.names.index(name) for name in part.names] for part in drawn] == [
        [0, 2, 6, 7],
        [0, 2, 6, 7],
        [2, 4, 6, 8],
    ]
