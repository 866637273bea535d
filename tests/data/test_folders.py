import pytest

from ssnet_torch.data import list_images
from ssnet_torch.data.folders import list_classes


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


def test_clutter_is_skipped_and_other_files_are_counted(tmp_path, caplog):
    cats = touch(tmp_path, "cat/B.JPG", "cat/a b.jfif", "cat/deep/er/c.png")
    summer = touch(tmp_path, "e\u0301te\u0301/1.webp")
    touch(tmp_path, "cat/._B.JPG", ".DS_Store", "__MACOSX/cat/x.jpg", "cat/.ipynb_checkpoints/c.png", "cat/Thumbs.db")
    touch(tmp_path, "notes.txt", "cat/clip.mp4")
    assert list_images(tmp_path) == cats + summer
    assert list_classes(tmp_path) == {"train": {"cat": cats, "\u00e9t\u00e9": summer}}
    assert [message[:21] for message in caplog.messages] == ["Passed over 2 file(s)"] * 2


def test_links_give_no_loops_or_duplicates(tmp_path):
    cat, dog, _ = touch(tmp_path, "data/cat/a.jpg", "data/dog/b.jpg", "outside/c.jpg")
    root = tmp_path / "data"
    (root / "cat/up").symlink_to(root)
    (root / "cat/self").symlink_to(root / "cat/self")
    (root / "fox").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/again").symlink_to(tmp_path / "outside")
    assert list_images([root, dog, str(root / "cat")]) == [cat, dog, root / "fox/c.jpg"]
    assert list_classes(root) == {"train": {"cat": [cat], "dog": [dog], "fox": [root / "fox/c.jpg"]}}


def test_nothing_to_list(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        list_images(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="No images found"):
        list_images(tmp_path)
    touch(tmp_path, "a.jpg")
    with pytest.raises(ValueError, match="no class folders"):
        list_classes(tmp_path)


def test_split_folders(tmp_path, caplog):
    a, b, *_ = touch(tmp_path, "Train/cat/a.jpg", "valid/cat/b.jpg", "extra/c.jpg", "Train/d.jpg")
    assert list_classes(tmp_path) == {"train": {"cat": [a]}, "val": {"cat": [b]}}
    assert "2 image(s) outside the class folders" in caplog.text
    touch(tmp_path, "val/cat/e.jpg")
    with pytest.raises(ValueError, match="name the val split"):
        list_classes(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    bus, train = touch(tmp_path, "bus/a.jpg", "train/b.jpg")
    assert list_classes(tmp_path) == {"train": {"bus": [bus], "train": [train]}}


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("TrainData", "Test Set"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_splits_are_known_by_a_word_of_their_names(tmp_path, train, test):
    a, b, c = touch(tmp_path, f"{train}/cat/a.jpg", f"{train}/dog/b.jpg", f"{test}/dog/c.jpg")
    assert list_classes(tmp_path) == {"train": {"cat": [a], "dog": [b]}, "test": {"dog": [c]}}


def nest(root, outer, inner):
    """So many images in each inner folder of each outer one."""
    touch(root, *(f"{name}/{folder}/{i}.jpg" for name in outer for folder in inner for i in range(outer[name])))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"lernen": 3, "prüfen": 2}, ["cat", "dog"]),
        ({"lernen": 1, "prüfen": 1}, ["cat", "dog", "fox"]),
        ({"train": 1, "holdout": 1}, ["cat", "dog"]),
        ({f"fold_{i}": 1 for i in range(5)}, ["cat", "dog"]),
        ({"a/images": 3, "b/images": 1, "c/images": 1}, ["cat", "dog"]),
    ],
)
def test_splits_of_other_names_are_not_taken_for_classes(tmp_path, outer, inner):
    nest(tmp_path, outer, inner)
    with pytest.raises(ValueError, match="same names: cat, dog"):
        list_classes(tmp_path)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"cat": 4, "dog": 1}, ["2022", "2023", "2024-05"]),
        ({"cat": 1, "dog": 1}, ["day", "night"]),
        ({"cat": 1, "dog": 1}, ["camera1", "camera2", "camera3"]),
        ({"bus": 2, "car": 1, "train": 1}, ["day", "night"]),
        ({"ash": 9, "elm": 1, "fir": 1, "oak": 1}, ["bark", "bud", "fruit", "leaf", "twig"]),
    ],
)
def test_classes_may_all_hold_the_same_folders(tmp_path, outer, inner):
    nest(tmp_path, outer, inner)
    sizes = {name: len(files) for name, files in list_classes(tmp_path)["train"].items()}
    assert sizes == {name: count * len(inner) for name, count in outer.items()}


def test_classes_may_have_folders_of_their_own(tmp_path):
    touch(tmp_path, "freight_train/images/a.jpg", "test_tube/images/a.jpg")
    touch(tmp_path, *(f"{name}/{name}{i}/{eye}/a.jpg" for name in ("ill", "well") for i in (1, 2) for eye in "LR"))
    assert list(list_classes(tmp_path)["train"]) == ["freight_train", "ill", "test_tube", "well"]
