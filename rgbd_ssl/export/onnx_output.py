"""Recognising an ONNX file that `export_onnx` wrote."""

from pathlib import Path

from rgbd_ssl.errors import import_extra
from rgbd_ssl.outputs import check_output_file

INPUT_NAMES = frozenset(("rgb", "depth", "intrinsics"))
WEIGHT_PREFIXES = ("model.backbone.", "model.depth_", "model.encoder.backbone.", "model.network.")


def check_onnx_output(path: Path) -> None:
    check_output_file(path, _is_exported_graph, "an ONNX export")


def _is_exported_graph(path: Path) -> bool:
    """Decided by the names of its inputs and weights, which are the same in every release."""
    onnx = import_extra("onnx", "onnx")
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except import_extra("google.protobuf.message", "onnx").DecodeError:
        return False
    has_known_weights = any(weight.name.startswith(WEIGHT_PREFIXES) for weight in graph.initializer)
    return has_known_weights and INPUT_NAMES.issuperset(value.name for value in graph.input)
