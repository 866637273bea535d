import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import Caltech101, ImageFolder

from ssnet_torch.data import ImageSet, UnreadableImage, collate, hold_out, image_loader, open_data
from tests.photos import stripes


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


def test_a_batch_of_files_is_read_on_threads_in_order_and_a_bad_one_is_named(tmp_path):
    paths = sorted(make(tmp_path, {"ant": 7}).glob("*/*"))
    loader = DataLoader(ImageSet.from_paths(paths, list(range(7))), batch_size=7, collate_fn=collate)
    images, labels = next(iter(loader))
    assert [image.shape[2] for image in images] == list(range(4, 11))
    assert labels.tolist() == list(range(7))
    paths[4].write_bytes(b"")
    with pytest.raises(UnreadableImage, match=paths[4].name):
        next(iter(loader))


@pytest.mark.parametrize("image", [np.zeros((9, 8, 3)), np.zeros((9, 8)), torch.zeros(3, 9, 8), Image.new("L", (8, 9))])
def test_one_image_is_not_taken_for_a_list(image):
    with pytest.raises(ValueError, match="one image"):
        ImageSet.from_paths(image)


def test_stacks_and_columns_are_lists():
    assert len(ImageSet.from_paths(np.zeros((5, 9, 8)))) == 5
    assert len(ImageSet.from_paths(np.zeros((3, 9, 8)), [0, 1, 0])) == 3
    images = ImageSet.from_paths(np.array([["a.jpg"], ["b.jpg"]]), np.array([["y"], ["x"]]))
    assert (images.names, images.labels.tolist()) == (["a.jpg", "b.jpg"], [1, 0])


def test_copies_are_known_whatever_their_name_and_metadata(tmp_path):
    first, second = (Image.fromarray(stripes(0, seed).permute(1, 2, 0).numpy()) for seed in range(2))
    files = {"a.jpg": first, "b.jpg": second, "c.jpg": first, "d.png": first, "e.bmp": first, "f.png": second}
    for name, image in files.items():
        image.save(tmp_path / name, comment=name)
    images = ImageSet.from_paths([tmp_path / name for name in (*files, "gone.jpg", "lost.jpg")])
    assert images.copies().tolist() == [0, 1, 0, 3, 3, 5, 6, 7]
    (tmp_path / "c.jpg").unlink()
    assert pickle.loads(pickle.dumps(images.subset([2, 1, 0]))).copies().tolist() == [0, 1, 0]


def test_many_classes_need_no_matrix_and_many_failures_make_a_short_message(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageSet, "membership", lambda _: pytest.fail("an n x K matrix was made"))
    (tmp_path / "list.csv").write_text("path,labels\n" + "".join(f"{i}.jpg,c{i // 2}\n" for i in range(200)))
    with pytest.raises(UnreadableImage, match=r"(?s)200 image.*0\.jpg: No such file.*and 190 more") as caught:
        open_data(tmp_path / "list.csv")
    assert len(str(caught.value).splitlines()) == 12
    images = ImageSet.from_paths([f"{i}.jpg" for i in range(200)], list(range(100)) * 2)
    assert len(hold_out(images.with_classes(images.classes[::-1]), 0.5)[1]) == 100


def test_rows_may_be_dicts():
    rows = [{"photo": Image.new("L", (4 + i, 4)), "label": "ab"[i % 2], "kind": i // 2} for i in range(4)]
    images = ImageSet.from_dataset(rows)
    assert (images.labels.tolist(), images[3][0].shape) == ([0, 1, 0, 1], (3, 4, 7))
    assert ImageSet.from_dataset(rows, label="kind").labels.tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="columns photo, label, kind is the label"):
        ImageSet.from_dataset(rows, label="other")


def test_hugging_face_datasets_work_as_they_are(tmp_path):
    datasets = pytest.importorskip("datasets")
    paths = [str(path) for path in sorted(make(tmp_path, {"x": 4}).glob("*/*"))]
    features = datasets.Features(photo=datasets.Image(), animal=datasets.ClassLabel(names=["dog", "cat"]))

    def table(photos, labels):
        return datasets.Dataset.from_dict({"photo": photos, "animal": labels}, features=features)

    train = table(paths, [0, 1, 1, 0]).select([3, 2, 1, 0]).with_format("torch")
    parts = {"train": train, "validation": table([Image.new("L", (9, 5))], [1]), "test": table(paths[:1], [-1])}
    splits = open_data(datasets.DatasetDict(parts))
    assert {name: part.labels.tolist() for name, part in splits.items()} == {"train": [0, 1, 1, 0], "val": [1]}
    assert splits["val"].classes == ["dog", "cat"] and splits["val"][0][0].shape == (3, 5, 9)
    assert [image.shape[2] for image in next(iter(image_loader(splits["train"])))[0]] == [7, 6, 5, 4]
    halved = table(paths, [0, 1, 1, 0]).with_transform(lambda b: b | {"photo": [x.reduce(2) for x in b["photo"]]})
    images = ImageSet.from_dataset(halved, label="animal")
    assert (images.classes, images[0][0].shape) == (["dog", "cat"], (3, 2, 2))
