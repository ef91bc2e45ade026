"""Schedules, as functions of a run's progress alone, so that resuming needs no state."""

import math

from rgbd_ssl.training.task import Progress


def interpolate_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def compute_warmup_cosine(progress: Progress, warmup_fraction: float, final_scale: float) -> float:
    """Rises linearly to 1 over `warmup_fraction` of the run, then decays to `final_scale` on a cosine."""
    warmup_steps = round(warmup_fraction * progress.total)
    if progress.step < warmup_steps:
        return (progress.step + 1) / warmup_steps
    return interpolate_cosine(1.0, final_scale, (progress.step - warmup_steps) / (progress.total - warmup_steps))
