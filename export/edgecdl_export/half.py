"""Write FP16 into a graph, wherever it cannot overflow.

Layers run in FP16, and so do the plain operators that follow them. Normalisation, reductions and
the head stay in FP32, as does any node with a value that comes near FP16's largest. That is
measured, since a CPU computes such a graph in FP32 and would never show the overflow.
"""

import copy

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edgecdl_export.anatomy import LAYER_TYPES, backbone_nodes, layers, replace_nodes
from edgecdl_runtime.backends.onnxruntime import open_session
from edgecdl_runtime.frames.images import Pixels

_LIMIT = float(np.finfo(np.float16).max) / 8  # other images may go further than those measured
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Erf"),
    *("Tanh", "Softmax", "MaxPool", "Concat", "Gather", "Reshape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze", "Shape"),
}


def compute_in_half(model: ModelProto, calibration: Pixels) -> ModelProto:
    """Return the graph for a GPU."""
    peaks = _peaks(model, calibration)
    backbone = {node.name for node in backbone_nodes(model)}
    result = copy.deepcopy(model)
    casts = _Casts(result)
    for node in result.graph.node:
        floats = [name for name in (*node.input, *node.output) if name in peaks]
        follows = node.op_type in _FOLLOWERS and casts.halves.intersection(node.input)
        half = (
            node.name in backbone
            and (node.op_type in LAYER_TYPES or bool(follows))
            and all(peaks[name] < _LIMIT for name in floats)
        )
        node.input[:] = [
            casts.convert(name, half) if name in peaks else name for name in node.input
        ]
        if half:
            casts.halves.update(name for name in node.output if name in peaks)
        casts.nodes.append(node)
    replace_nodes(result, casts.nodes)
    return result


def store_in_half(model: ModelProto) -> ModelProto:
    """Return the graph for a CPU, which is faster in FP32: only the file's weights are halved."""
    result = copy.deepcopy(model)
    names = {layer.input[1] for layer in layers(result)}
    casts = []
    for tensor in result.graph.initializer:
        if tensor.name in names and abs(values := numpy_helper.to_array(tensor)).max() < _LIMIT:
            stored = f"{tensor.name}.fp16"
            casts.append(helper.make_node("Cast", [stored], [tensor.name], to=TensorProto.FLOAT))
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), stored))
    replace_nodes(result, [*casts, *result.graph.node])
    return result


class _Casts:
    """The new list of nodes, and each value's copy in the other precision, made once."""

    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self.halves: set[str] = set()
        self._graph = model.graph
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._made: set[str] = set()

    def convert(self, name: str, half: bool) -> str:
        if half == (name in self.halves):
            return name
        copy = f"{name}.fp16" if half else f"{name}.fp32"
        if copy in self._made:
            return copy
        self._made.add(copy)
        if name in self._weights:
            values = numpy_helper.to_array(self._weights[name]).astype(np.float16)
            self._graph.initializer.append(numpy_helper.from_array(values, copy))
        else:
            to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
            self.nodes.append(helper.make_node("Cast", [name], [copy], to=to))
        return copy


def _peaks(model: ModelProto, images: Pixels) -> dict[str, float]:
    """Return the largest magnitude of every FP32 weight, and of every FP32 value on the images."""
    watched = copy.deepcopy(model)
    graph = watched.graph
    computed = {name for node in graph.node for name in node.output}
    names = [
        value.name
        for value in graph.value_info
        if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name in computed
    ]
    outputs = [f"{name}.peak" for name in names]
    for name, output in zip(names, outputs, strict=True):
        graph.node.append(helper.make_node("Abs", [name], [f"{name}.abs"]))
        graph.node.append(helper.make_node("ReduceMax", [f"{name}.abs"], [output], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, []))
    session = open_session(watched.SerializeToString())
    found = np.max([session.run(outputs, {"image": image[None]}) for image in images], 0)
    return dict(zip(names, found.tolist(), strict=True)) | {
        tensor.name: float(abs(numpy_helper.to_array(tensor)).max(initial=0))
        for tensor in graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
