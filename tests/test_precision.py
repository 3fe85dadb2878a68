"""FP16 and INT8 on networks with a planted weakness."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.functional import normalize

from edgecdl_export import Check, Evidence, Source, build
from edgecdl_export.graph import to_onnx
from edgecdl_export.half import compute_in_half
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm

SIZE = 4
IMAGES = np.random.default_rng(0).integers(256, size=(64, SIZE, SIZE, 3), dtype=np.uint8)


class Network(nn.Module):
    """Eight layers. The fourth's input has one channel that is `outlier` times the others."""

    def __init__(self, outlier=1.0, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        linears = [nn.Linear(48, 48, bias=False) for _ in range(8)]
        for layer in linears:
            nn.init.orthogonal_(layer.weight)
        linears[2].weight.data[0] *= outlier
        linears[3].weight.data[:, 0] /= outlier
        for layer in linears[5:]:
            layer.weight.data *= gain
        self.backbone = nn.Sequential(*linears, nn.LayerNorm(48))
        self.mean, self.std = torch.full((3, 1, 1), 128.0), torch.full((3, 1, 1), 64.0)
        self.eval()

    def forward(self, image):
        planes = (image.float().permute(0, 3, 1, 2) - self.mean) / self.std
        embedding = normalize(1000 * self.backbone(planes.flatten(1)[:, None])[:, 0])
        return 16 * embedding[:, :2], embedding


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_int8_keeps_the_sensitive_layer_in_float(target):
    gmm = Gmm.fit("model", np.eye(48)[:2], np.arange(2), 2)
    evidence = Evidence(IMAGES[:32], {"day": Check(IMAGES[32:], np.full(32, -1))}, {})
    covariance = ResidualCovariance.fit([np.eye(48)], [np.eye(48)])
    source = Source(Network(outlier=300), 1, ["a", "b"], SIZE, gmm, covariance, 0.5)
    built = build(source, evidence, "int8", target)
    assert built.int8_layers == (7, 8)
    assert built.parity.mean_embedding_error < 0.1


@pytest.mark.parametrize("gain", [1, 60])
def test_fp16_does_not_overflow_when_it_is_really_computed_in_fp16(gain):
    network = Network(gain=gain)
    model = compute_in_half(to_onnx(network, SIZE), IMAGES[:8])
    onnx.checker.check_model(model, full_check=True)
    values = ReferenceEvaluator(model).run(None, {"image": IMAGES}, intermediate=True)
    types = {node.op_type: set() for node in model.graph.node}
    for node in model.graph.node:
        types[node.op_type].add(values[node.output[0]].dtype.name)
    assert types["MatMul"] == ({"float16"} if gain == 1 else {"float16", "float32"})
    assert types["LayerNormalization"] == types["ReduceL2"] == {"float32"}
    with torch.no_grad():
        np.testing.assert_allclose(values["embedding"], network(torch.tensor(IMAGES))[1], atol=5e-3)
