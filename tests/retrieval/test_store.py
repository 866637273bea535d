import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

from ssnet_torch.retrieval.store import Store


def filled(folder, count=10):
    """A store in which the image named k has the descriptor (k, k)."""
    folder.mkdir(exist_ok=True)
    store = Store(folder, 2)
    store.create()
    store.append([Path(str(k)) for k in range(count)], ["stamp"] * count, torch.arange(count)[:, None].expand(-1, 2))
    return store


def contents(snapshot):
    paths = snapshot.paths_of(row for row in range(snapshot.rows.shape[0]) if row not in snapshot.dropped)
    assert all(snapshot.rows[row : row + 1].tolist() == [[int(path.name)] * 2] for row, path in paths.items())
    return sorted(int(path.name) for path in paths.values())


def check_closed(store, kept):
    with store.reading() as snapshot:
        assert contents(snapshot) == kept and not snapshot.dropped
    assert (store.folder / "descriptors.f32").stat().st_size == 8 * len(kept)


@pytest.mark.parametrize("dropped", [[], [0], [9], [1, 2, 8], [0, 1, 2, 3, 4, 5, 7], range(10)], ids=str)
def test_closing_gaps_keeps_each_image_with_its_descriptor(dropped, tmp_path):
    store = filled(tmp_path)
    store.drop(Path(str(k)) for k in dropped)
    store.close_gaps()
    check_closed(store, [k for k in range(10) if k not in dropped])


def test_a_reader_keeps_its_rows_while_a_writer_waits(tmp_path):
    store = filled(tmp_path)
    writer = threading.Thread(target=lambda: (store.drop([Path("0"), Path("1")]), store.close_gaps()))
    with store.reading() as snapshot:
        writer.start()
        writer.join(0.3)
        assert writer.is_alive() and contents(snapshot) == list(range(10))
    writer.join()
    check_closed(store, list(range(2, 10)))


def test_a_crash_at_any_line_of_closing_gaps_leaves_a_whole_store(tmp_path):
    def keep_the_files(frame, *_):
        if frame.f_code.co_name == "close_gaps":
            crashes.append(Store(shutil.copytree(store.folder, tmp_path / str(len(crashes))), 2))
            return keep_the_files

    store, crashes, tracer = filled(tmp_path / "store", 6), [], sys.gettrace()
    store.drop([Path("0"), Path("2"), Path("5")])
    sys.settrace(keep_the_files)
    try:
        store.close_gaps()
    finally:
        sys.settrace(tracer)
    assert len({(crash.folder / "descriptors.f32").read_bytes() for crash in crashes}) == 4
    for crash in crashes:
        with crash.reading() as snapshot:
            assert contents(snapshot) == [1, 3, 4]
        crash.close_gaps()
        check_closed(crash, [1, 3, 4])
