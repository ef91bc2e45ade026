"""Robustness of segmenters to changes of light, distance, background and sensor."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.segmentation.robustness.candidates import Candidate, as_candidate
    from rgbd_ssl.segmentation.robustness.run import SweepSettings, measure_robustness

__all__ = ["Candidate", "SweepSettings", "as_candidate", "measure_robustness"]
__getattr__ = create_lazy_getattr(
    __name__, {"candidates": ("Candidate", "as_candidate"), "run": ("SweepSettings", "measure_robustness")}
)
