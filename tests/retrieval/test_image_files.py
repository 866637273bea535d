import shutil
from pathlib import Path

import pytest

from ssnet_torch.retrieval import index_images
from tests.photos import stripes, write_classes


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), [3, 3, 3])
    write_classes(Path("drive"), [2, 2], first=10)
    return index_images(["photos", "drive"], "index", "bow", settings={"num_codewords": 8}, dims=16)[0]


def found(index):
    return sorted(match.path for match in index.search([stripes(0, 99)], top=100)[0])


def files(*folders):
    return sorted(path.resolve() for folder in folders for path in Path(folder).rglob("*.png"))


def test_indexing_again_follows_deletions_and_renamings(index):
    Path("photos/across/0.png").unlink()
    Path("photos/across/1.png").rename("photos/across/renamed.png")
    Path("photos/down").rename("photos/moved")
    shutil.rmtree("photos/slanted")
    changes = index.add("photos")
    assert (changes.added, changes.unchanged, changes.dropped) == (4, 1, 8)
    assert found(index) == sorted(index.paths) == files("photos", "drive")
    assert Path("index/descriptors.f32").stat().st_size == 9 * 16 * 4


def test_naming_files_also_drops_their_deleted_neighbours(index):
    Path("photos/across/0.png").unlink()
    assert index.add(["photos/across/1.png"]).dropped == 1
    assert sorted(index.paths) == files("photos", "drive")


def test_a_folder_that_moves_and_leaves_a_link_is_found_once(index):
    Path("drive").rename("elsewhere")
    Path("drive").symlink_to("elsewhere")
    index.add("drive")
    assert found(index) == files("photos", "elsewhere")


@pytest.mark.parametrize(("offline", "mount_point"), [("drive", False), ("drive", True), ("photos/down", True)])
def test_an_offline_folder_is_left_out_of_results_and_loses_nothing(offline, mount_point, index, caplog):
    Path(offline).rename("away")
    if mount_point:
        Path(offline).mkdir()
    assert index.add("photos").dropped == 0
    assert found(index) == files("photos", "drive") and "files are missing" in caplog.text
    Path("away").replace(offline)
    assert len(found(index)) == 13


def test_a_link_to_an_offline_file_loses_nothing(index):
    Path("photos/link.png").symlink_to(Path("drive/down/10.png").resolve())
    index.add("photos")
    Path("drive").rename("away")
    assert len(index.add("photos").failures) == 1 and len(index) == 14


def test_an_index_without_any_of_its_files_still_answers(index, caplog):
    before = found(index)
    shutil.rmtree("photos")
    shutil.rmtree("drive")
    assert found(index) == before and "None of the indexed files" in caplog.text
