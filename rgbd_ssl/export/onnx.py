"""A model as an ONNX graph."""

import copy
import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from timm.models.hiera import MaskUnitAttention
from torch import Tensor, nn

from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.errors import InputError, get_first_line, import_extra, require
from rgbd_ssl.evaluation.inference import get_evaluation_short_side
from rgbd_ssl.export.onnx_graph import insert_grid_computation, trace_graph
from rgbd_ssl.export.onnx_output import check_onnx_output
from rgbd_ssl.export.onnx_precision import check_float16_range, convert_to_float16
from rgbd_ssl.files import PathLike, write_atomically
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.geometry.resize import fit_size_to_stride
from rgbd_ssl.modules.downstream import DownstreamModel, OnnxSignature

MAX_RELATIVE_ERROR = 1e-3
MAX_FLOAT16_RELATIVE_ERROR = 2e-2
MAX_INPUT_SIZE = 4096
DEFAULT_OPSET = 20
OPSETS = range(18, 24)
"""torch's exporter implements its operators from opset 18 on."""
DYNAMIC_TRACING_SIZE = (261, 325)
"""No multiple of a stride or window size, and no feature map has a length of 1, which tracing would specialise."""
DYNAMIC_TRACING_GRID = (9, 11)
DYNAMIC_TEST_SHAPES = ((1, 131, 75), (1, 24, 32))
"""(batch size, height, width)."""
INPUT_NAMES = {"colour": ("rgb",), "depth": ("depth",), "both": ("rgb", "depth")}


class _ExportWrapper(nn.Module):
    """A float32 CPU copy of a model, with plain tensors as outputs."""

    def __init__(self, model: Encoder | DownstreamModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).float().cpu().eval()
        for module in self.model.modules():
            if isinstance(module, MaskUnitAttention):  # Hiera's is 5-D, and the exporter's fused attention is 4-D.
                module.fused_attn = False

    def forward(
        self,
        rgb: Tensor | None = None,
        depth: Tensor | None = None,
        intrinsics: Tensor | None = None,
        grid: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """The shape of `grid` is the size at which a downstream model runs, in units of its stride."""
        if isinstance(self.model, Encoder):
            return self.model.encode(rgb, depth, intrinsics)[:2]
        if grid is None:
            return self.model.forward_onnx(rgb, depth, intrinsics)
        model: Any = self.model
        _, stride, _ = model.get_onnx_signature().size_rule
        return model.forward_onnx(rgb, depth, intrinsics, (stride * grid.shape[0], stride * grid.shape[1]))


def export_onnx(
    model: Encoder | DownstreamModel,
    path: PathLike,
    inputs: str = "both",
    size: Sequence[int] | None = None,
    intrinsics: bool = False,
    *,
    dynamic: bool = False,
    fp16: bool = False,
    opset: int = DEFAULT_OPSET,
) -> tuple[int, int]:
    """Write the graph to `path` after verifying it in onnxruntime against torch. Returns its (height, width).

    dynamic: the graph takes any height and width, and `size` is only one of those that are verified.
    fp16: the encoder's weights and activations are float16. The inputs and outputs stay float32.
    """
    onnxruntime: Any = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    path = Path(path)
    inputs = _resolve_inputs(model, inputs)
    signature = _get_signature(model)
    height, width = size or signature.default_size
    require(path.suffix == ".onnx", f"{path} must end in .onnx.")
    check_onnx_output(path)
    require(
        min(height, width) > 0 and max(height, width) <= MAX_INPUT_SIZE,
        f"An ONNX input's height and width are limited to 1 to {MAX_INPUT_SIZE}, got size={(height, width)}.",
    )
    require(opset in OPSETS, f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset!r}.")
    require(
        not dynamic or isinstance(model, Encoder) or signature.size_rule,
        f"Only an encoder or a pyramid segmenter can have a dynamic height and width, and this {model.kind} cannot. "
        "Leave out --dynamic, and export once for each --size.",
    )
    if intrinsics and inputs == "colour" and not signature.needs_intrinsics:
        raise InputError("Intrinsics only matter with depth, got inputs=colour. Leave out --intrinsics.")
    input_names = list(INPUT_NAMES[inputs])
    if intrinsics or signature.needs_intrinsics:
        input_names.append("intrinsics")

    reference_model = _ExportWrapper(model)
    exported_model = _ExportWrapper(model)
    # Shapes other than the traced one verify that the dimensions are dynamic.
    tracing_shape = (2 if signature.batched else 1, *(DYNAMIC_TRACING_SIZE if dynamic else (height, width)))
    test_shapes = [(3 if signature.batched else 1, height, width), *(DYNAMIC_TEST_SHAPES if dynamic else ())]
    tracing_inputs = _create_example_inputs(input_names, *tracing_shape)
    max_error = MAX_FLOAT16_RELATIVE_ERROR if fp16 else MAX_RELATIVE_ERROR
    set_flags = {"--dynamic": dynamic, "--fp16": fp16, "--opset": opset != DEFAULT_OPSET}
    remedy = f" Try without {' or '.join(filter(set_flags.get, set_flags))}." if any(set_flags.values()) else ""

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), write_atomically(path) as temporary_path:
        if not dynamic:
            _resample_position_embeddings(exported_model, tracing_inputs)
        if fp16:
            check_float16_range(reference_model, _create_example_inputs(input_names, 1, height, width))
            convert_to_float16(exported_model)
        with _translate_errors("torch cannot export this model", remedy):
            graph = _serialise_graph(exported_model, tracing_inputs, signature, dynamic, opset)
        temporary_path.write_bytes(graph)

        with _translate_errors("onnxruntime cannot load the graph", remedy):
            session = onnxruntime.InferenceSession(str(temporary_path), providers=["CPUExecutionProvider"])
        for shape in test_shapes:
            test_inputs = _create_example_inputs(input_names, *shape)
            feed = {node.name: test_inputs[node.name].numpy() for node in session.get_inputs()}
            with _translate_errors(f"onnxruntime cannot run the graph at size {shape[1:]}", remedy):
                actual = [torch.from_numpy(output) for output in session.run(None, feed)]
            compute_error = _compute_dense_error if signature.batched else _compute_detection_error
            error = compute_error(actual, reference_model(**test_inputs))
            require(
                error < max_error,
                f"onnxruntime differs from torch by {error:.2g} (limit {max_error}) at size {shape[1:]}, "
                f"so {path} was not written.{remedy}",
            )
    return height, width


@contextmanager
def _translate_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The exporter's and onnxruntime's errors have no common base class.
        raise InputError(f"{problem}: {get_first_line(error.__cause__ or error)}{remedy}") from error


def _resolve_inputs(model: Encoder | DownstreamModel, inputs: str) -> str:
    """For a downstream model, "both" means the modalities that it was trained on."""
    require(inputs in INPUT_NAMES, f"inputs must be one of {', '.join(INPUT_NAMES)}, got {inputs!r}.")
    if isinstance(model, Encoder):
        return inputs
    trained_inputs = model.config.inputs
    require(
        "both" in (trained_inputs, inputs) or inputs == trained_inputs,
        f"This {model.kind} was trained on {trained_inputs} alone, so it cannot take {inputs}. Leave out --inputs.",
    )
    return trained_inputs if inputs == "both" else inputs


def _get_signature(model: Encoder | DownstreamModel) -> OnnxSignature:
    if isinstance(model, Encoder):
        default_size = fit_size_to_stride((3, 4), get_evaluation_short_side(model), model.stride)
        return OnnxSignature(("pooled", "features"), default_size)
    return model.get_onnx_signature()


def _resample_position_embeddings(model: nn.Module, example_inputs: dict[str, Tensor]) -> None:
    """Resample each ViT's position embedding to the patch grid that it gets for `example_inputs`."""
    grids: dict[VitBackbone, Any] = {}
    backbones = [module for module in model.modules() if isinstance(module, VitBackbone)]

    def record_grid(backbone: VitBackbone, _called_module: nn.Module, arguments: Sequence[Tensor]) -> None:
        grids[backbone] = arguments[0].shape[1:3]  # The called module may be a LoRA view of `backbone`.

    handles = [backbone.register_forward_pre_hook(functools.partial(record_grid, backbone)) for backbone in backbones]
    model(**example_inputs)
    for handle in handles:
        handle.remove()
    for backbone, grid in grids.items():
        backbone.resample_position_embedding(tuple(grid))


def _serialise_graph(
    model: nn.Module, example_inputs: dict[str, Tensor], signature: OnnxSignature, dynamic: bool, opset: int
) -> bytes:
    batch_axes = {0: "batch"}
    image_axes = batch_axes | {2: "height", 3: "width"} if dynamic else batch_axes
    dynamic_shapes = {name: batch_axes if name == "intrinsics" else image_axes for name in example_inputs}
    size_rule = signature.size_rule if dynamic else None
    if size_rule:
        example_inputs = example_inputs | {"grid": torch.zeros(DYNAMIC_TRACING_GRID)}
        dynamic_shapes["grid"] = {0: "grid_rows", 1: "grid_columns"}
    graph = trace_graph(model, example_inputs, signature.outputs, dynamic_shapes if signature.batched else None, opset)
    if size_rule:
        insert_grid_computation(graph, size_rule, opset)
    return graph.SerializeToString()


def _compute_dense_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 error of any output."""
    pairs = zip(actual, expected, strict=True)
    return max(float((output - reference).norm() / reference.norm()) for output, reference in pairs)


def _compute_detection_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The upper quartile of the relative L2 distance from each expected detection to the nearest actual one.

    Rounding may reorder detections, or move one across the score threshold.
    """
    actual_rows = _concatenate_outputs(actual)
    expected_rows = _concatenate_outputs(expected)
    if not len(actual_rows) or not len(expected_rows):
        return float(len(actual_rows) + len(expected_rows) > 1)
    distances = torch.cdist(expected_rows, actual_rows).amin(1)
    return float((distances / expected_rows.norm(dim=1)).quantile(0.75))


def _concatenate_outputs(outputs: Sequence[Tensor]) -> Tensor:
    """(N, ...) outputs as one float64 row per detection."""
    return torch.cat([output.unsqueeze(-1).flatten(1).double() for output in outputs], 1)


def _create_example_inputs(names: list[str], batch_size: int, height: int, width: int) -> dict[str, Tensor]:
    """Random colour, and smooth depth with 10% holes."""
    generator = torch.Generator().manual_seed(batch_size)
    depth = 2 + torch.rand(batch_size, 1, height, width, generator=generator).mul(0.02).cumsum(2)
    tensors = {
        "rgb": torch.rand(batch_size, 3, height, width, generator=generator),
        "depth": depth * (torch.rand(depth.shape, generator=generator) > 0.1),
        "intrinsics": create_centred_intrinsics(height, width).repeat(batch_size, 1, 1),
    }
    return {name: tensors[name] for name in names}
