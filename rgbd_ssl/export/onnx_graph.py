"""Tracing a module to an `onnx.ModelProto`, and adding the computation of a model's input size to one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rgbd_ssl.errors import import_extra, require
from rgbd_ssl.geometry.resize import compute_fitted_grid


def trace_graph(
    model: nn.Module,
    example_inputs: dict[str, Tensor],
    output_names: Sequence[str],
    dynamic_shapes: dict[str, dict[int, str]] | None,
    opset: int,
) -> Any:
    """`dynamic_shapes` names the dynamic axes of each input."""
    program = torch.onnx.export(
        model,
        kwargs=example_inputs,
        input_names=list(example_inputs),
        output_names=output_names,
        opset_version=opset,
        dynamic_shapes=dynamic_shapes,
        verbose=False,
    )
    assert program is not None
    written_opset = program.model.opset_imports[""]  # torch only logs a conversion that fails.
    require(written_opset == opset, f"This model does not convert to opset {opset}. Use --opset {written_opset}.")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with local paths.
    return program.model_proto


class _GridFromImage(nn.Module):
    def __init__(self, size_rule: tuple[int, int, float]) -> None:
        super().__init__()
        self.size_rule = size_rule

    def forward(self, image: Tensor) -> Tensor:
        size = torch.stack([torch.full((), length, dtype=torch.int64) for length in image.shape[2:]])
        return torch.zeros(compute_fitted_grid(size, *self.size_rule).tolist())


def insert_grid_computation(model_proto: Any, size_rule: tuple[int, int, float], opset: int) -> None:
    """Replace the last input, `grid`, with zeros whose shape `size_rule` derives from the first input's size.

    The two parts are traced separately because torch cannot trace a network whose sizes are computed from values.
    """
    onnx = import_extra("onnx", "onnx")
    graph = model_proto.graph
    example_inputs = {"image": torch.zeros(1, 1, 3, 4)}
    dynamic_shapes = {"image": {2: "height", 3: "width"}}
    grid_model = trace_graph(_GridFromImage(size_rule).eval(), example_inputs, ["grid"], dynamic_shapes, opset)
    grid_graph = onnx.compose.add_prefix_graph(grid_model.graph, "size/")
    nodes = [
        onnx.helper.make_node("Identity", [graph.input[0].name], ["size/image"]),
        *grid_graph.node,
        onnx.helper.make_node("Identity", ["size/grid"], [graph.input[-1].name]),
    ]
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(grid_graph.initializer)
    graph.value_info.append(graph.input.pop())
