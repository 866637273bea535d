"""Exact search of descriptors on disk, against flat searches that hold them all in memory."""

import tempfile
from pathlib import Path

import torch

from benchmarks.timing import Case
from ssnet_torch.retrieval.search import exact_search
from ssnet_torch.retrieval.store import Rows

COUNT, WIDTH, TOP = 1_000_000, 512, 10


def _faiss(descriptors):
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(WIDTH)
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


def cases(device):
    descriptors = torch.randn(COUNT, WIDTH)
    descriptors /= torch.linalg.vector_norm(descriptors, dim=1, keepdim=True)
    others = {"faiss-cpu IndexFlatL2": _faiss(descriptors), "one product": _brute_force(descriptors.to(device))}
    with tempfile.TemporaryDirectory() as folder:
        rows = Rows(Path(folder, "descriptors"), (COUNT, WIDTH))
        descriptors.numpy().tofile(rows.path)
        for count in (100, 1):
            queries = torch.nn.functional.normalize(torch.randn(count, WIDTH, device=device))
            yield Case(
                f"Search, {count} x {COUNT:,} x {WIDTH}",
                lambda queries=queries: exact_search(queries, rows, TOP),
                {name: lambda search=search, queries=queries: search(queries) for name, search in others.items()},
                _agree,
            )
