"""Check a graph against what TensorRT 10.3, in JetPack 6.1, can parse.

The list is the part of onnx-tensorrt's table of supported operators that classifiers use.
"""

from onnx import ModelProto, TensorProto, numpy_helper

from edgecdl_runtime.errors import InputError

_SUPPORTED = {
    *("Abs", "Add", "And", "ArgMax", "AveragePool", "BatchNormalization", "Cast", "Ceil", "Celu"),
    *("Clip", "Concat", "Constant", "ConstantOfShape", "Conv", "ConvTranspose", "Cos", "CumSum"),
    *("DepthToSpace", "DequantizeLinear", "Div", "Einsum", "Elu", "Equal", "Erf", "Exp", "Expand"),
    *("Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Gemm", "GlobalAveragePool"),
    *("GlobalMaxPool", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity"),
    *("InstanceNormalization", "IsNaN", "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual"),
    *("Log", "LogSoftmax", "MatMul", "Max", "MaxPool", "Mean", "Min", "Mod", "Mul", "Neg", "Not"),
    *("Or", "PRelu", "Pad", "Pow", "QuantizeLinear", "Range", "Reciprocal", "ReduceL1", "ReduceL2"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Relu"),
    *("Reshape", "Resize", "Round", "ScatterElements", "ScatterND", "Selu", "Shape", "Sigmoid"),
    *("Sign", "Sin", "Size", "Slice", "Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt"),
    *("Squeeze", "Sub", "Sum", "Tanh", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where"),
}
_NEED_CONSTANT_AXES = ("CumSum", "Squeeze", "Unsqueeze")


def check_for_tensorrt(model: ModelProto) -> None:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    problems = set()
    for node in model.graph.node:
        if node.domain or node.op_type not in _SUPPORTED:
            problems.add(node.op_type)
        elif "image" in node.input and node.op_type != "Cast":
            problems.add(f"{node.op_type} of uint8")
        elif node.op_type in _NEED_CONSTANT_AXES and not set(node.input[1:]) <= constants.keys():
            problems.add(f"{node.op_type} with computed axes")
        elif node.op_type.endswith("uantizeLinear") and len(node.input) > 2:
            zero = constants[node.input[2]]
            if zero.data_type != TensorProto.INT8 or numpy_helper.to_array(zero).any():
                problems.add("quantisation that is not signed and symmetric")
    if problems:
        raise InputError(
            f"this backbone needs what TensorRT 10.3 may lack ({', '.join(sorted(problems))}); "
            "use --target cpu, or another backbone"
        )
