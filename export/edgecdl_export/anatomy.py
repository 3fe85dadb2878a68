"""Find the parts of an exported graph."""

from onnx import ModelProto, NodeProto

LAYER_TYPES = ("Conv", "Gemm", "MatMul")


def backbone_nodes(model: ModelProto) -> list[NodeProto]:
    """Return the nodes before the embedding's L2 norm. From there on, all stays in FP32."""
    nodes = model.graph.node
    (division,) = (node for node in nodes if "embedding" in node.output)
    later, found = {division.input[0]}, []
    for node in nodes:
        if later.intersection(node.input):
            later.update(node.output)
        else:
            found.append(node)
    return found


def layers(model: ModelProto) -> list[NodeProto]:
    """Return the backbone's nodes that multiply their first input by weights, their second."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [
        node
        for node in backbone_nodes(model)
        if node.op_type in LAYER_TYPES and node.input[1] in weights
    ]


def replace_nodes(model: ModelProto, nodes: list[NodeProto]) -> None:
    """Give the graph these nodes, and drop the weights and shapes that no longer belong."""
    graph, used = model.graph, {name for node in nodes for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    for field, values in (("node", nodes), ("initializer", weights), ("value_info", [])):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
