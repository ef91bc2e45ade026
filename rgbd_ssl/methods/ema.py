"""Teachers whose weights are an exponential moving average (EMA) of the student's."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rgbd_ssl.compat import interpolate_each_
from rgbd_ssl.devices.sharding import get_local_shard
from rgbd_ssl.training.schedules import interpolate_cosine
from rgbd_ssl.training.task import Progress

MAX_AUTOMATIC_MOMENTUM = 0.996


def compute_momentum(initial_momentum: float | None, progress: Progress) -> float:
    """Rises to 1 on a cosine schedule. None starts at an averaging horizon of a tenth of the run."""
    if initial_momentum is None:
        initial_momentum = min(MAX_AUTOMATIC_MOMENTUM, max(0.0, 1 - 10 / progress.total))
    return interpolate_cosine(initial_momentum, 1.0, progress.fraction)


@torch.no_grad()
def update_average(teachers: Iterable[nn.Module], students: Iterable[nn.Module], momentum: float) -> None:
    """θt ← momentum · θt + (1 − momentum) · θs, for parameters and floating-point buffers."""
    interpolate_each_(_list_tensors(teachers), _list_tensors(students), 1 - momentum)


def _list_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """With train.shard, each process updates its own part."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return [get_local_shard(tensor) for tensor in tensors if tensor.is_floating_point()]
