"""Loss functions of the pretraining recipes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.devices.precision import disable_autocast


def compute_barlow_loss(first: Tensor, second: Tensor, redundancy: float) -> tuple[Tensor, Tensor]:
    """Barlow Twins' Eq. 1 for two (N, D) projections, and the mean of the cross-correlation's diagonal.

    With Eq. 2's C = AᵀB/N, ‖C‖² = Σ(AAᵀ ⊙ BBᵀ)/N², so the D×D matrix is formed only if D < N.
    """
    with disable_autocast(first.device):
        dtype = torch.promote_types(first.dtype, torch.float32)
        z_a = F.batch_norm(first.to(dtype), None, None, training=True)
        z_b = F.batch_norm(second.to(dtype), None, None, training=True)
        batch_size, width = z_a.shape
        diagonal = (z_a * z_b).mean(0)
        squares = (z_a @ z_a.T) * (z_b @ z_b.T) if batch_size <= width else (z_a.T @ z_b).square()
        off_diagonal = squares.sum() / batch_size**2 - diagonal.square().sum()
        return (1 - diagonal).square().sum() + redundancy * off_diagonal, diagonal.mean()


def compute_dino_loss(student_logits: Tensor, targets: Tensor) -> Tensor:
    """DINO's Eq. 3: the mean cross-entropy over all pairs of a teacher view and a different student view.

    student_logits: (S, N, K), divided by the temperature. targets: (T, N, K) probabilities of the first T views.
    """
    teacher_view_count = len(targets)
    student_view_count, batch_size = student_logits.shape[:2]
    log_probabilities = student_logits.log_softmax(-1)
    other_view_sums = log_probabilities.sum(0) - log_probabilities[:teacher_view_count]
    return -(targets * other_view_sums).sum() / (teacher_view_count * (student_view_count - 1) * batch_size)


def compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-30).log()).sum(-1)


def compute_masked_mse(predicted: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Weighted MSE of (N, L, D) patches, averaged per view first so that it does not depend on the process count."""
    weight = weight.expand_as(target)
    return (((predicted - target).square() * weight).sum((1, 2)) / weight.sum((1, 2)).clamp(min=1)).mean()
