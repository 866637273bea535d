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
