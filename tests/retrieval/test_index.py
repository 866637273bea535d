import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from filelock import FileLock
from PIL import Image

from ssnet_torch import create_model, replace_head
from ssnet_torch.data import read_image
from ssnet_torch.nn import SecondOrderPool
from ssnet_torch.retrieval import index_images, open_index
from tests.photos import BACKBONE, QUICK, SMALL, stripes, write_classes

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORDS = {"recipe": "roi_bow", "settings": {"num_codewords": 16}}
FILES = ["index.json", "model.ckpt", "compact.safetensors", "descriptors.f32", "images.sqlite"]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_classes(tmp_path / "photos", [4, 4, 4]).resolve()


def each_finds_itself(index, count):
    found, failures = index.search_files(index.paths, top=count + 5)
    assert len(index) == len(found) == count and not failures
    for query, matches in found.items():
        assert len(matches) == count
        assert dict(matches)[query] < 1e-2


@pytest.mark.parametrize("dims", [0, 32])
def test_search_ranks_by_the_distance_between_the_descriptors(dims, photos, device):
    index_images(
        photos, "index", "salient", BACKBONE, pretrained=False, settings=QUICK["salient"], dims=dims, device=str(device)
    )
    index, query = open_index("index", device=device, rerank=False), stripes(1, 99)
    images = [image.to(device) for image in (query, *map(read_image, index.paths))]
    with torch.no_grad():
        descriptors = (index.describer if dims else index.describer.model)(images).cpu()
    distances, order = (descriptors[1:] - descriptors[0]).norm(dim=1).sort()
    for matches in index.search([query, Image.fromarray(query.permute(1, 2, 0).numpy())], top=3):
        assert [match.distance for match in matches] == pytest.approx(distances[:3].tolist(), abs=5e-3)
        assert matches[0].path == index.paths[order[0]]
        assert {match.path.parent.name for match in matches} == {"down"}


def test_only_new_and_changed_files_are_described(photos, monkeypatch):
    index, _ = index_images("photos/across/0.png", "index", **WORDS)
    before = Path("index/descriptors.f32").read_bytes()
    monkeypatch.chdir(photos / "down")
    changes = open_index("../../index").add(["..", "0.png", "../across/../across/0.png"])
    assert (changes.added, changes.updated, changes.unchanged) == (11, 0, 1)
    assert Path("../../index/descriptors.f32").read_bytes().startswith(before)

    shutil.copy("../slanted/1.png", "0.png")
    Path("1.png").write_bytes(b"no longer an image")
    Path("2.png").unlink()
    changes = index.add(photos)
    assert (changes.added, changes.updated, changes.unchanged, changes.dropped) == (0, 1, 9, 1)
    assert ["1.png" in failure for failure in changes.failures] == [True]
    each_finds_itself(index, 10)


@pytest.mark.parametrize("kind", ["recipe", "replace_head"])
def test_a_given_model_is_copied_and_known_again(kind, photos):
    def make():
        if kind == "recipe":
            return create_model("ssnet", BACKBONE, pretrained=False, **SMALL)
        return replace_head(timm.create_model(BACKBONE), "second_order", 3, reduce_to=6)

    model = make()
    index_images(photos / "down", "index", model)
    assert index_images(photos, "index", model)[1].added == 8
    each_finds_itself(open_index("index"), 12)
    if kind == "replace_head":  # Its projection could have been trained without ever being fitted.
        assert all(map(torch.equal, model.parameters(), open_index("index", device="cpu").describer.model.parameters()))
    with pytest.raises(ValueError, match="not the one given"):
        index_images(photos, "index", make())


@pytest.mark.parametrize("other", [{"recipe": "bow"}, {"dims": 7}, {"settings": {"grid_size": 4}}], ids=str)
def test_an_index_refuses_another_model(other, photos):
    index_images(photos, "index", **WORDS)
    assert index_images(photos, "index", **WORDS)[1].unchanged == 12
    with pytest.raises(ValueError, match="The index exists, and its"):
        index_images(photos, "index", **other)


@pytest.mark.parametrize("first", [1, 2])
@pytest.mark.parametrize("recipe", ["gap", "salient"])
def test_an_index_grows_from_very_few_images_and_says_when_it_has_outgrown_them(recipe, first, photos, caplog):
    model = {"backbone": BACKBONE, "pretrained": False, "settings": QUICK[recipe], "dims": 0}
    index_images(sorted(photos.glob("down/*"))[:first], "index", recipe, **model)
    index, _ = index_images(photos, "index")
    each_finds_itself(index, 12)
    assert all(match.path.parent.name == "slanted" for match in index.search([stripes(2, 99)], top=2)[0])
    # Unreduced, gap has nothing to fit.
    assert ("fitted to just" in caplog.text) == (first == 1 and recipe == "salient")


def test_a_folder_of_other_files_is_left_alone(photos):
    (photos / "model.ckpt").write_text("mine")
    with pytest.raises(ValueError, match="not an index"):
        index_images(photos, photos, **WORDS)
    assert (photos / "model.ckpt").read_text() == "mine"


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("name", [*FILES, ".lock", "images.sqlite-journal"])
def test_nothing_is_written_through_a_link(name, link, photos):
    folder, other = shutil.copytree(FIXTURES / "index_format_1", Path("index")), Path("other").resolve()
    index = open_index(folder)
    other.write_bytes(content := (folder / name).read_bytes() if name in FILES else b"mine")
    (folder / name).unlink(missing_ok=True)
    link(folder / name, other)
    for write in (lambda: index_images(photos, folder), lambda: index.add(photos), index.prune):
        with pytest.raises(ValueError, match=f"{name} is a link"):
            write()
    assert other.read_bytes() == content


def test_a_pool_of_ones_own_is_asked_for_before_the_work(photos):
    network = timm.create_model(BACKBONE)
    pool = SecondOrderPool(network.num_features, 6)
    model = replace_head(network, pool, 0)
    for wrong in (None, SecondOrderPool(network.num_features, 5)):
        with pytest.raises(ValueError, match="pool= or backbone="):
            index_images(photos, "index", model, pool=wrong)
    assert not Path("index").exists()
    index_images(photos / "down", "index", model, pool=pool)
    assert index_images(photos, "index", model, pool=pool)[1].added == 8
    each_finds_itself(open_index("index", pool=SecondOrderPool(network.num_features, 6)), 12)
    with pytest.raises(ValueError, match=r"open_index\(folder, pool="):
        open_index("index")


def test_a_network_of_ones_own_is_asked_for_before_the_work(photos):
    network = torch.nn.Conv2d(3, 8, 8, stride=4)
    model = create_model("gap", network, scales=[32])
    with pytest.raises(ValueError, match="pool= or backbone="):
        index_images(photos, "index", model)
    index_images(photos, "index", model, network)
    each_finds_itself(open_index("index", torch.nn.Conv2d(3, 8, 8, stride=4)), 12)


def test_one_array_in_place_of_a_list_is_refused():
    with pytest.raises(ValueError, match="list of images"):
        open_index(FIXTURES / "index_format_1").search(stripes(0, 0).permute(1, 2, 0).numpy())


def test_a_new_index_runs_the_backbone_once_an_image_and_caches_nothing(photos, monkeypatch, tmp_path):
    monkeypatch.setattr("ssnet_torch.retrieval.building.SAMPLE_IMAGES", 8)
    monkeypatch.setenv("SSNET_CACHE", str(tmp_path / "cache"))
    network, sizes = torch.nn.Conv2d(3, 8, 8, stride=4), []
    network.register_forward_hook(lambda _, inputs, __: sizes.extend([inputs[0].shape[-1]] * len(inputs[0])))
    index, changes = index_images(photos, "index", backbone=network, settings={"scales": [36]}, batch_size=5)
    assert sizes.count(36) == changes.added == 12 and not (tmp_path / "cache").exists()
    vectors, paths = index.arrays()
    np.testing.assert_allclose(vectors, index.describe(paths), atol=1e-4)


def test_deep_images_are_indexed_and_searched_on_one_scale(photos, monkeypatch):
    monkeypatch.setattr("ssnet_torch.retrieval.building.SAMPLE_IMAGES", 4)
    for path in (files := sorted(photos.rglob("*.png"))):
        gain = 16 if path == files[0] else 4
        Image.fromarray(np.asarray(Image.open(path).convert("L")).astype(np.uint16) * gain).save(path)
    index_images(photos, "index", **WORDS)
    index = open_index("index")
    assert index.describer.model.intensity_range == [0, 4095]
    each_finds_itself(index, 12)


def test_a_model_that_gives_nan_neither_adds_nor_finds(photos):
    index = open_index(shutil.copytree(FIXTURES / "index_format_1", "index"))
    index.describer.compact[-1].weight[0, 0] = torch.nan
    for use in (index.add, index.search_files, lambda _: index.search([stripes(0, 0)])):
        with pytest.raises(ValueError, match="gave NaN"):
            use(photos)


def test_the_arrays_serve_another_search(photos):
    index, _ = index_images(photos, "index", **WORDS, dims=24)
    index.store.drop([photos / "across/1.png"])
    (vectors, paths), query = index.arrays(), index.describe([stripes(0, 99)])
    assert vectors.shape == (11, 24) and vectors.dtype == np.float32 and vectors.flags.c_contiguous
    np.testing.assert_allclose(vectors, index.describe(paths), atol=1e-5)
    (matches,) = open_index("index", rerank=False).search([stripes(0, 99)], top=11)
    assert [str(path) for path, _ in matches] == paths[np.linalg.norm(vectors - query, axis=1).argsort()].tolist()


def test_an_emptied_index_finds_nothing(photos):
    index, _ = index_images(photos, "index", **WORDS, dims=24)
    shutil.rmtree(photos)
    assert index.prune() == 12 and index.search([stripes(0, 0)]) == [[]] and index.search([]) == []
    assert [array.shape for array in index.arrays()] == [(0, 24), (0,)]


def test_filelock_is_not_relied_on_to_make_the_folder(photos, monkeypatch):
    def lock(path):
        assert path.parent.is_dir()
        return FileLock(path)

    monkeypatch.setattr("ssnet_torch.retrieval.model_files.FileLock", lock)
    assert len(index_images(photos, "new/index", **WORDS)[0]) == 12


def test_two_writers_take_turns(photos):
    shares = [[photos / "across", photos / "down"], [photos / "down", photos / "slanted"]]
    writers = [threading.Thread(target=index_images, args=(share, "index"), kwargs=WORDS) for share in shares]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    each_finds_itself(open_index("index"), 12)


def test_a_crash_at_any_write_is_made_good_by_the_next_run(photos, monkeypatch):
    crashes = []
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: crashes.append(shutil.copytree("index", str(len(crashes)))))
        patch.setattr("ssnet_torch.retrieval.building.SAMPLE_IMAGES", 6)
        index_images(photos, "index", **WORDS)
    assert len(crashes) == 6
    with pytest.raises(ValueError, match="unfinished"):
        open_index("2")
    each_finds_itself(open_index("5"), 6)
    for last in range(6):
        index, changes = index_images(photos, str(last), **WORDS)
        assert changes.unchanged == (6 if last == 5 else 0)
        each_finds_itself(index, 12)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", ["missing", "halved", "zeroed"])
def test_damage_is_named(name, harm, tmp_path):
    file = shutil.copytree(FIXTURES / "index_format_1", tmp_path / "index") / name
    data = file.read_bytes()
    file.unlink()
    if harm != "missing":
        file.write_bytes(data[: len(data) // 2] if harm == "halved" else bytes(len(data)))
    with pytest.raises((ValueError, FileNotFoundError), match=rf"(is damaged|no index).*{name}"):
        open_index(file.parent).search([stripes(0, 0)])


def test_a_newer_format_is_refused_for_reading_and_writing(photos):
    folder = shutil.copytree(FIXTURES / "index_format_1", Path("index"))
    (folder / "index.json").write_text('{"format_version": 3}')
    for use in (lambda: open_index(folder), lambda: index_images(photos, folder)):
        with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
            use()


def test_an_index_of_format_1_gives_the_results_that_it_always_did():
    expected = json.loads((FIXTURES / "matches_format_1.json").read_text())
    found = open_index(FIXTURES / "index_format_1", device="cpu").search([stripes(k, 50) for k in range(3)], top=3)
    for matches, saved in zip(found, expected, strict=True):
        assert {"/".join(path.parts[-2:]): distance for path, distance in matches} == pytest.approx(saved, abs=1e-4)


def test_an_index_of_format_1_takes_more_images_and_keeps_its_matches(photos):
    folder = shutil.copytree(FIXTURES / "index_format_1", "index")
    before = open_index(folder).search([stripes(0, 50)], top=100)[0]
    index, changes = index_images(photos, folder)
    after = dict(open_index(folder).search([stripes(0, 50)], top=100)[0])
    assert changes.added == 12 and len(after) == len(before) + 12
    assert {path: after[path] for path, _ in before} == pytest.approx(dict(before), abs=1e-6)
    (photos / "down/0.png").unlink()
    assert index.add(photos).dropped == 1 and len(open_index(folder)) == len(before) + 11
