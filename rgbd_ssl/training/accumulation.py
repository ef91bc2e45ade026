"""Gradient accumulation: micro-batches that together give the gradients and buffers of the whole batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.augment import Batch
from rgbd_ssl.errors import require
from rgbd_ssl.training.task import BATCH_NORMS, Task

REMEDY = "Leave it out; train.gradient_checkpointing also saves memory."


def check_accumulable(task: Task, micro_batch_count: int) -> None:
    """Raise unless micro-batches give the whole batch's gradients. `task` must be in training mode."""
    if micro_batch_count == 1:
        return
    problem = f"train.accumulation_steps {micro_batch_count} would not equal the whole batch"
    require(
        task.accumulable,
        f"{problem}: the loss of {type(task).__name__} is not a sum over frames (its `accumulable` is false). {REMEDY}",
    )
    names = [name for name, module in task.named_modules() if isinstance(module, BATCH_NORMS) and module.training]
    require(
        not names,
        f"{problem}: {len(names)} batch norm layers, such as {''.join(names[:1])}, use batch statistics. {REMEDY}",
    )


def split_batch(batch: Batch, frame_count: int, micro_batch_count: int) -> list[Batch]:
    """Equal micro-batches of consecutive frames, each with all the views of its frames.

    A tensor or list has V · `frame_count` rows, ordered as in `Views`. Scalars are shared by all micro-batches.
    """
    size = frame_count // micro_batch_count
    return [
        {name: _select_frames(name, value, frame_count, slice(start, start + size)) for name, value in batch.items()}
        for start in range(0, frame_count, size)
    ]


def _select_frames(name: str, value: Any, frame_count: int, frames: slice) -> Any:
    if isinstance(value, dict):
        return {key: _select_frames(name, item, frame_count, frames) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [_select_frames(name, item, frame_count, frames) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, list) and not (isinstance(value, Tensor) and value.ndim):
        return value
    require(
        len(value) % frame_count == 0,
        f"train.accumulation_steps cannot split batch[{name!r}]: it has {len(value)} rows for {frame_count} frames.",
    )
    if isinstance(value, list):
        return [item for index, item in enumerate(value) if frames.start <= index % frame_count < frames.stop]
    return value.unflatten(0, (-1, frame_count))[:, frames].flatten(0, 1)


class BufferUpdates:
    """Gives every micro-batch the buffers as they were before the step, and then applies their mean update.

    An exponential moving average of a batch mean, such as DINO's centre, thus moves once, by the whole batch's mean.
    It writes through `.data`, because DDP and autograd may hold a buffer's version.
    """

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.buffers = [buffer for buffer in buffers if buffer.is_floating_point()]
        self.initial_values = [buffer.clone() for buffer in self.buffers]
        self.deferred_updates: list[Tensor] = []
        self.deferred_count = 0

    def defer_update(self) -> None:
        """Call it after each micro-batch but the last."""
        self.deferred_updates = self._sum_updates()
        self.deferred_count += 1
        for buffer, initial_value in zip(self.buffers, self.initial_values, strict=True):
            buffer.data.copy_(initial_value)

    def commit_update(self, is_finite: Tensor) -> None:
        """Apply the mean update, or restore the initial values if the scalar `is_finite` is false."""
        values = self.buffers
        if self.deferred_count:
            pairs = zip(self.initial_values, self._sum_updates(), strict=True)
            values = [initial_value + update / (self.deferred_count + 1) for initial_value, update in pairs]
        for buffer, value, initial_value in zip(self.buffers, values, self.initial_values, strict=True):
            buffer.data.copy_(torch.where(is_finite, value, initial_value))

    def _sum_updates(self) -> list[Tensor]:
        """The comparison keeps a constant infinite value, as in an attention mask, from becoming NaN."""
        pairs = zip(self.buffers, self.initial_values, strict=True)
        updates = [
            torch.where(buffer == initial_value, 0, buffer.data - initial_value) for buffer, initial_value in pairs
        ]
        for update, deferred_update in zip(updates, self.deferred_updates, strict=False):
            update += deferred_update
        return updates
