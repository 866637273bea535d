import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score

from ssnet_torch.retrieval import evaluate_retrieval, exact_search, index_images, retrieval_metrics
from ssnet_torch.retrieval.reranking import reranked
from tests.photos import BACKBONE, write_classes


def by_loops(query, descriptors):
    """Each row's distance, by the steps in docs/retrieval.md."""
    distances = np.linalg.norm(descriptors - query, axis=1)
    shortlist = distances.argsort()[:256]
    averages = points = [query, *descriptors[shortlist]]
    neighbours = [np.argsort(-(np.array(points) @ point))[:11] for point in points]
    for _ in range(2):
        sums = [
            sum(max(0, point @ points[j]) * (1 - rank / 11) * averages[j] for rank, j in enumerate(own))
            for point, own in zip(points, neighbours, strict=True)
        ]
        averages = [total / np.linalg.norm(total) for total in sums]
    for row, average in zip(shortlist, averages[1:], strict=True):
        plain = distances[row]
        distances[row] = np.clip(np.sqrt(plain * np.linalg.norm(average - averages[0])), plain / 2, plain)
    return distances


def clusters(count, spread):
    labels = torch.arange(count) % 8
    return F.normalize(torch.randn(8, 24)[labels] + spread * torch.randn(count, 24)), labels


@pytest.mark.parametrize("count", [1, 7, 300])
def test_equals_the_steps_written_as_loops(count, device):
    points = clusters(count + 2, 1)[0].double()
    queries, descriptors = points[:2].to(device), points[2:]
    found = reranked(queries, descriptors, *exact_search(queries, descriptors, count))
    for query, distances, rows in zip(points[:2], *(part.cpu() for part in found), strict=True):
        expected = by_loops(query.numpy(), descriptors.numpy())
        np.testing.assert_allclose(distances, np.sort(expected), rtol=1e-6)
        np.testing.assert_allclose(distances, expected[rows.numpy()], rtol=1e-6)


def test_an_image_and_its_copies_come_first_at_no_distance(device):
    descriptors = clusters(100, 0.3)[0]
    descriptors[50], descriptors[70] = descriptors[3], 0
    queries = descriptors[[3, 70]].to(device)
    distances, rows = reranked(queries, descriptors, *exact_search(queries, descriptors, 100))
    assert rows[0, :2].tolist() == [3, 50] and rows[1, 0] == 70
    assert (distances == 0).sum(1).tolist() == [2, 1] and distances.isfinite().all()


def test_it_helps_where_classes_are_noisy_clusters():
    descriptors, labels = clusters(200, 1)
    plain, better = (retrieval_metrics(descriptors, labels, rerank=rerank)["map"] for rerank in (False, True))
    assert better > plain + 0.05


def test_evaluation_scores_what_an_index_of_the_other_images_finds(tmp_path):
    photos, settings = write_classes(tmp_path / "photos", [5, 5, 5]).resolve(), {"scales": [32]}
    # With the classes mixed up, the score depends on the whole ranking.
    for name in ("0.png", "1.png"):
        (photos / "down" / name).rename(photos / "across" / f"down{name}")
    (result,) = evaluate_retrieval(photos, ["gap"], BACKBONE, settings=settings, pretrained=False, progress=False)
    index, _ = index_images(photos, tmp_path / "index", "gap", BACKBONE, settings=settings, pretrained=False)
    for index.rerank, name in ((True, "map"), (False, "plain_map")):
        scores = []
        for query in index.paths:
            index.store.drop([query])
            paths, distances = zip(*index.search([query], top=100)[0], strict=True)
            scores.append(average_precision_score([p.parent == query.parent for p in paths], -np.array(distances)))
            index.add([query])
        assert result.runs[0][name] == pytest.approx(np.mean(scores), abs=1e-4)
    assert result.runs[0]["map"] != result.runs[0]["plain_map"]
