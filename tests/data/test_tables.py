from pathlib import Path

import pytest

from ssnet_torch.data import read_manifest, write_csv


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", ["path", "label", "score"], [[Path("@a.jpg"), "=1+1", -0.5], ["b,c.jpg", "-1", 1]])
    assert (tmp_path / "a.csv").read_bytes() == b"path,label,score\r\n'@a.jpg,'=1+1,-0.5\r\n\"b,c.jpg\",-1,1\r\n"


def test_a_table_reads_back_as_a_manifest(tmp_path):
    write_csv(tmp_path / "a.csv", ["path", "label"], [["é.jpg", "=1+1"]])
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert read_manifest(tmp_path / "a.csv") == [(tmp_path / "é.jpg", ("=1+1",), "train", 2)]


def test_a_failure_leaves_the_earlier_table(tmp_path):
    write_csv(tmp_path / "a.csv", ["x"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "a.csv", ["x"], ([1 / x] for x in (2, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["x\n1\n"]
