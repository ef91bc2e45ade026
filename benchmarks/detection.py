"""Cube R-CNN against torchvision's 2D Faster R-CNN, with the same backbone, pyramid, input and proposal counts.

    python benchmarks/detection.py [--device cuda] [--batch 2]

Both have the paper's sizes on Swin-T at 512×672, and each returns 100 detections per image.
"""

import argparse
import timeit
from collections.abc import Callable

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from rgbd_ssl import create_encoder
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.network import CubeNetwork
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.settings import DetectionSettings
from rgbd_ssl.detection.views import DetectionViews, DetectionViewSettings
from rgbd_ssl.devices.memory import tune_allocator
from rgbd_ssl.scenes import SceneFrames

SIZE = (512, 672)
CLASS_COUNT = 38
DETECTION_COUNT = 100


class PrecomputedBackbone(nn.Module):
    """Returns the feature maps of the `Detector`'s backbone and pyramid, so that only the heads are timed."""

    out_channels = 256
    feature_maps: list[Tensor]

    def forward(self, _: Tensor) -> dict[str, Tensor]:
        return {str(index): feature_map for index, feature_map in enumerate(self.feature_maps)}


def create_faster_rcnn(backbone: PrecomputedBackbone) -> FasterRCNN:
    return FasterRCNN(
        backbone,
        CLASS_COUNT + 1,
        min_size=SIZE[0],
        rpn_anchor_generator=AnchorGenerator([(32 * 2**level,) for level in range(5)], [(0.5, 1, 2)] * 5),
        rpn_post_nms_top_n_train=1000,
        box_roi_pool=MultiScaleRoIAlign(list("0123"), 7, 2),
        box_score_thresh=0.01,
    )


def measure_seconds(function: Callable[[], object], device: str) -> float:
    """The minimum wall time over several calls."""

    def call_synchronously() -> None:
        function()
        torch.get_device_module(device).synchronize()

    return min(timeit.repeat(call_synchronously, number=1, repeat=3 if device == "cpu" else 20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1, help="the batch size")
    options = parser.parse_args()
    tune_allocator()
    torch.manual_seed(0)
    settings = parse_settings(DetectionSettings, ["--config=cube_paper", "--detector.distance=measured"])
    config = DetectorConfig(
        **vars(settings.detector), class_names=[""] * CLASS_COUNT, category_ids=list(range(CLASS_COUNT))
    )
    encoder = create_encoder(settings.encoder.name, pretrained=False)
    detector = Detector(encoder, config).to(options.device)
    network = detector.network
    assert isinstance(network, CubeNetwork)
    precomputed = PrecomputedBackbone()
    baseline = create_faster_rcnn(precomputed).to(options.device)
    frames = SceneFrames(options.batch, SIZE)
    views = DetectionViews(DetectionViewSettings(zoom=(1, 1)), config, frames, frames.get_annotations())
    batch = views.augment_batch(views.crop_views(list(frames), [np.random.default_rng(0)] * len(frames)))
    batch = send_to_device(batch, options.device)
    rgb, depth, intrinsics = batch["views"][:3]
    baseline_targets = [{"boxes": targets.bounds, "labels": targets.classes + 1} for targets in batch["targets"]]

    def run_backbone() -> None:
        outputs = detector.extract_features(rgb, depth, intrinsics)
        if detector.training:
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    def run_detector_heads() -> None:
        if detector.training:
            losses = network.compute_losses(
                precomputed.feature_maps, depth, intrinsics, batch["sizes"], batch["targets"]
            )
            torch.autograd.backward(list(losses.values()))
        else:
            detections = network.detect_objects(precomputed.feature_maps, depth, intrinsics, SIZE)
            assert len(detections[0].scores) == DETECTION_COUNT

    def run_baseline_heads() -> None:
        if baseline.training:
            torch.autograd.backward(list(baseline(list(rgb), baseline_targets).values()))
        else:
            assert len(baseline(list(rgb))[0]["scores"]) == DETECTION_COUNT

    feature_maps = [feature_map.detach() for feature_map in detector.extract_features(rgb, depth, intrinsics)]

    def time_heads(run_heads: Callable[[], None]) -> float:
        """Seconds in the faster of the two memory formats."""
        durations = []
        for memory_format in (torch.channels_last, torch.contiguous_format):
            precomputed.feature_maps = [
                feature_map.clone(memory_format=memory_format).requires_grad_(detector.training)
                for feature_map in feature_maps
            ]
            durations.append(measure_seconds(run_heads, options.device))
        return min(durations)

    for mode, training in (("training", True), ("inference", False)):
        detector.train(training)
        baseline.train(training)
        with torch.set_grad_enabled(training):
            backbone_seconds = measure_seconds(run_backbone, options.device)
            detector_seconds = time_heads(run_detector_heads)
            baseline_seconds = time_heads(run_baseline_heads)
        total_speedup = (backbone_seconds + baseline_seconds) / (backbone_seconds + detector_seconds)
        print(
            f"{mode}: backbone {backbone_seconds:.3f} s; heads {detector_seconds:.3f} s against "
            f"{baseline_seconds:.3f} s, {baseline_seconds / detector_seconds:.2f}× the speed; "
            f"end to end {total_speedup:.2f}×"
        )


if __name__ == "__main__":
    main()
