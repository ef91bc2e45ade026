"""Semantic segmentation: models, training and scoring."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.segmentation.config import SegmenterConfig
    from rgbd_ssl.segmentation.evaluation import evaluate
    from rgbd_ssl.segmentation.inference import InferenceSettings
    from rgbd_ssl.segmentation.segmenter import Segmenter, load_segmenter, two_stage

__all__ = ["InferenceSettings", "Segmenter", "SegmenterConfig", "evaluate", "load_segmenter", "two_stage"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "config": ("SegmenterConfig",),
        "evaluation": ("evaluate",),
        "inference": ("InferenceSettings",),
        "segmenter": ("Segmenter", "load_segmenter", "two_stage"),
    },
)
