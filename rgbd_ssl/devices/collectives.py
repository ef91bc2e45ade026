"""Collective operations that are the identity in a single process."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


def gather_frames(values: Tensor) -> Tensor:
    """Differentiable all-gather: (V, B, ...) on each process to (V, process_count · B, ...)."""
    if not dist.is_initialized():
        return values
    from lightly.utils.dist import gather

    return torch.cat(gather(values.contiguous()), dim=1)


def average_over_processes(values: Tensor) -> Tensor:
    if not dist.is_initialized():
        return values
    total = values.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def gather_objects[T](value: T) -> list[T]:
    """Each process's `value`, by rank. Tensors in it must be on the CPU."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class WorkShard(NamedTuple):
    """This process's part of an evaluation. The default is all of it, without any communication."""

    rank: int = 0
    process_count: int = 1

    def select_part(self, count: int) -> slice:
        """Consecutive indices, so that the gathered parts are in their original order."""
        return slice(count * self.rank // self.process_count, count * (self.rank + 1) // self.process_count)

    def gather_parts[T](self, part: T) -> list[T]:
        return gather_objects(part) if self.process_count > 1 else [part]


ALL_WORK = WorkShard()
