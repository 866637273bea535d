import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import Caltech101, ImageFolder

from ssnet_torch.data import ImageSet, UnreadableImage, collate, open_data


def make(root, sizes):
    for folder, size in sizes.items():
        (root / folder).mkdir(parents=True)
        for i in range(size):
            Image.new("RGB", (4 + i, 4)).save(root / folder / f"image_{i + 1:04d}.jpg")
    return root


def test_labels_are_matched_by_name_across_splits(tmp_path):
    make(tmp_path, {"train/ant": 2, "train/bee": 2, "val/bee": 1, "test/ant": 0, "test/bee": 2})
    by_split = {"train": tmp_path / "train", "val": ImageFolder(tmp_path / "val"), "test": tmp_path}
    for splits in open_data(tmp_path), open_data(by_split):
        labels = {split: images.labels.tolist() for split, images in splits.items()}
        assert labels == {"train": [0, 0, 1, 1], "val": [1], "test": [1, 1]}
        assert all(images.classes == ["ant", "bee"] for images in splits.values())


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"ant": 2}, "two classes.*ant"),
        ({"ant": 2, "bee": 2, "fly": 0}, "'fly' has no training images"),
        ({"ant": 2, "bee": 1}, "'bee' has only one"),
        ({"train/ant": 2, "train/bee": 2, "test/fly": 1}, "'fly' is in test but not in train"),
        ({"test/ant": 2, "test/bee": 2}, "no training images"),
    ],
)
def test_data_unfit_for_training_still_serves_a_trained_model(tmp_path, sizes, message):
    with pytest.raises(ValueError, match=message):
        open_data(make(tmp_path, sizes))
    for images in (part.with_classes(["fly", "bee", "ant"]) for part in open_data(tmp_path, training=False).values()):
        assert [images.classes[i] for i in images.labels] == [name.split("/")[-2] for name in images.names]
    with pytest.raises(ValueError, match="Unknown class 'ant'"):
        [part.with_classes(["bee", "fly"]) for part in open_data(tmp_path, training=False).values()]


@pytest.mark.parametrize("source", [lambda root: root, ImageFolder])
def test_unreadable_images(tmp_path, caplog, source):
    make(tmp_path, {"ant": 4, "bee": 3})
    (tmp_path / "ant/image_0002.jpg").write_bytes(b"")
    (tmp_path / "bee/image_0002.jpg").write_bytes(b"")
    with pytest.raises(UnreadableImage, match=r"(?s)ant/image_0002.*bee/image_0002"):
        open_data(source(tmp_path))
    assert open_data(source(tmp_path), skip_unreadable=True)["train"].class_sizes() == {"ant": 3, "bee": 2}
    assert "Skipped 2" in caplog.text
    (tmp_path / "bee/image_0001.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match="'bee' has only one"):
        open_data(source(tmp_path), skip_unreadable=True)


def test_manifests(tmp_path):
    make(tmp_path, {"x": 5})

    def manifest(*rows):
        lines = [f"x/image_{i + 1:04d}.jpg,{row}" for i, row in enumerate(rows)]
        (tmp_path / "list.csv").write_text("\n".join(["path,labels,split", *lines]))
        return tmp_path / "list.csv"

    splits = open_data(manifest("b,train", "a|b,train", "a,train", ",train", "b,test"))
    assert splits["train"].labels.tolist() == [[0, 1], [1, 1], [1, 0], [0, 0]]
    assert splits["test"].multilabel and splits["test"].labels.tolist() == [[0, 1]]
    assert open_data(manifest("b,test"), training=False)["test"].with_classes(["a", "b"]).labels.tolist() == [1]
    assert open_data(manifest("b,test"), training=False)["test"].with_classes(["a", "b"], True).labels.tolist() == [
        [0, 1]
    ]
    with pytest.raises(ValueError, match=r"line 3: .* no label"):
        open_data(manifest("a,train", ",train"))


@pytest.mark.parametrize(
    ("labels", "classes", "expected", "names"),
    [
        (np.array(["b", "a"]), None, [1, 0], ["a", "b"]),
        (torch.tensor([10, 9]), None, [1, 0], ["9", "10"]),
        (np.array([[1.0], [0.0]]), None, [1, 0], ["0", "1"]),
        ([2, 0], ["x", "y", "z"], [2, 0], ["x", "y", "z"]),
        (["x", "y"], ["y", "x"], [1, 0], ["y", "x"]),
        ([{"a", "b"}, []], None, [[1, 1], [0, 0]], ["a", "b"]),
        (np.array([[0, 1, 1], [1, 0, 0]]), None, [[0, 1, 1], [1, 0, 0]], ["0", "1", "2"]),
    ],
)
def test_forms_of_labels(labels, classes, expected, names):
    images = ImageSet.from_paths(["a.jpg", "b.jpg"], labels, classes)
    assert (images.labels.tolist(), images.classes) == (expected, names)
    assert images.labels.dtype == (torch.float32 if images.multilabel else torch.int64)


@pytest.mark.parametrize("labels", [["a"], ["a", None], [0.5, 1], [1, float("nan")]])
def test_bad_labels(labels):
    with pytest.raises(ValueError, match=r"[Ll]abels"):
        ImageSet.from_paths(["a.jpg", "b.jpg"], labels)


def test_unlabelled_images_in_memory_keep_their_sizes():
    images = ImageSet.from_paths([np.zeros((5, 6), np.uint8), Image.new("RGB", (8, 7))])
    ((batch, labels),) = DataLoader(images.subset([1, 0]), batch_size=2, collate_fn=collate)
    assert [image.shape for image in batch] == [(3, 7, 8), (3, 5, 6)] and labels.tolist() == [-1, -1]


def test_a_torchvision_dataset_is_wrapped_without_reading_it_through(tmp_path):
    make(tmp_path / "caltech101/101_ObjectCategories", {"BACKGROUND_Google": 0, "ant": 6, "bee": 5, "fly": 4})
    reads = []
    dataset = Caltech101(tmp_path, transform=lambda image: reads.append(1) or image)
    images = ImageSet.from_dataset(dataset)
    assert images.class_sizes() == {"ant": 6, "bee": 5, "fly": 4} and len(reads) <= 4
    assert images.subset([8]).names == ["8"] and images[8][0].shape == (3, 4, 6)
    joined = ConcatDataset([Subset(dataset, [14, 13]), Subset(dataset, [0, 1])])
    train = open_data(joined)["train"]
    assert (train.classes, train.labels.tolist()) == (["ant", "fly"], [1, 1, 0, 0])


def test_the_labels_that_a_dataset_gives_win_over_its_attributes(tmp_path):
    dataset = TensorDataset(torch.rand(4, 1, 5, 5), torch.tensor([1, 0, 0, 1]))
    assert ImageSet.from_dataset(dataset).labels.tolist() == [1, 0, 0, 1]
    dataset.targets = [0, 0, 1, 1]
    assert ImageSet.from_dataset(dataset).labels.tolist() == [1, 0, 0, 1]
    flipped = ImageFolder(make(tmp_path, {"ant": 1, "bee": 1}), target_transform=lambda label: 1 - label)
    images = ImageSet.from_dataset(flipped)
    assert (images.classes, images.labels.tolist()) == (["0", "1"], [1, 0])


def test_a_batch_of_files_is_read_on_threads_in_order_and_a_bad_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    paths = sorted(make(tmp_path, {"ant": 7}).glob("*/*"))
    loader = DataLoader(ImageSet.from_paths(paths, list(range(7))), batch_size=7, collate_fn=collate)
    images, labels = next(iter(loader))
    assert [image.shape[2] for image in images] == list(range(4, 11))
    assert labels.tolist() == list(range(7))
    paths[4].write_bytes(b"")
    with pytest.raises(UnreadableImage, match=paths[4].name):
        next(iter(loader))
