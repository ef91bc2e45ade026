"""The default architectures with random weights and one input size, for timing."""

import torch

from rgbd_ssl import Encoder, create_encoder
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.scenes import CLASS_NAMES
from rgbd_ssl.segmentation.config import PYRAMID_MODEL, SegmenterConfig
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.segmentation.task import LoraSettings

SHORT_SIDE = 224


def create_untrained_encoder() -> Encoder:
    torch.manual_seed(0)
    return create_encoder(pretrained=False).eval()


def create_untrained_segmenter(model: str = PYRAMID_MODEL) -> Segmenter:
    class_names = list(CLASS_NAMES)
    config = SegmenterConfig(
        model=model,
        side=SHORT_SIDE,
        class_names=class_names,
        label_values=list(range(len(class_names))),
        adapter_rank=LoraSettings.rank if model == PYRAMID_MODEL else 0,
    )
    encoder = create_untrained_encoder() if model == PYRAMID_MODEL else None
    return Segmenter(encoder, config).eval()


def create_untrained_detector() -> Detector:
    class_names = list(CLASS_NAMES)
    config = DetectorConfig(side=SHORT_SIDE, class_names=class_names, category_ids=list(range(len(class_names))))
    return Detector(create_untrained_encoder(), config).eval()
