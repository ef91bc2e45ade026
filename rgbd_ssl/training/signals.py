"""Graceful shutdown on SIGTERM and SIGINT, and error messages for a worker or peer process that died."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from rgbd_ssl.errors import TrainingFailed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# `accelerate launch` forwards no signal to a single process, so its exit is treated as a SIGTERM.
_LAUNCHER_PID = os.getppid() if {"ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID"} & os.environ.keys() else None


class StopRequests:
    """Records stop signals instead of exiting, so that the trainer can finish its step and save a checkpoint."""

    def __enter__(self) -> "StopRequests":
        self.received_signal = 0
        self.previous_handlers = [signal.signal(signal_number, self._record_signal) for signal_number in STOP_SIGNALS]
        # A reduction on the CPU does not synchronise the GPU.
        self.group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in zip(STOP_SIGNALS, self.previous_handlers, strict=True):
            signal.signal(signal_number, handler)

    def _record_signal(self, signal_number: int, _: object) -> None:
        self.received_signal = signal_number

    def synchronise_signal(self) -> int:
        """The signal that any process has received, or 0. All must call this at the same step."""
        is_orphaned = _LAUNCHER_PID is not None and os.getppid() != _LAUNCHER_PID
        return int(self.find_maximum(self.received_signal or (int(signal.SIGTERM) if is_orphaned else 0)))

    def find_maximum(self, value: float) -> float:
        """Over all processes."""
        maximum = torch.tensor(value, dtype=torch.float64)
        if self.group is not None:
            dist.all_reduce(maximum, dist.ReduceOp.MAX, self.group)
        return float(maximum)


@contextmanager
def translate_process_errors() -> Iterator[None]:
    """torch reports a dead worker or peer, and exhausted memory, as a RuntimeError, at whatever line was running.

    The step may be half done, so nothing is saved.
    """
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TrainingFailed(
                "The device ran out of memory. Pass --train.gradient_checkpointing true, which resumes this run, or a "
                "lower --train.batch_size. --data.on_device false also frees memory, and so does --train.shard true "
                "with several processes."
            ) from error
        if "DataLoader worker" in str(error):
            cause = "A data worker died, most often for lack of memory; --train.workers sets their number."
        elif dist.is_initialized() and (isinstance(error, dist.DistError) or "gloo" in str(error)):
            cause = "Another process of this run died, or cannot be reached; its own output says why."
        else:
            raise
        raise TrainingFailed(f"{cause} The same command resumes from the last checkpoint.") from error


@contextmanager
def mask_stop_signals() -> Iterator[None]:
    """Processes started inside inherit the blocked signals, so none can terminate them before `initialise_worker`."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialise_worker(_worker_index: int) -> None:
    """A terminal or scheduler signals data workers too, and the step needs them until it ends."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    sys.excepthook = _report_worker_error


def _report_worker_error(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    # The main process reports why it dropped the connection through which a batch was being transferred.
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(error_type, error, traceback)
