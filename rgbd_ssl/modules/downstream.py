"""The base class of detectors and segmenters: input validation, saving, loading and uploading."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.data.frame import DepthKind, UnitSource
from rgbd_ssl.devices.selection import uses_cpu_kernels
from rgbd_ssl.encoders.dropout import INPUTS, Inputs, select_modalities
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.encoders.inputs import RangeChecker, check_inputs, sanitise_depth
from rgbd_ssl.encoders.loading import create_empty_encoder, restore_model
from rgbd_ssl.encoders.storage import parse_encoder_fields
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.resize import resize_depth
from rgbd_ssl.serialisation import storage
from rgbd_ssl.serialisation.cards import render_downstream_card
from rgbd_ssl.serialisation.storage import locate_export


@dataclass
class DownstreamConfig:
    """The config fields that training determines."""

    class_names: list[str] = field(default_factory=list)
    inputs: Inputs = "both"
    """The modalities that it was trained on. Any other input is ignored."""
    results: dict[str, Any] = field(default_factory=dict)
    """A summary and a table of scores, for the model card."""
    depth_kind: DepthKind | None = None
    depth_unit: str | None = None
    """The unit of its training data's depth files; None when unknown."""
    depth_unit_source: UnitSource | None = None


class OnnxSignature(NamedTuple):
    """The inputs and outputs of a model's ONNX graph."""

    outputs: tuple[str, ...]
    default_size: tuple[int, int]
    """(height, width) in pixels."""
    batched: bool = True
    """Whether the batch size is dynamic. Otherwise it is 1, and each output has one row per detection."""
    needs_intrinsics: bool = False
    size_rule: tuple[int, int, float] | None = None
    """The (short_side, stride, max_aspect) to which `fit_size_to_stride` fits an input. A downstream model's graph can
    have a dynamic size only with it, and `forward_onnx` then takes the fitted size as a fourth argument."""


class DownstreamModel(nn.Module):
    """Subclasses are built from (encoder, config), where the config is a dataclass that extends `DownstreamConfig`."""

    kind: ClassVar[str]
    config_class: ClassVar[type]
    pipeline_tag: ClassVar[str]
    usage: ClassVar[str]
    """The model card's example code, after the line that loads the model."""

    def __init__(self, encoder: Encoder | None, config: Any) -> None:
        super().__init__()
        require(config.inputs in INPUTS, f"inputs must be one of {', '.join(INPUTS)}, got {config.inputs!r}.")
        require(config.class_names, f"A {self.kind} needs at least one name in class_names, got {config.class_names}.")
        self.encoder = encoder
        self.config = config
        self.trained_frames: Tensor | None = None
        """(N, 2) int64 digests of the training frames; None when unknown. Saved, but never uploaded."""
        self.range_checker = RangeChecker()
        if encoder and config.inputs != "both":
            for parameter in encoder.find_unused_without("depth" if config.inputs == "colour" else "colour"):
                parameter.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_scored_inputs(self) -> tuple[str, ...]:
        return INPUTS[::-1] if self.config.inputs == "both" else (self.config.inputs,)

    def validate_inputs(
        self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, tuple[int, int]]:
        """`rgb` and `depth`, each None if the model was trained without it, and their (height, width)."""
        height, width = check_inputs(rgb, depth, intrinsics).shape[2:]
        rgb, depth = select_modalities(self.config.inputs, rgb, depth)
        if rgb is None and depth is None:
            argument = "rgb" if self.config.inputs == "colour" else "depth"
            raise InputError(f"This {self.kind} was trained on {self.config.inputs} alone, got {argument}=None.")
        self.range_checker.check_ranges(rgb, depth)
        return rgb, None if depth is None else sanitise_depth(depth, (height, width)), (height, width)

    def get_onnx_signature(self) -> OnnxSignature:
        raise NotImplementedError

    def forward_onnx(self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None) -> Sequence[Tensor]:
        """`forward` with plain tensors as outputs, using only operations that torch.export can trace."""
        raise NotImplementedError

    def save_pretrained(self, directory: PathLike, source: str | None = None) -> Path:
        """Write `config.json`, `model.safetensors` and a model card, whose snippet loads `source`."""
        directory = Path(directory)
        encoder_fields = asdict(self.encoder.config) if self.encoder else None
        config_fields = asdict(self.config)
        fields = {"architecture": f"rgbd_{self.kind}", "encoder": encoder_fields, self.kind: config_fields}
        source = source or directory.resolve().name
        card = render_downstream_card(self.kind, self.pipeline_tag, self.usage, config_fields, encoder_fields, source)
        storage.write_model(directory, fields, self.state_dict(), card, self.trained_frames)
        return directory

    def push_to_hub(self, repo_id: str, private: bool = True, token: str | None = None) -> str:
        """Upload the weights, the config and the model card. Returns the repository's URL."""
        from rgbd_ssl.serialisation.hub import push_model

        return push_model(self.save_pretrained, repo_id, private, token)

    @classmethod
    def from_pretrained(cls, source: PathLike, revision: str | None = None) -> Self:
        """From an export directory, its run directory or a Hub id, in eval mode."""
        stored = storage.read_stored_config(locate_export(source, revision) / storage.CONFIG_FILE, cls.kind)
        return restore_model(cls.create_empty(stored.fields, stored.path), stored)

    @classmethod
    def create_empty(cls, fields: dict[str, Any], path: Path) -> Self:
        """The model that a config's fields describe, on the meta device. Errors name `path`."""
        encoder_config = None if fields.get("encoder") is None else parse_encoder_fields(fields["encoder"], path)
        try:
            config = cls.config_class(**fields[cls.kind])
            if missing := asdict(config).keys() - fields[cls.kind].keys():
                raise ValueError(f"it lacks {', '.join(sorted(missing))}.")
            with torch.device("meta"):
                return cls(create_empty_encoder(encoder_config) if encoder_config else None, config)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {get_first_line(error)} Restore it from the export.") from error


def resize_inputs(
    rgb: Tensor | None,
    depth: Tensor | None,
    intrinsics: Tensor | None,
    source_size: tuple[int, int],
    target_size: tuple[int, int],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Resize a batch on its device: colour bilinearly, depth by nearest neighbour. Sizes are (height, width)."""
    if target_size == source_size:
        return rgb, depth, intrinsics
    if rgb is not None:
        # The uint8 kernel is several times faster, but exists only on the CPU.
        if rgb.dtype == torch.uint8 and not uses_cpu_kernels(rgb.device):
            rgb = rgb / 255
        rgb = F.interpolate(rgb, target_size, mode="bilinear", antialias=True)
    if depth is not None:
        depth = resize_depth(depth, target_size)
    if intrinsics is not None:
        scale_y = target_size[0] / source_size[0]
        scale_x = target_size[1] / source_size[1]
        intrinsics = intrinsics.float()
        # Pixel centres have integer coordinates, so scaling also shifts the principal point.
        transform: list[list[float]] = [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
        if torch.compiler.is_exporting():  # new_tensor would make symbolic scales constants.
            elements = [intrinsics.new_full((), element) for row in transform for element in row]
            return rgb, depth, torch.stack(elements).view(3, 3) @ intrinsics
        intrinsics = intrinsics.new_tensor(transform) @ intrinsics
    return rgb, depth, intrinsics
