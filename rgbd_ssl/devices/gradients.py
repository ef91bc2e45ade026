"""Gradient norms and clipping."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rgbd_ssl.compat import compute_each_norm, multiply_all_, multiply_each_
from rgbd_ssl.devices.sharding import get_local_shard, is_sharded

CLIP_EPSILON = 1e-6


def clip_gradients(parameters: Sequence[nn.Parameter], max_norm: float | None, per_tensor: bool) -> Tensor:
    """Limit the L2 norm of all gradients together, or of each, to `max_norm`. Returns the total norm before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards = [get_local_shard(gradient) for gradient in gradients if is_sharded(gradient)]
    gradients = [gradient for gradient in gradients if not is_sharded(gradient)]
    norms = _compute_norms(gradients)
    if shards:
        squared_norms = _compute_norms(shards).square()
        dist.all_reduce(squared_norms)
        norms = torch.cat([norms, squared_norms.sqrt()])
    total_norm = norms.norm()
    if max_norm and per_tensor:
        multiply_each_(gradients + shards, (max_norm / (norms + CLIP_EPSILON)).clamp(max=1))
    elif max_norm:
        multiply_all_(gradients + shards, (max_norm / (total_norm + CLIP_EPSILON)).clamp(max=1))
    return total_norm


def _compute_norms(gradients: Sequence[Tensor]) -> Tensor:
    if not gradients[0].is_cpu:
        return compute_each_norm(gradients)
    # On a CPU, a dot product is several times faster than a norm.
    return torch.stack([torch.dot(gradient.flatten(), gradient.flatten()) for gradient in gradients]).sqrt()
