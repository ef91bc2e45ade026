"""DINOv3's rotary position embedding for exported graphs. timm's own makes a dynamic height and width constant."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import RotaryEmbeddingDinoV3
from torch import Tensor

from rgbd_ssl.compat import override_attributes


def use_symbolic_rope(model: Any, grid: Sequence[int]) -> Any:
    """timm's `Eva` model, or where the (h, w) `grid` is symbolic and that is needed, a copy that keeps it so."""
    rope = model.rope
    if not any(isinstance(length, torch.SymInt) for length in grid) or not isinstance(rope, RotaryEmbeddingDinoV3):
        return model
    if (rope.normalize_coords, rope.grid_indexing) != ("separate", "ij") or (rope.training and rope.aug_active):
        return model
    return override_attributes(model, {"rope.get_embed": partial(compute_dinov3_rope, rope)})


def compute_dinov3_rope(rope: Any, shape: Sequence[int]) -> Tensor:
    """(h · w, 2 · head width): the sines, then the cosines, of the patch centres in [-1, 1]."""
    centres = [(torch.arange(length, device=rope.periods.device) + 0.5 + rope.grid_offset) / length for length in shape]
    coordinates = 2 * torch.stack(torch.meshgrid(centres, indexing="ij"), dim=-1).flatten(0, 1) - 1
    angles = (2 * math.pi * coordinates[:, :, None] / rope.periods).flatten(1)
    angles = angles.repeat(1, 2) if rope.rotate_half else angles.repeat_interleave(2, dim=1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
