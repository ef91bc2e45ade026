"""CPU thread and data worker counts."""

import os

import torch

from rgbd_ssl.devices.memory import tune_allocator

MAX_WORKERS = 14


def configure_threads(thread_count: int | None = None) -> None:
    # `accelerate launch` sets OMP_NUM_THREADS to 1, which leaves all other cores idle.
    environment_thread_count = int(os.environ.get("OMP_NUM_THREADS") or 1)
    default_thread_count = environment_thread_count if environment_thread_count > 1 else count_cores_per_process()
    torch.set_num_threads(thread_count or default_thread_count)
    tune_allocator()


def count_cores_per_process() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def resolve_worker_count(requested: int | None, device: torch.device) -> int:
    """By default none on a CPU, where data workers would only compete with the training step."""
    if requested is not None:
        return requested
    return 0 if device.type == "cpu" else max(1, min(MAX_WORKERS, count_cores_per_process() - 2))
