"""Batched inference with a frozen encoder."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.devices.selection import get_chunk_size
from rgbd_ssl.encoders.backbones import Features, VitBackbone
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG, create_centred_intrinsics
from rgbd_ssl.geometry.resize import fit_size_to_stride

VIT_SHORT_SIDE_PATCHES = 12
DEFAULT_SHORT_SIDE = 224
CPU_BATCH_SIZE = 8
ACCELERATOR_BATCH_SIZE = 64


class HasSize(Protocol):
    @property
    def size(self) -> tuple[int, int]: ...


@contextmanager
def use_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Disable gradients and training mode. Each module's mode is restored, since frozen batch norms have their own."""
    training_modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, is_training in training_modes.items():
            module.training = is_training


def get_evaluation_short_side(encoder: Encoder) -> int:
    """The default short side in pixels."""
    return VIT_SHORT_SIDE_PATCHES * encoder.stride if isinstance(encoder.backbone, VitBackbone) else DEFAULT_SHORT_SIDE


def get_evaluation_size(encoder: Encoder, frame: Frame, short_side: int = 0) -> tuple[int, int]:
    """The input (height, width) for `frame`: its aspect ratio, in multiples of the encoder's stride."""
    return fit_size_to_stride(frame.size, short_side or get_evaluation_short_side(encoder), encoder.stride)


def batch_by_size[Item: HasSize](
    frames: Iterable[Item], device: torch.device, cpu_size: int = CPU_BATCH_SIZE
) -> Iterator[list[Item]]:
    """Batch consecutive frames of equal size, with a batch size that depends on `device`."""
    batch_size = get_chunk_size(device, cpu_size, ACCELERATOR_BATCH_SIZE)
    for _, group in itertools.groupby(frames, key=lambda frame: frame.size):
        yield from map(list, itertools.batched(group, batch_size))


def stack_frames(
    frames: Sequence[Frame], device: torch.device, field_of_view_deg: float = DEFAULT_FIELD_OF_VIEW_DEG
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, 3, H, W) channels-last colour, (B, 1, H, W) depth and (B, 3, 3) intrinsics of frames of equal size.

    Frames without intrinsics get a centred camera with `field_of_view_deg`.
    """
    default_intrinsics = create_centred_intrinsics(*frames[0].size, field_of_view_deg)
    rgb = torch.stack([frame.rgb.permute(1, 2, 0) for frame in frames])
    depth = torch.stack([frame.depth for frame in frames])
    intrinsics = torch.stack([default_intrinsics if frame.intrinsics is None else frame.intrinsics for frame in frames])
    return rgb.to(device).permute(0, 3, 1, 2), depth.to(device), intrinsics.to(device)


def encode_frames(
    encoder: Encoder, frames: Sequence[Frame], inputs: str, pooled_only: bool = False, levels: Sequence[int] = ()
) -> Features:
    """Encode frames of equal size from `inputs`: colour, depth or both."""
    rgb, depth, intrinsics = stack_frames(frames, encoder.device, encoder.config.field_of_view_deg)
    return encoder.encode(*select_modalities(inputs, rgb, depth), intrinsics, None, levels, pooled_only)
