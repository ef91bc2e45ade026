"""Benschop's two-stage pipeline: one segmenter masks the background, and another labels the rest."""

from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN
from torch import Tensor

from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.segmentation.networks.network import Network, NetworkOutput

BACKGROUND_LOGIT_OFFSET = 100.0
"""Added to the background logit of masked pixels, so that the first stage decides them."""


class Stage(Protocol):
    """What the pipeline needs from a segmenter."""

    config: Any
    encoder: Encoder | None
    network: Network

    def eval(self) -> Any: ...

    def compute_coarse_logits(
        self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None = None, scale_factor: float = 1.0
    ) -> Tensor: ...


class TwoStage(Network):
    """If one stage's modality is missing, the other stage's logits are returned."""

    def __init__(self, first: Stage, second: Stage, background: int) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.background = background
        self.size_divisor = second.network.size_divisor

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.first.eval()
        return self

    def forward(
        self, encoder: Encoder | None, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None
    ) -> NetworkOutput:
        def can_run(stage: Stage) -> bool:
            return any(image is not None for image in select_modalities(stage.config.inputs, rgb, depth))

        size = next(image for image in (rgb, depth) if image is not None).shape[2:]
        background_mask = None
        if can_run(self.first):
            scale_factor = min(size) / self.second.config.side
            with torch.no_grad():
                logits = self.first.compute_coarse_logits(rgb, depth, intrinsics, scale_factor)
            if not can_run(self.second):
                return NetworkOutput(logits)
            predicted = F.interpolate(logits, size, mode="bilinear").max(1, keepdim=True).indices
            background_mask = predicted == self.background
            if rgb is not None:
                channels = zip(rgb.split(1, dim=1), IMAGENET_DEFAULT_MEAN, strict=True)
                rgb = torch.cat([channel.masked_fill(background_mask, mean) for channel, mean in channels], dim=1)
            if depth is not None:
                depth = depth * ~background_mask
        rgb, depth = select_modalities(self.second.config.inputs, rgb, depth)
        output = self.second.network(self.second.encoder, rgb, depth, intrinsics, None)
        if self.training or background_mask is None:
            return output
        logits = F.interpolate(output.logits, size, mode="bilinear")
        is_background_class = torch.arange(logits.shape[1], device=logits.device)[:, None, None] == self.background
        return NetworkOutput(logits + BACKGROUND_LOGIT_OFFSET * (background_mask & is_background_class))
