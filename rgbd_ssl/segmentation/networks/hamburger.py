"""The Hamburger decoder (Geng et al., 2021): global context from non-negative matrix factorisation (NMF)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.segmentation.networks.network import CHANNEL_DROPOUT, resize_like

WIDTH = 512
RANK = 64
NORM_EPSILON = 1e-3
DIVISION_EPSILON = 1e-6
TRAINING_ITERATIONS = 6
EVALUATION_ITERATIONS = 7


def reconstruct_low_rank(values: Tensor, bases: Tensor, iteration_count: int) -> Tensor:
    """The NMF reconstruction of non-negative (B, C, N) `values`, starting from (B, C, rank) `bases`."""
    bases = F.normalize(bases, dim=1)
    coefficients = (values.mT @ bases).softmax(2)
    for _ in range(iteration_count):
        coefficients = _update_factor(coefficients, bases, values.mT)
        bases = _update_factor(bases, coefficients, values)
    return bases @ _update_factor(coefficients, bases, values.mT).mT


def _update_factor(factor: Tensor, fixed_factor: Tensor, target: Tensor) -> Tensor:
    """Lee and Seung's multiplicative update for `target ≈ factor @ fixed_factor.mT`."""
    return factor * (target @ fixed_factor) / (factor @ (fixed_factor.mT @ fixed_factor) + DIVISION_EPSILON)


def _create_conv_norm(in_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH, NORM_EPSILON))


class HamburgerDecoder(nn.Module):
    """Training samples new initial bases at each step. Evaluation uses stored ones, so that it is deterministic."""

    bases: Tensor

    def __init__(self, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.squeeze = _create_conv_norm(in_channels)
        self.before = nn.Conv2d(WIDTH, WIDTH, 1)
        self.after = _create_conv_norm(WIDTH)
        self.classifier = nn.Sequential(
            _create_conv_norm(WIDTH), nn.ReLU(), nn.Dropout2d(CHANNEL_DROPOUT), nn.Conv2d(WIDTH, class_count, 1)
        )
        self.register_buffer("bases", torch.rand(1, WIDTH, RANK))

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        """(B, classes, h, w) logits at the resolution of the first feature map."""
        concatenated = torch.cat([resize_like(level, feature_maps[0]) for level in feature_maps], dim=1)
        squeezed = self.squeeze(concatenated).relu()
        values = self.before(squeezed).relu().flatten(2).float()
        with disable_autocast(values.device):
            if self.training:
                bases = torch.rand(len(values), WIDTH, RANK, device=values.device)
                reconstruction = reconstruct_low_rank(values, bases, TRAINING_ITERATIONS)
            else:
                reconstruction = reconstruct_low_rank(values, self.bases, EVALUATION_ITERATIONS)
        return self.classifier((squeezed + self.after(reconstruction.unflatten(2, squeezed.shape[2:]))).relu())
