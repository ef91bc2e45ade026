"""Timing a training process from outside, between two of its logged steps."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

HAS_GPU = torch.cuda.is_available()
GPU_UTILISATION_COMMAND = [
    "nvidia-smi",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "--id=0",
    "-lms",
    "100",
]


class TimingWindow(NamedTuple):
    first_step: int
    last_step: int
    log_every: int


class Measurement(NamedTuple):
    frames_per_second: float
    peak_gb: float
    """The main process's peak resident memory."""
    gpu_utilisation: float | None
    """In percent."""


def read_last_logged_step(directory: Path) -> int:
    with suppress(FileNotFoundError, IndexError, json.JSONDecodeError):
        return json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    return 0


def measure_process(
    pid: int, has_ended: Callable[[], bool], output_directory: Path, window: TimingWindow, batch_size: int
) -> Measurement | None:
    """Wait until the process logs `window.last_step` into `output_directory`, then kill it. None if it ends before."""
    process = psutil.Process(pid)
    first: tuple[int, float] | None = None
    peak_bytes = 0
    gpu_monitor = None
    try:
        while (step := read_last_logged_step(output_directory)) < window.last_step or not first or step == first[0]:
            if has_ended():
                return None
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            if step >= window.first_step and not first:
                first = (step, time.perf_counter())
                if HAS_GPU:
                    gpu_monitor = subprocess.Popen(GPU_UTILISATION_COMMAND, stdout=subprocess.PIPE, text=True)
            time.sleep(0.01)
        frames_per_second = (step - first[0]) * batch_size / (time.perf_counter() - first[1])
    finally:
        if gpu_monitor:
            gpu_monitor.terminate()
        with suppress(psutil.NoSuchProcess):
            for running_process in (process, *process.children(recursive=True)):
                running_process.kill()
    samples = gpu_monitor.communicate()[0].split() if gpu_monitor else []
    return Measurement(frames_per_second, peak_bytes / 1e9, statistics.mean(map(float, samples)) if samples else None)
