"""A run's length: a fixed number of steps, or as many as fit a time budget."""

import math
import sys
import time
from collections.abc import Callable

from rgbd_ssl.training.task import Progress


class RunLength:
    """With `minutes`, `step_count` is estimated again after every step, so that schedules follow the elapsed time."""

    def __init__(self, step_count: int, minutes: float | None) -> None:
        self.step_count = step_count
        self.minutes = minutes
        self.seconds = 0.0
        """The training time up to the last step, over all launches."""
        self.updated_at = time.perf_counter()

    @property
    def max_step_count(self) -> int:
        return sys.maxsize if self.minutes else self.step_count

    def restore_time(self, step: int, seconds: float) -> None:
        self.seconds = seconds
        self.updated_at = time.perf_counter()
        self._estimate_step_count(step)

    def finish_step(self, step: int, find_maximum: Callable[[float], float]) -> Progress:
        """`find_maximum` reduces over the processes, so that all of them agree on the last step."""
        now = time.perf_counter()
        self.seconds += now - self.updated_at
        self.updated_at = now
        if self.minutes:
            self.seconds = find_maximum(self.seconds)
            self._estimate_step_count(step)
        return Progress(step, self.step_count)

    def _estimate_step_count(self, step: int) -> None:
        if self.minutes and step:
            self.step_count = max(step, math.floor(step * 60 * self.minutes / self.seconds))


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
