import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from ssnet_torch.retrieval import exact_search
from ssnet_torch.retrieval.store import Rows


def brute_force(queries, descriptors, top, skip=()):
    distances = cdist(queries.double(), descriptors.double())
    distances[:, skip] = np.inf
    rows = distances.argsort(1, stable=True)[:, : min(top, len(descriptors) - len(skip))]
    return np.take_along_axis(distances, rows, 1), rows


@pytest.mark.parametrize("seed", range(12))
def test_equals_brute_force_at_random_shapes(seed, device, tmp_path):
    rng = np.random.default_rng(seed)
    count, width, top, block = (int(rng.integers(1, high)) for high in (300, 40, 30, 80))
    queries, descriptors = torch.randn([0, 1, 7, 1100][seed % 4], width), torch.randn(count, width)
    skip = rng.permutation(count)[: [0, count // 2, count - 1][seed % 3]].tolist()
    descriptors.numpy().tofile(tmp_path / "rows")
    expected = brute_force(queries, descriptors, top, skip)
    for source in (descriptors, Rows(tmp_path / "rows", (count, width))):
        found = exact_search(queries.to(device), source, top, skip=torch.tensor(skip).long(), block_size=block)
        np.testing.assert_allclose(found[0].cpu(), expected[0], rtol=1e-5)
        picked = np.take_along_axis(cdist(queries.double(), descriptors.double()), found[1].cpu().numpy(), 1)
        np.testing.assert_allclose(picked, expected[0], rtol=1e-6)


@pytest.mark.parametrize("count", [9, 19])
def test_near_copies_are_told_apart_and_exact_ones_keep_their_order(count, device):
    descriptors = 100 + 1e-3 * torch.randn(200, 64)
    descriptors[[150, 20, 90]] = descriptors[7].clone()
    with torch.autocast(device.type, torch.bfloat16):
        distances, rows = exact_search(descriptors[:count].to(device), descriptors, 6, block_size=64)
    np.testing.assert_array_equal(rows.cpu(), brute_force(descriptors[:count], descriptors, 6)[1])
    assert rows[7, :4].tolist() == [7, 20, 90, 150]
    assert not distances[:, 0].any()


@pytest.mark.parametrize("offset", [0, 30])
def test_many_queries_among_close_rivals_get_the_exact_rows(offset, device):
    centres = torch.nn.functional.normalize(torch.randn(300, 64))
    descriptors = offset + centres.repeat(20, 1) + 3e-3 * torch.randn(6000, 64)
    found = exact_search((offset + centres[:40]).to(device), descriptors, 5, block_size=2000)[1]
    np.testing.assert_array_equal(found.cpu(), brute_force(offset + centres[:40], descriptors, 5)[1])


@pytest.mark.parametrize("seed", range(10))
def test_long_searches_by_many_queries_equal_brute_force(seed, device):
    rng = np.random.default_rng(seed)
    count, width, top = int(rng.integers(12, 70)), int(rng.integers(1, 90)), int(rng.integers(1, 5))
    # Whole numbers give many exact ties, and the offset makes products cancel.
    queries, descriptors = (torch.randint(5, (n, width)) + [0.0, 4096.0][seed % 2] for n in (count, 3001))
    skip = rng.permutation(3001)[:300].tolist()
    found = exact_search(queries.to(device), descriptors, top, skip=torch.tensor(skip), block_size=397)
    expected = brute_force(queries, descriptors, top, skip)
    np.testing.assert_allclose(found[0].cpu(), expected[0], rtol=1e-6)
    np.testing.assert_array_equal(found[1].cpu(), expected[1])


@pytest.mark.parametrize("width", [2, 64])
def test_products_of_rounded_inputs_change_nothing(width, monkeypatch):
    def coarse_product(bias, a, b, alpha):
        calls.append(alpha)
        return bias + alpha * a.bfloat16().float() @ b.bfloat16().float()

    calls = []
    monkeypatch.setattr(torch, "addmm", coarse_product)
    descriptors = (torch.randn(30, width).repeat(50, 1) * 1024 + torch.randn(1500, width) * 8).round()
    found = exact_search(descriptors[:40], descriptors, 10, block_size=400)[1]
    np.testing.assert_array_equal(found, brute_force(descriptors[:40], descriptors, 10)[1])
    assert calls


def test_rows_that_come_ever_so_slightly_nearer_are_found(device):
    queries = 10 * torch.randn(20, 50)
    steps = 1 - 1e-4 * torch.arange(30.0)
    descriptors = (queries + steps[:, None, None] * torch.nn.functional.normalize(torch.randn(20, 50))).flatten(0, 1)
    assert exact_search(queries.to(device), descriptors, 1, block_size=20)[1][:, 0].tolist() == list(range(580, 600))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_late_in_a_long_search_is_named(value, device):
    descriptors = torch.randn(1000, 20)
    descriptors[-1, -1] = value
    with pytest.raises(ValueError, match="NaN or inf"):
        exact_search(torch.randn(20, 20, device=device), descriptors, 1, block_size=100)


def test_one_query_in_float64_and_strided(device):
    queries, descriptors = torch.randn(5, 1, dtype=torch.float64).T, torch.randn(5, 103, dtype=torch.float64).T
    distances, rows = exact_search(queries.to(device), descriptors, 4)
    np.testing.assert_allclose(distances.cpu(), brute_force(queries, descriptors, 4)[0], rtol=1e-12)
    np.testing.assert_array_equal(rows.cpu(), brute_force(queries, descriptors, 4)[1])


def test_reads_one_block_at_a_time():
    class Watched:
        shape, longest = (1000, 4), 0

        def __getitem__(self, rows):
            self.longest = max(self.longest, rows.stop - rows.start)
            return torch.arange(1000.0)[rows, None].expand(-1, 4)

    source = Watched()
    assert exact_search(torch.full((1, 4), 998.9), source, 2, block_size=50)[1].tolist() == [[999, 998]]
    assert source.longest == 50


@pytest.mark.parametrize(
    ("descriptors", "top", "message"),
    [(torch.ones(5, 3), 1, r"\(n, F\)"), (torch.ones(5, 2), 0, "top"), (torch.full((5, 2), torch.nan), 1, "NaN")],
)
@pytest.mark.parametrize("count", [1, 20])
def test_wrong_input_is_named(count, descriptors, top, message):
    with pytest.raises(ValueError, match=message):
        exact_search(torch.ones(count, 2), descriptors, top)
