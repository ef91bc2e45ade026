"""Creating the `Accelerator` of a run."""

import os
from datetime import timedelta

from accelerate import Accelerator
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
)

from rgbd_ssl.compat import reset_accelerator_state
from rgbd_ssl.devices.precision import resolve_precision
from rgbd_ssl.devices.selection import should_train_on_cpu
from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.errors import require
from rgbd_ssl.training.launcher import LaunchOptions, get_launch_options
from rgbd_ssl.training.settings import TrainSettings

PEER_TIMEOUT = timedelta(hours=2)
"""How long the other processes wait while the main process evaluates or fills the cache."""


def create_accelerator(settings: TrainSettings, bf16_on_cpu: bool = False) -> Accelerator:
    launch = get_launch_options()
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    require(
        (launch.process_count or 1) <= world_size,
        f"accelerate launch --num_processes {launch.process_count} started one process, as it does without several "
        f"GPUs. On CPUs, use: torchrun --nproc-per-node {launch.process_count} SCRIPT",
    )
    # Without cpu=True, processes started on a machine without a GPU would each train alone.
    on_cpu = should_train_on_cpu()
    requested_precision = launch.precision if settings.precision == "auto" else settings.precision
    precision = resolve_precision(requested_precision, on_cpu, bf16_on_cpu)
    handlers = [
        AutocastKwargs(cache_enabled=False),  # A CUDA graph cannot capture the autocast cache.
        DistributedDataParallelKwargs(gradient_as_bucket_view=True),
    ]
    if world_size > 1:
        handlers.append(InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=PEER_TIMEOUT))
    reset_accelerator_state()
    # `TrainStep` accumulates, so Accelerate must not also scale the loss by a value from the environment.
    accumulation = GradientAccumulationPlugin(num_steps=1)
    accelerator = Accelerator(
        cpu=on_cpu, mixed_precision=precision, kwargs_handlers=handlers, gradient_accumulation_plugin=accumulation
    )
    process_count = accelerator.num_processes
    require(
        process_count == world_size,
        f"WORLD_SIZE is {world_size}, but {process_count} processes connected. Check the launcher's options.",
    )
    require(
        settings.batch_size % process_count == 0,
        f"train.batch_size must be a multiple of the {process_count} processes, got {settings.batch_size}.",
    )
    configure_threads(settings.threads or launch.thread_count)
    return accelerator


def resolve_accumulation_steps(settings: TrainSettings, launch: LaunchOptions, process_count: int) -> int:
    """The number of micro-batches per step. Like --num_processes, the launcher's option divides the batch."""
    counts = {settings.accumulation_steps, launch.accumulation_steps} - {None}
    require(
        len(counts) <= 1,
        f"train.accumulation_steps is {settings.accumulation_steps}, but accelerate's --gradient_accumulation_steps is "
        f"{launch.accumulation_steps}. Leave one out.",
    )
    count = settings.accumulation_steps or launch.accumulation_steps or 1
    require(
        count > 0 and settings.batch_size % (count * process_count) == 0,
        f"train.batch_size must be a multiple of the accumulation steps ({count}) times the processes "
        f"({process_count}), got {settings.batch_size}.",
    )
    return count
