"""Exact search of descriptors on disk or on the device, against flat searches that hold them all in memory."""

import functools
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import Case
from ssnet_torch.retrieval.search import exact_search
from ssnet_torch.retrieval.store import Rows

TOP = 10


def _faiss(descriptors):
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(descriptors.shape[1])
    index.add(descriptors.numpy())

    def search(queries):
        # Left alone, recent versions use matrix products only for larger batches than these, and are slower.
        faiss.cvar.distance_compute_blas_threshold = 2**30 if len(queries) < 20 else 1
        squares, rows = index.search(queries.cpu().numpy(), TOP)
        return torch.from_numpy(squares).sqrt(), torch.from_numpy(rows)

    return search


def _brute_force(descriptors):
    lengths = torch.linalg.vector_norm(descriptors, dim=1).square()

    def search(queries):
        squares, rows = torch.addmm(lengths, queries, descriptors.T, alpha=-2).topk(TOP, largest=False)
        return (squares + queries.square().sum(1, keepdim=True)).sqrt(), rows

    return search


def _agree(ours, theirs):
    torch.testing.assert_close(ours[0].cpu(), theirs[0].cpu(), rtol=0, atol=1e-5)
    # The others' rounding can swap two rows that are all but equally near.
    assert (ours[1].cpu() == theirs[1].cpu()).float().mean() > 0.99


def _cases(size, width, searches, device):
    descriptors = torch.randn(size, width)
    descriptors /= torch.linalg.vector_norm(descriptors, dim=1, keepdim=True)
    resident = descriptors.to(device)
    others = {"faiss-cpu IndexFlatL2": _faiss(descriptors), "one product": _brute_force(resident)}
    with tempfile.TemporaryDirectory() as folder:
        rows = Rows(Path(folder, "descriptors"), (size, width))
        descriptors.numpy().tofile(rows.path)
        for count, on_disk in searches:
            queries = torch.nn.functional.normalize(torch.randn(count, width, device=device))
            yield Case(
                f"Search, {count} x {size:,} x {width}, {'on disk' if on_disk else 'in memory'}",
                functools.partial(exact_search, queries, rows if on_disk else resident, TOP),
                {name: lambda search=search, queries=queries: search(queries) for name, search in others.items()},
                _agree,
            )


def cases(device):
    # A GPU would only wait for the disk.
    on_disk = device.type == "cpu"
    yield from _cases(1_000_000, 512, [(100, on_disk), (1, True), (1, False)], device)
    yield from _cases(30_011, 1001, [(7, on_disk)], device)
