import numpy as np
import pytest
import torch

from ssnet_torch.runtime.files import atomic_path

WRITERS = [
    lambda path: path.write_bytes(bytes(2**20)),
    lambda path: torch.save(torch.zeros(2**18), path),
    lambda path: np.save(path, np.zeros(2**18)),
]


@pytest.mark.parametrize("write", WRITERS)
def test_running_out_of_room_gives_a_message_and_keeps_the_old_file(tmp_path, write):
    resource = pytest.importorskip("resource")
    (tmp_path / "a.npy").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(OSError, match=r"a\.npy: .*Free some space"), atomic_path(tmp_path / "a.npy") as partial:
            write(partial)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_other_errors_pass_through(tmp_path):
    with pytest.raises(KeyError), atomic_path(tmp_path / "a.txt"):
        raise KeyError
    assert not list(tmp_path.iterdir())
