"""The interface of segmentation networks, and the input normalisation of the comparison models."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from rgbd_ssl.encoders import Encoder
from rgbd_ssl.segmentation.config import SegmenterConfig

GREY_MEAN = 0.449
GREY_STD = 0.226
DROP_PATH = 0.1
CHANNEL_DROPOUT = 0.1


class NetworkOutput(NamedTuple):
    logits: Tensor
    """(B, classes, h, w), over the whole input."""
    branches: Sequence[Tensor] = ()
    """Auxiliary logits, trained with the same loss."""
    penalty: Tensor | float = 0.0
    """A regularisation term that is added to the loss."""
    features: Tensor | None = None
    """The encoder's last (B, C, h, w) feature map."""


class Network(nn.Module):
    size_divisor: int
    """The input's height and width must be multiples of this."""

    def forward(
        self, encoder: Encoder | None, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
    ) -> NetworkOutput:
        """`rgb` is (B, 3, H, W) in [0, 1], and `depth` is (B, 1, H, W) in metres, 0 where invalid.

        `intrinsics` is (B, 3, 3) or (1, 3, 3). `keep` is the (B, 2) modality dropout mask: true keeps colour, depth.
        """
        raise NotImplementedError


class ComparisonNetwork(Network):
    """Normalises colour, and depth as a greyscale image, with ImageNet statistics. Missing values become 0."""

    size_divisor = 32
    mean: Tensor
    std: Tensor

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        self.depth_range = config.depth_range
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(
        self, encoder: Encoder | None, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
    ) -> NetworkOutput:
        near, far = self.depth_range
        zeros = torch.zeros_like(next(image for image in (rgb, depth) if image is not None)[:, :1])
        colour = zeros.expand(-1, 3, -1, -1) if rgb is None else (rgb - self.mean) / self.std
        if depth is None:
            depth = zeros
        else:
            intensity = ((depth - near) / (far - near)).clamp(0, 1)
            depth = (intensity - GREY_MEAN) / GREY_STD * (depth > 0)
        if keep is not None:
            colour = colour * keep[:, 0, None, None, None]
            depth = depth * keep[:, 1, None, None, None]
        return self.segment_images(colour.contiguous(memory_format=torch.channels_last), depth)

    def segment_images(self, colour: Tensor, depth: Tensor) -> NetworkOutput:
        """`colour` (B, 3, H, W) and `depth` (B, 1, H, W) are normalised."""
        raise NotImplementedError


def resize_like(feature_map: Tensor, reference: Tensor) -> Tensor:
    """Resize bilinearly to the height and width of `reference`."""
    if feature_map.shape[2:] == reference.shape[2:]:
        return feature_map
    return F.interpolate(feature_map, reference.shape[2:], mode="bilinear")
