import pytest
import torch

from ssnet_torch import create_model
from ssnet_torch.data import ImageSet
from ssnet_torch.training import outputs_for
from tests.photos import BACKBONE, labelled


def test_outputs_are_the_model_s_own_even_inside_compile_s_wrapper():
    model, images = create_model("gap", BACKBONE, 3, pretrained=False, scales=[32]), labelled(2)[0]
    compiled = torch.compile(model, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        for given in (model, compiled):
            torch.testing.assert_close(outputs_for(given, ImageSet.from_paths(images), batch_size=4), model(images))
    with pytest.raises(ValueError, match="from_paths"):
        outputs_for(model, images)
