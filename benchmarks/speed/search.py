"""Exact search of descriptors, against flat searches that do not check near ties."""

import functools
import importlib.util

import torch

from benchmarks.timing import Case
from ssnet_torch.retrieval.search import exact_search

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


def case(device: torch.device, large: bool) -> Case:
    count, size, width = (100, 500_000, 512) if large else (1, 30_000, 512)
    descriptors = torch.randn(size, width)
    descriptors /= torch.linalg.vector_norm(descriptors, dim=1, keepdim=True)
    resident, queries = descriptors.to(device), torch.nn.functional.normalize(torch.randn(count, width, device=device))
    others = {"one product and `topk`": _brute_force(resident)}
    if importlib.util.find_spec("faiss"):
        others["faiss-cpu `IndexFlatL2`"] = _faiss(descriptors)
    return Case(
        f"Exact search in memory, {count} x {size:,} x {width}",
        functools.partial(exact_search, queries, resident, TOP),
        {name: functools.partial(search, queries) for name, search in others.items()},
        _agree,
    )
