"""Flattening leading batch dimensions, such as (B, T), into one."""

import torch
from torch import Tensor

from rgbd_ssl.encoders.backbones import Features
from rgbd_ssl.errors import InputError

type OptionalInputs = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def get_batch_shape(rgb: Tensor | None, depth: Tensor | None) -> torch.Size:
    """The dimensions before (C, H, W)."""
    reference = depth if rgb is None else rgb
    return reference.shape[:-3] if isinstance(reference, Tensor) else torch.Size()


def flatten_inputs(
    rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None, keep: Tensor | None
) -> OptionalInputs:
    """The encoder's arguments with one batch dimension. `intrinsics` and `keep` broadcast where their size is 1."""
    batch_shape = get_batch_shape(rgb, depth)
    if rgb is not None and depth is not None and depth.shape[:-3] != batch_shape:
        raise InputError(
            f"rgb and depth must have the same batch dimensions, got {tuple(rgb.shape)} and {tuple(depth.shape)}."
        )
    if intrinsics is not None and intrinsics.shape not in ((3, 3), (1, 3, 3)):
        intrinsics = _broadcast_and_flatten("intrinsics", intrinsics, batch_shape, (3, 3))
    if keep is not None:
        is_per_region = keep.ndim == len(batch_shape) + 3
        keep = _broadcast_and_flatten("keep", keep, batch_shape, (2, *keep.shape[-2:]) if is_per_region else (2,))
    rgb = None if rgb is None else rgb.flatten(0, -4)
    depth = None if depth is None else depth.flatten(0, -4)
    return rgb, depth, intrinsics, keep


def unflatten_features(features: Features, batch_shape: torch.Size, pooled_only: bool) -> Features:
    """With `pooled_only`, `final` may be empty and keeps its shape."""
    return Features(
        features.pooled.unflatten(0, batch_shape),
        features.final if pooled_only else features.final.unflatten(0, batch_shape),
        [feature_map.unflatten(0, batch_shape) for feature_map in features.intermediates],
    )


def _broadcast_and_flatten(name: str, tensor: Tensor, batch_shape: torch.Size, sample_shape: tuple[int, ...]) -> Tensor:
    """Every batch dimension must be present: (B, 3, 3) would be ambiguous for (B, T) inputs with B = T."""
    expected_shape = (*batch_shape, *sample_shape)
    is_broadcastable = tensor.shape[len(batch_shape) :] == sample_shape and all(
        actual == expected or actual == 1 for actual, expected in zip(tensor.shape, batch_shape, strict=False)
    )
    if not is_broadcastable:
        raise InputError(
            f"{name} must have the shape {expected_shape}, got {tuple(tensor.shape)}. A batch dimension may be 1: "
            f"{name}[:, None] uses one value for each sequence."
        )
    return tensor.expand(expected_shape).flatten(0, len(batch_shape) - 1)
