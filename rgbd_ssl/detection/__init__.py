"""RGB-D Cube R-CNN and Omni3D's metrics."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.detection.config import DetectorConfig
    from rgbd_ssl.detection.detector import load_detector
    from rgbd_ssl.detection.scoring import evaluate
    from rgbd_ssl.geometry.iou import iou3d

__all__ = ["DetectorConfig", "evaluate", "iou3d", "load_detector"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "config": ("DetectorConfig",),
        "detector": ("load_detector",),
        "scoring": ("evaluate",),
        ".geometry.iou": ("iou3d",),
    },
)
