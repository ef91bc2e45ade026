"""The `collate_fn` that makes batches of frames in a `torch.utils.data.DataLoader`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.data.frame import DatasetInfo, Frame
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.geometry.cameras import DEFAULT_FIELD_OF_VIEW_DEG, create_centred_intrinsics, crop_intrinsics


class FrameBatch(NamedTuple):
    """A named tuple, so that `pin_memory=True` and Accelerate find its tensors."""

    rgb: Tensor
    """(B, 3, H, W), uint8."""
    depth: Tensor
    """(B, 1, H, W), float32 metres along the optical axis, 0 where unmeasured."""
    intrinsics: Tensor
    """(B, 3, 3), pixels."""
    labels: Tensor | None
    """(B, H, W), int64; None if no frame has labels."""
    boxes: list[Boxes | None]
    ids: list[str]
    sizes: Tensor
    """(B, 2) int64: each frame's height and width without its padding."""
    has_intrinsics: Tensor
    """(B,) bool: false where the intrinsics are assumed."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "FrameBatch":
        """A copy with every tensor, also those of the boxes, on `device`."""

        def move_tensors(values: dict[str, object]) -> dict:
            tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
            return {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in tensors.items()}

        boxes = [
            None if frame_boxes is None else Boxes(**move_tensors(vars(frame_boxes))) for frame_boxes in self.boxes
        ]
        return self._replace(boxes=boxes, **move_tensors(self._asdict()))


def collate_frames(
    frames: Sequence[Frame],
    size: tuple[int, int] | None = None,
    ignore_label: int = DatasetInfo.ignore_label,
    field_of_view_deg: float = DEFAULT_FIELD_OF_VIEW_DEG,
) -> FrameBatch:
    """Stack `frames`, padding smaller ones at the bottom and right with black, holes and `ignore_label`.

    size: (height, width) to which every frame is resized instead, with its intrinsics.
    ignore_label: also fills the labels of a frame that has none.
    field_of_view_deg: across the longer side of the centred camera that a frame without intrinsics gets.
    """
    require(len(frames), "frames is empty. collate_frames needs at least one Frame.")
    for frame in frames:
        if not isinstance(frame, Frame):
            raise InputError(f"collate_frames takes the Frame objects of open_dataset, got {type(frame).__name__}.")
    intrinsics = [
        create_centred_intrinsics(*frame.size, field_of_view_deg) if frame.intrinsics is None else frame.intrinsics
        for frame in frames
    ]
    if size is not None:
        size = _parse_size(size)
        intrinsics = [
            crop_intrinsics(matrix, (0, 0, *frame.size), size) for matrix, frame in zip(intrinsics, frames, strict=True)
        ]
        frames = [frame.resize_frame(size) for frame in frames]
    sizes = torch.tensor([frame.size for frame in frames])
    height, width = sizes.amax(0).tolist()

    def stack_padded(images: list[Tensor], fill_value: int = 0) -> Tensor:
        paddings = [(0, width - image.shape[-1], 0, height - image.shape[-2]) for image in images]
        pairs = zip(images, paddings, strict=True)
        padded = [F.pad(image, padding, value=fill_value) if any(padding) else image for image, padding in pairs]
        return torch.stack(padded).contiguous()

    labels = None
    if any(frame.labels is not None for frame in frames):
        no_labels = torch.full((height, width), ignore_label)
        labels = stack_padded(
            [no_labels if frame.labels is None else frame.labels.long() for frame in frames], ignore_label
        )
    return FrameBatch(
        rgb=stack_padded([frame.rgb for frame in frames]),
        depth=stack_padded([frame.depth for frame in frames]),
        intrinsics=torch.stack([matrix.float() for matrix in intrinsics]),
        labels=labels,
        boxes=[frame.boxes for frame in frames],
        ids=[frame.id for frame in frames],
        sizes=sizes,
        has_intrinsics=torch.tensor([frame.intrinsics is not None for frame in frames]),
    )


def _parse_size(size: object) -> tuple[int, int]:
    match size:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise InputError(f"size must be two positive integers, (height, width), got {size!r}.")
