"""`Segmenter`: one interface for resizing inputs, inference, saving and export, over every network."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.data.classes import Classes
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.inputs import check_inputs
from rgbd_ssl.errors import require
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG, create_centred_intrinsics
from rgbd_ssl.geometry.resize import fit_size_to_stride
from rgbd_ssl.modules.downstream import DownstreamModel, OnnxSignature, resize_inputs
from rgbd_ssl.segmentation.config import MAX_LORA_RANK, TWO_STAGE, SegmenterConfig
from rgbd_ssl.segmentation.gating import apply_gate
from rgbd_ssl.segmentation.networks import Network, create_network
from rgbd_ssl.segmentation.networks.two_stage import TwoStage

MAX_ASPECT_RATIO = 16


class Segmenter(DownstreamModel):
    kind = "segmenter"
    config_class = SegmenterConfig
    pipeline_tag = "image-segmentation"
    usage = "classes = segmenter(rgb, depth).argmax(1)  # indices into segmenter.config.class_names"
    config: SegmenterConfig

    def __init__(self, encoder: Encoder | None, config: SegmenterConfig, stages: tuple["Segmenter", ...] = ()) -> None:
        super().__init__(encoder, config)
        require(
            len(config.label_values) == len(config.class_names),
            f"label_values must have one value for each of the {len(config.class_names)} class_names, "
            f"got {len(config.label_values)}.",
        )
        require(config.side > 0, f"A segmenter's side must be positive, got {config.side}.")
        require(
            0 <= config.adapter_rank <= MAX_LORA_RANK,
            f"adapter_rank must be in [0, {MAX_LORA_RANK}], got {config.adapter_rank}.",
        )
        self.network: Network
        if config.model == TWO_STAGE:
            stage_models = [fields["segmenter"]["model"] for fields in config.stages]
            require(TWO_STAGE not in stage_models, f"stages must be single-stage segmenters, got {stage_models}.")
            first, second = stages or (
                Segmenter.create_empty(fields, Path("A stage's config")) for fields in config.stages
            )
            self.network = TwoStage(first, second, config.background)
        else:
            self.network = create_network(encoder, config)

    @property
    def classes(self) -> Classes:
        return Classes(
            self.config.class_names,
            self.config.label_values,
            self.config.ignored_value,
            tuple(self.config.merged_values),
        )

    def get_input_size(self, size: tuple[int, int], scale_factor: float = 1.0) -> tuple[int, int]:
        """The (height, width) at which the network processes an image of `size`."""
        short_side = round(self.config.side * scale_factor)
        return fit_size_to_stride(size, short_side, self.network.size_divisor, MAX_ASPECT_RATIO)

    def forward(
        self, rgb: Tensor | None = None, depth: Tensor | None = None, intrinsics: Tensor | None = None
    ) -> Tensor:
        """(B, classes, H, W) logits at the input's resolution. The arguments are those of `Encoder.forward`."""
        size = self.validate_inputs(rgb, depth, intrinsics)[2]
        return F.interpolate(self.compute_coarse_logits(rgb, depth, intrinsics), size, mode="bilinear")

    def compute_coarse_logits(
        self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None = None, scale_factor: float = 1.0
    ) -> Tensor:
        """(B, classes, h, w) logits over the whole image, at the network's output resolution."""
        depth = self.gate_depth(rgb, depth)[0]
        return self.run_network(*self.prepare_inputs(rgb, depth, intrinsics, scale_factor))

    def gate_depth(self, rgb: Tensor | None, depth: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """`depth`, with holes where it disagrees with `rgb`, and, with a gate, the (B,) mask of rejected frames."""
        if not self.config.gate or not self.config.agreement_range or rgb is None or depth is None:
            return depth, None
        check_inputs(rgb, depth, None)
        return apply_gate(self.config, rgb, depth)

    def prepare_inputs(
        self,
        rgb: Tensor | None,
        depth: Tensor | None,
        intrinsics: Tensor | None,
        scale_factor: float = 1.0,
        input_size: tuple[int, int] | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """The modalities that the network uses, resized to its input size, with `rgb` as float in [0, 1]."""
        rgb, depth, size = self.validate_inputs(rgb, depth, intrinsics)
        if intrinsics is None:
            intrinsics = create_centred_intrinsics(*size, self.get_field_of_view_deg())
        input_size = input_size or self.get_input_size(size, scale_factor)
        rgb, depth, intrinsics = resize_inputs(rgb, depth, intrinsics, size, input_size)
        assert intrinsics is not None
        if rgb is not None and rgb.dtype == torch.uint8:
            rgb = rgb / 255
        return rgb, depth, intrinsics.to(self.device, torch.float32).reshape(-1, 3, 3)

    def run_network(self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor) -> Tensor:
        """(B, classes, h, w) float32 logits for the result of `prepare_inputs`."""
        return self.network(self.encoder, rgb, depth, intrinsics, None).logits.float()

    def get_onnx_signature(self) -> OnnxSignature:
        size_rule = (self.config.side, self.network.size_divisor, MAX_ASPECT_RATIO) if self.encoder else None
        return OnnxSignature(("logits",), self.get_input_size((3, 4)), size_rule=size_rule)

    def forward_onnx(
        self,
        rgb: Tensor | None,
        depth: Tensor | None,
        intrinsics: Tensor | None,
        input_size: tuple[int, int] | None = None,
    ) -> Sequence[Tensor]:
        size = self.validate_inputs(rgb, depth, intrinsics)[2]
        depth = self.gate_depth(rgb, depth)[0]
        logits = self.run_network(*self.prepare_inputs(rgb, depth, intrinsics, input_size=input_size))
        return (F.interpolate(logits, size, mode="bilinear"),)

    def get_field_of_view_deg(self) -> float:
        encoders = (module for module in self.modules() if isinstance(module, Encoder))
        return next((encoder.config.field_of_view_deg for encoder in encoders), DEFAULT_FIELD_OF_VIEW_DEG)


def load_segmenter(source: PathLike, revision: str | None = None) -> Segmenter:
    """Load a segmenter in eval mode from an export directory, a run directory or a Hub id."""
    return Segmenter.from_pretrained(source, revision)


def two_stage(first: Segmenter, second: Segmenter, background: int | str = 0) -> Segmenter:
    """Compose a pipeline: `first` masks `background`, a class index or name, and `second` labels the rest."""
    class_names = second.config.class_names
    require(
        first.config.class_names == class_names,
        f"Both stages must have the same class_names, got {first.config.class_names} and {class_names}.",
    )
    require(
        background in (*class_names, *range(len(class_names))),
        f"background must be the name or index of a class in {class_names}, got {background!r}.",
    )
    stages = (first, second)
    stage_fields = [
        {"encoder": asdict(stage.encoder.config) if stage.encoder else None, "segmenter": asdict(stage.config)}
        for stage in stages
    ]
    config = replace(second.config, model=TWO_STAGE, stages=stage_fields, results={}, adapter_rank=0, gate=False)
    config.background = class_names.index(background) if isinstance(background, str) else background
    config.inputs = first.config.inputs if first.config.inputs == second.config.inputs else "both"
    depth_configs = [stage.config for stage in stages if stage.config.inputs != "colour" and stage.config.depth_kind]
    require(
        len({stage_config.depth_kind == "relative" for stage_config in depth_configs}) <= 1,
        "One stage was trained on relative depth and the other on metric depth (depth_kind "
        f"{first.config.depth_kind} and {second.config.depth_kind}). Use stages of one depth kind.",
    )
    if depth_configs:
        config.depth_kind = depth_configs[-1].depth_kind
        config.depth_unit = depth_configs[-1].depth_unit
        config.depth_unit_source = depth_configs[-1].depth_unit_source
    segmenter = Segmenter(None, config, stages)
    digests = [stage.trained_frames for stage in stages if stage.trained_frames is not None]
    segmenter.trained_frames = torch.cat(digests) if digests else None
    return segmenter.train(second.training)
