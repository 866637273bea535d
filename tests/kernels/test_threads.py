import importlib
import multiprocessing
import sys
import threading

import pytest
import torch

from ssnet_torch.kernels import threads


@pytest.fixture(autouse=True, params=["torch's threads", "a pool"])
def _three_threads(request, monkeypatch):
    if request.param == "a pool":
        monkeypatch.setattr(threads, "_OPENMP_PARALLEL", None)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_a_lazily_negated_tensor_becomes_an_array():
    assert threads.arrays(torch.tensor([2j]).conj().imag)[0].tolist() == [-2]


def shares_run_together(count):
    spans, barrier = [], threading.Barrier(min(max(count, 1), 3), timeout=30)
    threads.parallel_for(lambda start, stop, found: (barrier.wait(), found.append((start, stop))), count, spans)
    return sorted(spans)


@pytest.mark.parametrize(
    ("count", "spans"), [(0, [(0, 0)]), (1, [(0, 1)]), (2, [(0, 1), (1, 2)]), (10, [(0, 3), (3, 6), (6, 10)])]
)
def test_even_shares_run_at_the_same_time(count, spans):
    assert shares_run_together(count) == spans


def test_an_error_in_any_share_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(lambda start, stop: 1 / (stop - 9), 9)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_process_can_use_threads_too():
    shares_run_together(3)
    process = multiprocessing.get_context("fork").Process(target=shares_run_together, args=(3,), daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_an_edit_to_a_constant_in_another_file_takes_effect(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "from constant import VALUE\nfrom ssnet_torch.kernels.threads import jit\nloop = jit(lambda: VALUE)"
    (tmp_path / "loops.py").write_text(source)

    def as_in_a_new_process(value):
        (tmp_path / "constant.py").write_text(f"VALUE = {value}")
        threads._source_digest.cache_clear()
        loop = importlib.import_module("loops").loop
        result = loop()
        del sys.modules["loops"], sys.modules["constant"]
        return result, bool(loop.stats.cache_hits)

    assert [as_in_a_new_process(value) for value in (1, 1, 22)] == [(1, False), (1, True), (22, False)]
