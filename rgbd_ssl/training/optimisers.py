"""AdamW, SGD and LARS, with layer-wise learning rate decay and schedules."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from rgbd_ssl.config.checks import check_non_negative
from rgbd_ssl.devices.sharding import is_sharded
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.training.schedules import compute_warmup_cosine, interpolate_cosine
from rgbd_ssl.training.task import Progress, Task

DEFAULT_HEAD_LR = 1e-3
STEP_MILESTONES = (0.6, 0.8)
UNDECAYED_NAMES = (
    "pos_embed",
    "pos_embed_win",
    "cls_token",
    "reg_token",
    "relative_position_bias_table",
    "logit_scale",
)


@dataclass(frozen=True)
class OptimiserSettings:
    """The optimiser and its learning rate schedule."""

    name: Literal["adamw", "sgd", "lars"] = "adamw"
    """The optimiser."""
    lr: float | None = None
    """Peak learning rate of the backbone's last layer. The default depends on the starting weights."""
    layer_decay: float | None = 1.0
    """Layer-wise learning rate decay: the factor from each layer to the one before. null lets the script choose."""
    depth_lr: float | None = None
    """Peak learning rate of the depth embedding; null means the colour embedding's."""
    head_lr: float | Literal["auto"] | None = "auto"
    """Peak learning rate outside the encoder; null means lr. auto is 1e-3, or lr for a model without our encoder."""
    vector_lr_scale: float = 1.0
    """Multiplies the learning rate of biases and normalisation layers."""
    weight_decay: float = 0.01
    """Weight decay at the start. Biases and normalisation layers have none."""
    final_weight_decay: float | None = None
    """Weight decay at the end, reached on a cosine schedule. By default it is constant."""
    warmup: float = 0.1
    """Linear learning rate warm-up, as a fraction of the run."""
    final_lr_scale: float = 0.01
    """The cosine schedule's final learning rate, as a fraction of the peak."""
    schedule: Literal["cosine", "step", "poly"] = "cosine"
    """The learning rate schedule after the warm-up. step divides by 10 at 60% and 80% of the run; poly is
    (1 − progress) ** poly_power."""
    poly_power: float = 0.9
    """The exponent of the poly schedule."""
    betas: tuple[float, float] = (0.9, 0.98)
    """AdamW's betas. The first is also the momentum of SGD and LARS."""
    clip: float | None = 1.0
    """Gradient clipping: the maximum L2 norm. null disables it."""
    clip_per_tensor: bool = False
    """Clip each tensor's gradient separately, as DINO does, instead of the global norm."""

    def __post_init__(self) -> None:
        names = ("lr", "layer_decay", "depth_lr", "head_lr", "weight_decay", "final_lr_scale", "clip")
        check_non_negative(self, "optimiser", names)
        require(0 <= self.warmup < 1, f"optimiser.warmup must be in [0, 1), got {self.warmup}.")
        require(all(0 <= beta < 1 for beta in self.betas), f"optimiser.betas must be in [0, 1), got {self.betas}.")


def resolve_head_lr(settings: OptimiserSettings, default: float | None = DEFAULT_HEAD_LR) -> OptimiserSettings:
    return replace(settings, head_lr=default) if settings.head_lr == "auto" else settings


def create_optimiser(task: Task, settings: OptimiserSettings) -> torch.optim.Optimizer:
    """Call `apply_schedules` before each step: it sets the learning rate and weight decay of every group."""
    assert settings.lr is not None
    groups = _group_parameters(task, settings, settings.lr)
    if settings.name == "lars":
        from lightly.utils.lars import LARS

        return LARS(groups, lr=settings.lr, momentum=settings.betas[0])
    if settings.name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.betas[0])
    return torch.optim.AdamW(groups, betas=settings.betas, fused=True)


def apply_schedules(optimiser: torch.optim.Optimizer, settings: OptimiserSettings, progress: Progress) -> float:
    """Set this step's learning rates and weight decay. Returns the backbone's learning rate."""
    lr_scale = _compute_lr_scale(settings, progress)
    final_weight_decay = _replace_none(settings.final_weight_decay, settings.weight_decay)
    weight_decay = interpolate_cosine(settings.weight_decay, final_weight_decay, progress.fraction)
    for group in optimiser.param_groups:
        group["lr"] = group["peak_lr"] * lr_scale if progress.fraction >= group["starts_at"] else 0.0
        group["weight_decay"] = weight_decay if group["decayed"] else 0.0
    return (settings.lr or 0.0) * lr_scale


def _compute_lr_scale(settings: OptimiserSettings, progress: Progress) -> float:
    if settings.schedule == "cosine" or progress.step < round(settings.warmup * progress.total):
        return compute_warmup_cosine(progress, settings.warmup, settings.final_lr_scale)
    if settings.schedule == "step":
        return 0.1 ** sum(progress.fraction >= milestone for milestone in STEP_MILESTONES)
    return (1 - progress.fraction) ** settings.poly_power


def _group_parameters(task: Task, settings: OptimiserSettings, lr: float) -> list[dict[str, Any]]:
    """One group for each peak learning rate, use of weight decay, and fraction of the run at which training starts."""
    head_lr = DEFAULT_HEAD_LR if settings.head_lr == "auto" else _replace_none(settings.head_lr, lr)
    peak_lrs = dict.fromkeys(task.get_backbone_parameters(), lr)
    for encoder in task.encoders():
        peak_lrs |= _compute_layer_lrs(encoder, lr, _replace_none(settings.layer_decay, 1.0))
        colour_lr = peak_lrs[next(encoder.backbone.embedding.parameters())]
        peak_lrs |= dict.fromkeys(encoder.depth_embedding.parameters(), _replace_none(settings.depth_lr, colour_lr))
    frozen_parameters, frozen_fraction = task.frozen_at_first()
    start_fractions = dict.fromkeys(frozen_parameters, frozen_fraction)
    groups: defaultdict[tuple[float, bool, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in task.named_parameters():
        if not parameter.requires_grad:
            continue
        peak_lr = peak_lrs.get(parameter, head_lr)
        if parameter.ndim <= 1:
            peak_lr *= settings.vector_lr_scale
        is_decayed = parameter.ndim > 1 and (settings.name == "lars" or not name.endswith(UNDECAYED_NAMES))
        # A fused optimiser cannot take sharded and plain tensors in one group.
        groups[peak_lr, is_decayed, start_fractions.get(parameter, 0.0), is_sharded(parameter)].append(parameter)
    return [
        {"params": parameters, "peak_lr": peak_lr, "decayed": is_decayed, "starts_at": start_fraction}
        for (peak_lr, is_decayed, start_fraction, _), parameters in groups.items()
    ]


def _compute_layer_lrs(encoder: Encoder, lr: float, layer_decay: float) -> dict[nn.Parameter, float]:
    """`lr` for the last block and the layers after it, times `layer_decay` for each earlier layer."""
    layer_lrs: dict[nn.Parameter, float] = {}
    for backbone in filter(None, (encoder.backbone, encoder.depth_backbone)):
        blocks = backbone.get_blocks()
        layer_lrs |= dict.fromkeys(backbone.parameters(), lr)
        layer_lrs |= dict.fromkeys(backbone.get_input_parameters(), lr * layer_decay ** len(blocks))
        for distance_from_output, block in enumerate(reversed(blocks)):
            layer_lrs |= dict.fromkeys(block.parameters(), lr * layer_decay**distance_from_output)
    return layer_lrs


def _replace_none(value: float | None, default: float) -> float:
    return default if value is None else value
