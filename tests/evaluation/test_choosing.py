import pytest

from ssnet_torch.cli import main
from ssnet_torch.data.sources import open_data
from ssnet_torch.evaluation.choosing import choose_settings
from tests.photos import write_classes

SMALL = {"reduce_to": 8, "num_codewords": 4, "code_width": 16, "num_segments": 9, "head": "ridge"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), [5, 5, 5])


def test_sharing_stages_leaves_the_lambdas_figures_as_they_are(root):
    images, grid = open_data(root)["train"], {"lambda1": [1, 1000], "lambda2": [1, 100]}
    alone, shared = (
        choose_settings(images, "ssnet_sift_paper", grid, settings=SMALL, share_stages=share) for share in (False, True)
    )
    assert len({trial.metrics["loss"] for trial in alone}) == 4
    assert [trial.settings for trial in shared] == [trial.settings for trial in alone]
    assert [trial.metrics for trial in shared] == [pytest.approx(trial.metrics) for trial in alone]


def test_the_command_ranks_a_setting_that_hides_the_images_last(root, capsys):
    # With all the weight on the coordinates, a feature holds nothing of its patch.
    options = ["--recipe", "fisher_sift", "--set", "num_codewords=2", "--set", "reduce_to=8", "--train-per-class", 4]
    assert main(["choose", root, "--try", "coordinates=[1,0.1]", *options]) == 0
    _, best, worst = (line.split() for line in capsys.readouterr().out.splitlines())
    assert best[2:] == ["--set", "coordinates=0.1"]
    assert float(best[1]) > 85 > 70 > float(worst[1])


@pytest.mark.parametrize(
    ("grid", "message"), [({"lambda1": 10}, "must be a list"), ({"code_width": [8, 12]}, "drop share_stages")]
)
def test_wrong_candidates_are_named(root, grid, message):
    with pytest.raises(ValueError, match=message):
        choose_settings(open_data(root)["train"], "ssnet_sift_paper", grid, settings=SMALL, share_stages=True)
