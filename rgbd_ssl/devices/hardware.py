"""The kind, number and free memory of the devices that a run trains on."""

import os
from typing import Literal, NamedTuple

import psutil
import torch

from rgbd_ssl.devices.collectives import gather_objects
from rgbd_ssl.devices.selection import should_train_on_cpu


class Hardware(NamedTuple):
    kind: Literal["cpu", "gpu"]
    process_count: int
    free_bytes: int
    """For each process: the smallest over all of them."""


def detect_hardware() -> Hardware:
    """Every process of a run must call this at the same point."""
    kind: Literal["cpu", "gpu"] = "cpu" if should_train_on_cpu() else "gpu"
    free_bytes = gather_objects(measure_free_bytes(torch.device("cpu" if kind == "cpu" else "cuda")))
    return Hardware(kind, len(free_bytes), min(free_bytes))


def measure_free_bytes(device: torch.device) -> int:
    """On a CPU, this process's part of the machine's available memory."""
    if device.type == "cuda":
        unused_cache_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_cache_bytes
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
