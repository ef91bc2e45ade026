"""A frozen encoder's features of each frame's fixed training views, which make further epochs cheap."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.augment import Views
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.devices.hardware import measure_free_bytes
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.evaluation.inference import use_eval_mode

MEMORY_FRACTION = 0.5


class FeatureCache:
    """Views that do not fit half of the free memory are encoded again each time, with the same result."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.features: dict[Hashable, Tensor] = {}
        self.free_bytes: float | None = None

    def contains_views(self, keys: Sequence[Hashable]) -> bool:
        return all(key in self.features for key in keys)

    def add_views(
        self, keys: Sequence[Hashable], sizes: Sequence[Sequence[int]], views: Views, keep: Tensor
    ) -> dict[Hashable, Tensor]:
        """Encode the augmented `views` that are missing. Each runs alone and unpadded, so its batch has no effect."""
        detector = self.detector
        if self.free_bytes is None:
            self.free_bytes = MEMORY_FRACTION * measure_free_bytes(detector.device)
        encoded = {}
        for row, (key, (height, width)) in enumerate(zip(keys, sizes, strict=True)):
            if key in self.features:
                continue
            images = (image[row, None, :, :height, :width] for image in (views.rgb, views.depth))
            with use_eval_mode(detector.encoder):
                inputs = select_modalities(detector.config.inputs, *images)
                encoded[key] = detector.extract_features(*inputs, views.intrinsics[row, None], keep[row, None])[
                    0
                ].half()
            if encoded[key].nbytes < self.free_bytes:
                self.free_bytes -= encoded[key].nbytes
                self.features[key] = encoded[key]
        return encoded

    def stack_features(self, keys: Sequence[Hashable], encoded: dict[Hashable, Tensor], grid: Sequence[int]) -> Tensor:
        """(B, C, *grid) in float32, zero-padded. `encoded` is the result of `add_views`."""
        feature_maps = [(encoded[key] if key in encoded else self.features[key]).permute(1, 2, 0) for key in keys]
        padded = [
            F.pad(cells, (0, 0, 0, grid[1] - cells.shape[1], 0, grid[0] - cells.shape[0])) for cells in feature_maps
        ]
        return torch.stack(padded).float().permute(0, 3, 1, 2)
