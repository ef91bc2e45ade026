"""2D boxes ("bounds") as left, top, right, bottom in pixels, with pixel centres at half-integer coordinates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.geometry.boxes import Boxes

MAX_LOG_SCALE = math.log(1000 / 16)
MIN_SAMPLING_WEIGHT = 1e-4


class Targets(NamedTuple):
    """One view's annotations. The 3D fields are those of `Boxes`."""

    bounds: Tensor  # (G, 4)
    centres: Tensor  # (G, 3)
    sizes: Tensor  # (G, 3)
    rotations: Tensor  # (G, 3, 3)
    classes: Tensor  # (G,)
    ignored: Tensor  # (I, 4), ignore regions: neither foreground nor background

    @property
    def boxes(self) -> Boxes:
        return Boxes(self.centres, self.sizes, self.rotations, self.classes)


def get_centres_and_sizes(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """(x, y) and (width, height), each (..., 2), of (..., 4) `bounds`."""
    return (bounds[..., :2] + bounds[..., 2:]) / 2, bounds[..., 2:] - bounds[..., :2]


def has_positive_size(bounds: Tensor) -> Tensor:
    """(N,) mask, for (N, 4) `bounds`."""
    return (bounds[:, 2:] - bounds[:, :2] > 0).all(1)


def encode_boxes(reference: Tensor, target: Tensor) -> Tensor:
    """Faster R-CNN's regression deltas (..., 4) from the `reference` bounds to the `target` bounds."""
    centres, sizes = get_centres_and_sizes(reference)
    target_centres, target_sizes = get_centres_and_sizes(target)
    return torch.cat([(target_centres - centres) / sizes, (target_sizes / sizes).log()], dim=-1)


def decode_boxes(reference: Tensor, deltas: Tensor, image_size: tuple[int, int]) -> Tensor:
    """The inverse of `encode_boxes`, clipped to `image_size` (height, width)."""
    centres, sizes = get_centres_and_sizes(reference)
    centres = centres + deltas[..., :2] * sizes
    half_sizes = deltas[..., 2:].clamp(max=MAX_LOG_SCALE).exp() * sizes / 2
    bounds = torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)
    return bounds.clamp(min=0).minimum(reference.new_tensor(image_size[::-1] * 2))


def sample_by_iou(is_eligible: Tensor, ious: Tensor, count: int) -> Tensor:
    """Up to `count` indices of eligible entries, without replacement and in proportion to their IoU."""
    indices = is_eligible.nonzero()[:, 0]
    if len(indices) <= count:
        return indices
    if count == 0:
        return indices[:0]
    return indices[torch.multinomial(ious[indices] + MIN_SAMPLING_WEIGHT, count)]
