import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ssnet_torch.cli import main
from ssnet_torch.retrieval import open_index
from tests.photos import write_classes

CONFIGS = Path(__file__).parents[2] / "lightning_configs"
WORDS = ["--set", "num_codewords=16"]


@pytest.fixture(autouse=True)
def _among_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), [6, 6, 6])


def test_index_and_search_keep_the_good_files_and_name_the_bad(capsys):
    Path("photos/half.png").write_bytes(Path("photos/down/0.png").read_bytes()[:300])
    Image.new("RGB", (50, 50), "red").save("=plain.png")
    assert main(["index", "photos", "=plain.png", "--out", "index", "--recipe", "roi_bow", *WORDS]) == 1
    out, err = capsys.readouterr()
    assert "19 added" in out and err.count("half.png") == 1

    Path("photos/down/5.png").unlink()
    queries = ["photos/half.png", "photos/down/1.png", "=plain.png"]
    assert main(["search", "index", *queries, "--top", 6, "--out", "found.csv", "--sheet", "found.png"]) == 1
    assert "half.png" in capsys.readouterr().err
    rows = list(csv.DictReader(Path("found.csv").read_text().splitlines()))
    assert list(rows[0]) == ["query", "rank", "path", "distance"]
    assert [(row["query"], row["rank"]) for row in rows[5:7]] == [("'=plain.png", "6"), (str(Path(queries[1])), "1")]
    assert Path(rows[0]["path"]) == Path("=plain.png").resolve() and float(rows[0]["distance"]) < 1e-5
    assert {Path(row["path"]).parent.name for row in rows[6:9]} == {"down"}
    sheet = np.asarray(Image.open("found.png"))
    red = (sheet == (255, 0, 0)).all(2)
    assert red.sum() == red[: len(sheet) // 2, : 2 * sheet.shape[1] // 7].sum() == 2 * 50 * 50

    assert main(["search", "index", "=plain.png", "--sheet", "bare"]) == 0 and Image.open("bare").format == "PNG"
    assert main(["search", "index", "=plain.png", "--sheet", "=plain.png"]) == 1
    assert Image.open("=plain.png").size == (50, 50)
    Path("photos/across/5.png").unlink()
    assert main(["index", "photos/down", "--out", "index", "--prune"]) == 0
    assert "holds 17 images: 0 added, 0 updated, 5 unchanged, 2 dropped" in capsys.readouterr().out


def test_search_replaces_its_own_results_and_no_other_file(capsys):
    assert main(["index", "photos", "--out", "index", "--recipe", "bow", *WORDS]) == 0
    Path("labels.csv").write_text("path,label\n")
    search = ["search", "index", "photos/down/0.png", "--top", 1]
    for sheet in ("found.png", "found.jpg") * 2:
        assert main([*search, "--out", "found.csv", "--sheet", sheet]) == 0
    assert main(["index", "found.png", "--out", "index"]) == 0
    for name in ("index/model.ckpt", "index/index.json", "photos/across/3.png", "labels.csv", "found.png"):
        before = Path(name).read_bytes()
        for option in ("--out", "--sheet"):
            assert main([*search, option, name]) == 1 and "would overwrite" in capsys.readouterr().err
        assert Path(name).read_bytes() == before


def test_re_ranking_and_skipping_missing_files_can_be_switched_off(capsys):
    def distances(*options):
        assert main(["search", "index", "photos/down/0.png", "--top", 20, *options]) == 0
        out, err = capsys.readouterr()
        assert "Device: " in err
        return {Path(row["path"]): float(row["distance"]) for row in csv.DictReader(out.splitlines(), delimiter="\t")}

    assert main(["index", "photos", "--out", "index", "--recipe", "bow", *WORDS]) == 0
    assert "Device: " in capsys.readouterr().err
    vectors, paths = open_index("index").arrays()
    query = vectors[paths == str(Path("photos/down/0.png").resolve())]
    euclidean = dict(zip(map(Path, paths), np.linalg.norm(vectors - query, axis=1), strict=True))
    assert distances("--no-rerank") == pytest.approx(euclidean, abs=1e-5)
    assert sum(distances().values()) < 0.99 * sum(euclidean.values())
    Path("photos/down/1.png").unlink()
    assert (len(distances()), len(distances("--no-skip-missing"))) == (17, 18)


@pytest.mark.parametrize("recipe", ["bow", "roi_bow"])
def test_a_trained_checkpoint_can_index(recipe, capsys):
    options = ["--data.root", "photos", "--out", "run", "--trainer.devices", 1, "--model.settings.num_codewords", 16]
    assert main(["fit", "--config", CONFIGS / f"{recipe}.yaml", *options]) == 0
    assert main(["index", "photos", "--out", "index", "--checkpoint", "run/best.ckpt"]) == 0
    Path("run/best.ckpt").unlink()
    assert main(["search", "index", "photos/slanted/2.png", "--top", 3]) == 0
    assert [line.count("slanted") for line in capsys.readouterr().out.splitlines()[-4:]] == [0, 2, 2, 2]


def test_evaluate_scores_retrieval():
    options = ["--task", "retrieval", "--recipes", "bow,roi_bow", "--dims", 24, "--json", "scores.json", *WORDS]
    assert main(["evaluate", "photos", *options]) == 0
    for result in json.loads(Path("scores.json").read_text())["results"].values():
        # An image has five others of its class.
        assert result["runs"][0]["precision_at_10"] == pytest.approx(0.5, abs=0.05)
        assert result["descriptor_length"] == 24 and result["map"]["mean"] > 0.8


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("search nowhere photos", "no index in"),
        ("index empty.png --out index --recipe bow", "None of the images can be read"),
        ("search index photos --out both --sheet both", "its own file"),
        ("index photos --out empty.png", "is a file"),
        ("index photos --out index --recipe bow --dims 100000", "dims must be"),
        ("evaluate photos --task retrieval --folds 3", "--folds goes with --task classification"),
        ("evaluate photos --dims 64", "--dims goes with --task retrieval"),
    ],
)
def test_mistakes_are_named(command, message, capsys):
    Path("empty.png").touch()
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
