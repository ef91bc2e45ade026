"""Label-free encoder metrics: RankMe, cross-modal retrieval and feature drift."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_effective_rank(features: Tensor) -> float:
    """RankMe of (N, C) features: the exponential of the entropy of their singular values."""
    if not features.isfinite().all():
        return 0.0
    singular_values = torch.linalg.eigvalsh(features.double().T @ features.double()).clamp(min=0).sqrt()
    return float(torch.special.entr(singular_values / singular_values.sum()).sum().exp().nan_to_num(0))


def compute_retrieval_accuracy(queries: Tensor, gallery: Tensor) -> float:
    """Top-1 retrieval in percent: row i of (N, C) `queries` must match row i of `gallery`, after centring both."""
    queries = F.normalize(queries - queries.mean(0), dim=1)
    gallery = F.normalize(gallery - gallery.mean(0), dim=1)
    return 100 * float(((queries @ gallery.T).argmax(1) == torch.arange(len(queries))).float().mean())


def compute_drift(features: Tensor, initial_features: Tensor) -> float:
    """The mean cosine distance between corresponding rows of two (N, C) tensors."""
    distance = float(1 - F.cosine_similarity(features, initial_features, dim=1).mean())
    return round(distance, 4) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
