"""The anchor loss: dense feature distillation from a frozen teacher, and a geometry prediction loss.

The teacher receives the whole frame in unaugmented colour, at a higher resolution than the student's views. Its
feature map is therefore better than the student's, and one cached pass serves every view of a frame in every epoch.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, Views
from rgbd_ssl.config.checks import check_non_negative
from rgbd_ssl.config.fields import RESUMABLE
from rgbd_ssl.data import Frame
from rgbd_ssl.devices.hardware import measure_free_bytes
from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.backbones import Features
from rgbd_ssl.encoders.depth_encoding import encode_depth
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.inference import encode_frames, get_evaluation_size, use_eval_mode
from rgbd_ssl.methods.teacher_features import TeacherFeatures
from rgbd_ssl.methods.teachers import create_teacher
from rgbd_ssl.training.task import Metrics

AUTOMATIC = "auto"
MEMORY_FRACTION = 0.25
RIDGE_STRENGTH = 1.0
"""Relative to the mean diagonal of the scatter matrix."""
GEOMETRY_UPSAMPLING = 2
"""The resolution of the geometry prediction over that of the final feature map."""


@dataclass(frozen=True)
class AnchorSettings:
    """Feature distillation from a frozen teacher."""

    weight: float = 1.0
    """The weight of feature distillation and the geometry loss. 0 disables both, as does random initialisation
    without a teacher."""
    teacher: str | None = AUTOMATIC
    """The distillation teacher: a timm name, an export's directory or a Hub id; null is the starting encoder. auto is a
    larger DINOv2 if the run starts from timm's or transformers' DINOv2, and otherwise null."""
    side: int = 0
    """The short side of the teacher's input, in pixels. 0 chooses it for the device."""
    pooled: float = 0.1
    """The weight of distilling the pooled output, relative to the feature map."""
    geometry: float = 0.25
    """The weight of predicting normals and inverse depth from the final feature map."""
    memory_gb: float | None = field(default=None, metadata=RESUMABLE)
    """GB of teacher features to keep on the training device; by default a quarter of its free memory. The others are
    read from the disk cache."""

    def __post_init__(self) -> None:
        check_non_negative(self, "anchor", ("weight", "pooled", "geometry"))
        require(
            self.side == 0 or 8 <= self.side <= 2048,
            f"anchor.side must be 0 or between 8 and 2048 pixels, got {self.side}.",
        )


class AnchorLoss(nn.Module):
    """Cosine distance to the teacher's features under each view, plus the geometry loss."""

    def __init__(
        self,
        student: Encoder,
        settings: AnchorSettings,
        read_frame: Callable[[Any], Frame],
        sample_frames: Sequence[Frame],
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        cache_directory: Path | None = None,
    ) -> None:
        """`settings` must be resolved. `sample_frames` determine the teacher's mean feature and the head."""
        super().__init__()
        self.settings = settings
        self.read_frame = read_frame
        self.stride = student.stride
        # Not a submodule, so that it is neither saved nor broadcast between processes.
        self.teacher = create_teacher(settings.teacher, student, settings.side)
        self.features = TeacherFeatures(self.teacher, student.device, cache_directory, autocast)
        # The first frame's feature map sets the (h, w) to which all others are resized.
        self.map_size: tuple[int, ...] = ()
        first_map, _ = self._run_teacher(sample_frames[:1])[0]
        self.map_size = tuple(first_map.shape[1:])
        # A teacher's features have a large common mean, which would dominate the cosine similarity.
        teacher_maps = torch.stack([feature_map for feature_map, _ in self._run_teacher(sample_frames)]).float()
        self.centre = teacher_maps.mean((0, 2, 3))
        self.cached_targets: dict[Hashable, tuple[Tensor, Tensor]] = {}
        free_gb = MEMORY_FRACTION * measure_free_bytes(student.device) / 1e9
        self.cache_capacity = int(
            (free_gb if settings.memory_gb is None else settings.memory_gb) * 1e9 / first_map.nbytes
        )
        self.head = nn.Identity() if settings.teacher is None else _fit_head(student, sample_frames, teacher_maps)
        self.pooled_head = None
        if settings.teacher and student.head_hidden_size != student.num_features:
            # `head` does not fit the pooled output. This one starts as the teacher's mean feature.
            self.pooled_head = nn.Linear(student.head_hidden_size, len(self.centre))
            self.pooled_head.load_state_dict({"weight": 0 * self.pooled_head.weight, "bias": self.centre})
        self.geometry_head = nn.Linear(student.num_features, 3 * GEOMETRY_UPSAMPLING**2) if settings.geometry else None
        if self.geometry_head:
            nn.init.zeros_(self.geometry_head.weight)

    def compute_targets(self, keys: Sequence[tuple[Hashable, Any]]) -> Batch:
        """The teacher's (B, C, h, w) feature maps and (B, C) pooled outputs for a batch's "keys"."""
        uncached_keys = {frame_id: key for frame_id, key in keys if frame_id not in self.cached_targets}
        frames = [self.read_frame(key) for key in uncached_keys.values()]
        new_targets = dict(zip(uncached_keys, self._run_teacher(frames), strict=True))
        targets = [new_targets.get(frame_id) or self.cached_targets[frame_id] for frame_id, _ in keys]
        free_capacity = max(0, self.cache_capacity - len(self.cached_targets))
        self.cached_targets.update(list(new_targets.items())[:free_capacity])
        feature_maps, pooled = zip(*targets, strict=True)
        return {"teacher_maps": torch.stack(feature_maps), "teacher_pooled": torch.stack(pooled)}

    def _run_teacher(self, frames: Sequence[Frame]) -> list[tuple[Tensor, Tensor]]:
        """Each frame's (C, *map_size) feature map and (C,) pooled output, in fp16."""
        outputs = []
        for feature_map, pooled in self.features.encode_frames(frames):
            if self.map_size and feature_map.shape[1:] != self.map_size:
                resized = F.interpolate(feature_map[None].float(), self.map_size, mode="bilinear", antialias=True)
                feature_map = resized[0].half()
            outputs.append((feature_map, pooled))
        return outputs

    def forward(self, features: Features, batch: Batch) -> tuple[Tensor, Metrics]:
        """`features` are the student's for `batch["views"]`; `batch` also holds `compute_targets`' tensors."""
        views = batch["views"]
        tokens = features.final.permute(0, 2, 3, 1)  # (V·B, h, w, C)
        padding_ratio = tokens.shape[1] * self.stride / views.rgb.shape[-1]
        target = crop_teacher_features(batch["teacher_maps"], views.window, tokens.shape[1], padding_ratio)
        predicted = self.head(tokens).float()
        dense_loss = 1 - F.cosine_similarity(predicted - self.centre, target - self.centre, dim=-1).mean()
        pooled_head = self.pooled_head or self.head
        pooled = pooled_head(features.pooled).float().unflatten(0, (-1, len(batch["teacher_pooled"])))  # (V, B, C)
        pooled_loss = 1 - F.cosine_similarity(pooled, batch["teacher_pooled"].float(), dim=-1).mean()
        loss = dense_loss + self.settings.pooled * pooled_loss
        metrics = {"anchor_loss": dense_loss}
        if self.geometry_head:
            metrics["geometry_loss"] = self._compute_geometry_loss(self.geometry_head(tokens).float(), views)
            loss = loss + self.settings.geometry * metrics["geometry_loss"]
        return self.settings.weight * loss, metrics

    def _compute_geometry_loss(self, predicted: Tensor, views: Views) -> Tensor:
        """MSE to each cell's mean depth encoding, weighted by the cell's fraction of measured pixels."""
        predicted = F.pixel_shuffle(predicted.permute(0, 3, 1, 2), GEOMETRY_UPSAMPLING)
        padding = -views.depth.shape[-1] % self.stride
        encoded = encode_depth(F.pad(views.depth, (0, padding, 0, padding)), views.intrinsics, "normals")
        means, hole_fraction = F.adaptive_avg_pool2d(encoded, predicted.shape[2]).split([3, 1], dim=1)
        valid_fraction = 1 - hole_fraction
        return ((predicted - means / valid_fraction.clamp(min=1e-3)).square() * valid_fraction).mean()


def _fit_head(student: Encoder, frames: Sequence[Frame], teacher_maps: Tensor) -> nn.Linear:
    """Ridge regression from the student's features to the teacher's. A random head would backpropagate noise."""
    with use_eval_mode(student):
        resized_frames = [frame.resize_frame(get_evaluation_size(student, frames[0])) for frame in frames]
        student_maps = torch.cat([encode_frames(student, [frame], "colour").final for frame in resized_frames])
    teacher_maps = F.interpolate(teacher_maps, student_maps.shape[2:], mode="bilinear", antialias=True)
    source = student_maps.permute(0, 2, 3, 1).flatten(0, 2)
    target = teacher_maps.permute(0, 2, 3, 1).flatten(0, 2)
    centred = source - source.mean(0)
    scatter = centred.T @ centred
    scatter.diagonal().add_(RIDGE_STRENGTH * scatter.diagonal().mean() + 1e-6)
    weight = torch.linalg.solve(scatter, centred.T @ target)
    head = nn.Linear(*weight.shape)
    head.load_state_dict({"weight": weight.T, "bias": target.mean(0) - source.mean(0) @ weight})
    return head


def crop_teacher_features(feature_maps: Tensor, windows: Tensor, size: int, padding_ratio: float = 1.0) -> Tensor:
    """Antialiased bilinear crops of whole frames' (B, C, H, W) feature maps, as (V·B, size, size, C).

    `windows` is `Views.window`, (V·B, 4). `padding_ratio` is a view's size after padding over that before.
    """
    device = feature_maps.device

    def compute_weights(start: Tensor, end: Tensor, length: int) -> Tensor:
        """(V, B, size, length) weights of a triangular filter along one axis."""
        spacing = ((end - start) * length * padding_ratio / size)[:, None, None]
        centres = start[:, None, None] * length + spacing * (torch.arange(size, device=device)[:, None] + 0.5)
        distance = (torch.arange(length, device=device) + 0.5 - centres.clamp(0.5, length - 0.5)).abs()
        weights = (1 - distance / spacing.abs().clamp(min=1)).clamp(min=0)
        return (weights / weights.sum(2, keepdim=True)).unflatten(0, (-1, len(feature_maps)))

    top, bottom, left, right = windows.unbind(1)
    row_weights = compute_weights(top, bottom, feature_maps.shape[2])
    column_weights = compute_weights(left, right, feature_maps.shape[3])
    with disable_autocast(device):
        resampled_columns = torch.einsum("bchw,vbxw->vbchx", feature_maps.float(), column_weights)
        return torch.einsum("vbchx,vbyh->vbyxc", resampled_columns, row_weights).flatten(0, 1)
