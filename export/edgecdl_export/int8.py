"""Write INT8 into a graph, in the form that its target is fast with.

- TensorRT takes signed, symmetric Q/DQ pairs before each layer, and float biases.
- On a CPU, convolutions stay in unsigned integers from one to the next.
- On a CPU, a transformer's activations are scaled afresh in each run, since their outliers vary.
- On a CPU, weights have 7 bits, so that x86 without VNNI can take its quickest instructions.
"""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edgecdl_export.anatomy import LAYER_TYPES, backbone_nodes, layers, replace_nodes
from edgecdl_export.graph import quiet
from edgecdl_export.rounding import balanced
from edgecdl_runtime.backends.onnxruntime import SEVEN_BITS, open_session
from edgecdl_runtime.formats.card import Target
from edgecdl_runtime.frames.images import Pixels

_FLOAT_SHARES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85)  # of the layers, in the attempts after the first
_FOLLOWERS = ("Add", "Clip", "MaxPool", "Relu")
_RANKING_IMAGES = 8
_LARGEST_WEIGHT = 64  # in steps, with ONNX Runtime's `reduce_range`


def attempts(
    model: ModelProto, target: Target, calibration: Pixels
) -> Iterator[tuple[ModelProto, tuple[int, int]]]:
    """Yield graphs that keep ever more of the most sensitive layers in float.

    With each come the number of its INT8 layers, and the number of all layers.
    """
    every = layers(model)
    dynamic = target == "cpu" and _heaviest_type(model) != "Conv"
    chosen = [layer for layer in every if not dynamic or layer.op_type != "Conv"]

    def attempt(part: list[NodeProto]) -> tuple[ModelProto, tuple[int, int]]:
        names = [layer.name for layer in part]
        quantised = _quantise(model, names, target, None if dynamic else calibration)
        return quantised, (len(part), len(every))

    yield attempt(chosen)
    ranked = by_sensitivity(model, chosen, calibration[:_RANKING_IMAGES])
    for count in sorted({math.ceil(share * len(ranked)) for share in _FLOAT_SHARES}):
        if count < len(ranked):
            yield attempt(ranked[count:])


def by_sensitivity(model: ModelProto, chosen: list[NodeProto], images: Pixels) -> list[NodeProto]:
    """Order layers by how far the embedding moves when only their input is rounded, most first."""
    switched, nodes = copy.deepcopy(model), []
    switches = {layer.name: f"{layer.name}.round" for layer in chosen}
    for node in switched.graph.node:
        if switch := switches.get(node.name):
            parts = [f"{switch}.{part}" for part in ("values", "scale", "zero")]
            rounded, either = f"{switch}.rounded", f"{switch}.either"
            nodes += [
                helper.make_node("DynamicQuantizeLinear", [node.input[0]], parts),
                helper.make_node("DequantizeLinear", parts, [rounded]),
                helper.make_node("Where", [switch, rounded, node.input[0]], [either]),
            ]
            node.input[0] = either
            switched.graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        nodes.append(node)
    replace_nodes(switched, nodes)
    session = open_session(switched.SerializeToString())

    def embed(rounding: str | None) -> np.ndarray:
        feed = {switch: np.array(name == rounding) for name, switch in switches.items()}
        return np.array(session.run(["embedding"], {"image": images, **feed}))

    exact = embed(None)
    return sorted(chosen, key=lambda layer: -float(np.linalg.norm(embed(layer.name) - exact)))


class _Feed:
    def __init__(self, images: Pixels) -> None:
        self._feeds = ({"image": image[None]} for image in images)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)


def _quantise(
    model: ModelProto, names: list[str], target: Target, calibration: Pixels | None
) -> ModelProto:
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    with tempfile.TemporaryDirectory() as scratch, quiet():
        source, result = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(_with_balanced_weights(model, names) if target == "cpu" else model, source)
        if calibration is None:
            quantize_dynamic(
                source,
                result,
                ["MatMul"],
                per_channel=True,
                reduce_range=True,
                nodes_to_quantize=names,
            )
        elif target == "cpu":
            quantize_static(
                source,
                result,
                _Feed(calibration),
                per_channel=True,
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                op_types_to_quantize=[*LAYER_TYPES, *_FOLLOWERS],
                nodes_to_quantize=_with_followers(model, names),
            )
        else:
            quantize_static(
                source,
                result,
                _Feed(calibration),
                per_channel=True,
                op_types_to_quantize=list(LAYER_TYPES),
                nodes_to_quantize=names,
                extra_options={
                    "ActivationSymmetric": True,
                    "WeightSymmetric": True,
                    "QuantizeBias": False,
                    "OpTypesToExcludeOutputQuantization": list(LAYER_TYPES),
                },
            )
        quantised = onnx.load(result)
    quantised.doc_string = SEVEN_BITS if target == "cpu" else ""
    return quantised


def _with_balanced_weights(model: ModelProto, names: list[str]) -> ModelProto:
    """Round the convolutions' weights ourselves. The quantiser then finds them on its steps."""
    result = copy.deepcopy(model)
    chosen = {n.input[1] for n in layers(model) if n.name in names and n.op_type == "Conv"}
    for tensor in result.graph.initializer:
        if tensor.name in chosen:
            weights = balanced(numpy_helper.to_array(tensor), _LARGEST_WEIGHT)
            tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return result


def _with_followers(model: ModelProto, names: list[str]) -> list[str]:
    """Add the nodes that can carry on in integers, because all that they read already is."""
    integers, found = {tensor.name for tensor in model.graph.initializer}, []
    for node in backbone_nodes(model):
        if node.name in names or (node.op_type in _FOLLOWERS and integers.issuperset(node.input)):
            integers.update(node.output)
            found.append(node.name)
    return found


def _heaviest_type(model: ModelProto) -> str:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    totals: Counter[str] = Counter()
    for layer in layers(model):
        totals[layer.op_type] += sizes[layer.input[1]]
    return totals.most_common(1)[0][0]
