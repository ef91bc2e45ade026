"""The training loop of every script, on Accelerate."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.config.parsing import parse_settings
    from rgbd_ssl.training.datasets import DataSettings
    from rgbd_ssl.training.optimisers import OptimiserSettings
    from rgbd_ssl.training.settings import RunSettings, TrainSettings
    from rgbd_ssl.training.task import Progress, Task
    from rgbd_ssl.training.trainer import Trainer

__all__ = [
    "DataSettings",
    "OptimiserSettings",
    "Progress",
    "RunSettings",
    "Task",
    "TrainSettings",
    "Trainer",
    "parse_settings",
]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "datasets": ("DataSettings",),
        "optimisers": ("OptimiserSettings",),
        "settings": (
            "RunSettings",
            "TrainSettings",
        ),
        "task": ("Progress", "Task"),
        "trainer": ("Trainer",),
        ".config.parsing": ("parse_settings",),
    },
)
