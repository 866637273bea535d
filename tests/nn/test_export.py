import pytest
import torch
from torch.testing import assert_close

from ssnet_torch import nn
from tests.nn.layers import LAYERS, POOLS, fitted, inputs


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_exports(name, device):
    """Pools are exported with a dynamic batch, and run at another size."""
    subject, batch = fitted(name, device).eval(), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(subject, inputs(name, device), dynamic_shapes=[batch] * 2 if name in POOLS else None)
    x, mask = inputs(name, device, 5 if name in POOLS else 2)
    mask = None if mask is None else mask.flip(0)
    assert_close(program.module()(x, mask), subject(x, mask))


@pytest.mark.parametrize(
    ("make", "side"),
    [
        (lambda: nn.SecondOrderPool(12, 8), 2),
        (lambda: nn.SecondOrderPool(12, 8, out_features=20), 4),
        (lambda: nn.SpatialPyramidPool(12), 7),
        (lambda: nn.GeMPool(12), 4),
        (lambda: nn.FisherPool(12, 8, 3), 4),
        (lambda: nn.VLADPool(12, 8, 3), 4),
    ],
    ids=["fewer_cells", "fewer_channels", "pyramid", "gem", "fisher", "vlad"],
)
def test_onnx_with_a_dynamic_batch(make, side):
    onnxruntime = pytest.importorskip("onnxruntime")
    pool, maps = make().eval(), torch.randn(5, 12, side, side)
    program = torch.onnx.export(pool, (maps[:2],), dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for batch in (maps, maps[:1]):
        assert_close(torch.from_numpy(session.run(None, {"maps": batch.numpy()})[0]), pool(batch))
