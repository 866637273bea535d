from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from ssnet_torch import create_model

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# The number of pictures that each shows, and a last cell that checks what it computed.
EXPECTED = {
    "1_quick_start": (
        4,
        """
import torch
assert (logits.argmax(1) == test.labels).float().mean() > 0.9
assert classifier.score(test.names, test.labels) > 0.9
torch.testing.assert_close(loaded([image])[0], logits[hardest], atol=1e-2, rtol=0)
assert [len(result.labels) for result in results] == [3 * 5 * 8] * 2
""",
    ),
    "2_stages": (
        7,
        """
in_the_cup, on_the_table = saliency[0, labels[0, [90, 230], [185, 360]]]
assert in_the_cup > 2 * on_the_table
assert likeness["GMP"].min() > likeness["mean"].min()
""",
    ),
    "3_fine_tuning": (
        1,
        """
assert (chances.argmax(1) == data.splits["val"].labels).float().mean() > 0.85
assert moved.abs().max() > 0
""",
    ),
    "4_retrieval": (
        6,
        """
torch.testing.assert_close(match[[0, -1]], torch.tensor([1, 0.25]))
assert (predicted == test.labels.numpy()).mean() > 0.85
assert all(found[0].path.parent.name in query for query, found in zip(queries, matches))
""",
    ),
}


@pytest.fixture(scope="module")
def _weights():
    try:
        create_model("gap", "resnet18")
        create_model()
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("_weights")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_quietly_and_leaves_nothing_behind(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")  # The hub may advise logging in.
    notebook, (pictures, check) = nbformat.read(path, as_version=4), EXPECTED[path.stem]
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs before committing."
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert list(tmp_path.iterdir()) == []
