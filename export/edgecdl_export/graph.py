"""Write a model as one self-contained ONNX graph that JetPack 6.1 and later can load."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch import nn

from edgecdl_runtime.errors import InputError, NumericalError, first_line
from edgecdl_runtime.formats.card import METADATA_KEY, Card

OPSET = 18
IR_VERSION = 8


def to_onnx(model: nn.Module, size: int) -> onnx.ModelProto:
    """Export `model`, which maps uint8 (N, S, S, 3) to logits and embeddings, for any N."""
    example = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    try:
        with quiet():
            program = torch.onnx.export(
                model,
                (example,),
                input_names=["image"],
                output_names=["logits", "embedding"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"this backbone cannot be written as ONNX ({first_line(error.__cause__ or error)}); "
            "choose another"
        ) from error
    assert program is not None  # only the legacy exporter returns None
    proto = program.model_proto
    _strip_notes(proto.graph)
    _cast_first(proto.graph)
    proto.ir_version = IR_VERSION
    return proto


def serialise(model: onnx.ModelProto, card: Card | None = None) -> bytes:
    """Return the file, provided that it is what devices are promised."""
    used = {node.domain for node in model.graph.node}
    opsets = [(entry.domain, entry.version) for entry in model.opset_import if entry.domain in used]
    if opsets != [("", OPSET)]:  # the exporter only logs that it could not convert
        raise NumericalError(
            f"the export was not written: it has the opsets {opsets}, not {OPSET}; try other "
            "versions of torch and onnxruntime"
        )
    del model.opset_import[:]
    model.opset_import.add(version=OPSET)
    model.ir_version = IR_VERSION
    onnx.helper.set_model_props(model, _metadata(card) if card else {})
    data = bytes(model.SerializeToString())
    onnx.checker.check_model(data)
    return data


def _metadata(card: Card) -> dict[str, str]:
    """The card, and the same facts under keys that other tools' users look for."""
    return {
        METADATA_KEY: card.to_json().decode(),
        "task": "classify",
        "names": json.dumps(card.classes, ensure_ascii=False),
        "precision": card.precision,
        "imgsz": json.dumps([card.image_size] * 2),
        "resize": "whole frame, bilinear with antialiasing, no crop",
        "Image.BitmapPixelFormat": "Rgb8",
        "Image.ColorSpaceGamma": "SRGB",
        "Image.NominalPixelRange": "NominalRange_0_255",
    }


def _cast_first(graph: onnx.GraphProto) -> None:
    """TensorRT lets nothing but a cast read a uint8 input, so take the batch size further on.

    That is from the transposed planes: ONNX Runtime 1.17 can get the shape of the cast wrong.
    """
    nodes = list(graph.node)
    cast = next(node for node in nodes if node.op_type == "Cast" and "image" in node.input)
    planes = next(node for node in nodes if cast.output[0] in node.input)
    for node in nodes:
        if node.op_type == "Shape" and "image" in node.input:
            node.input[0] = planes.output[0]
    rest = [node for node in nodes if node is not cast and node is not planes]
    graph.ClearField("node")
    graph.node.extend([cast, planes, *rest])


def _strip_notes(graph: onnx.GraphProto) -> None:
    """Drop the exporter's notes: they hold stack traces with local paths, and need IR 10."""
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for item in (graph, *graph.node, *values):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


@contextmanager
def quiet() -> Iterator[None]:
    """The tools' warnings concern their own internals; the parity check judges their results."""
    before, handler = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(handler)  # or their first message would configure logging
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        logging.root.removeHandler(handler)
