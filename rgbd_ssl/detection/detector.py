"""`Detector`: one interface for resizing inputs, inference, saving and export, over both heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.network import CubeNetwork
from rgbd_ssl.detection.detections import Detections
from rgbd_ssl.detection.points.network import PointNetwork
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike
from rgbd_ssl.modules.downstream import DownstreamModel, OnnxSignature, resize_inputs


class Detector(DownstreamModel):
    kind = "detector"
    config_class = DetectorConfig
    pipeline_tag = "object-detection"
    usage = (
        "intrinsics = torch.tensor([[200.0, 0, 112], [0, 200, 84], [0, 0, 1]])\n"
        "boxes, scores, bounds = detector(rgb, depth, intrinsics)[0]"
    )
    encoder: Encoder
    config: DetectorConfig

    def __init__(self, encoder: Encoder, config: DetectorConfig) -> None:
        super().__init__(encoder, config)
        class_count = len(config.class_names)
        require(
            len(config.category_ids) == class_count,
            f"category_ids must have one id for each of the {class_count} class_names, got {len(config.category_ids)}.",
        )
        self.network = PointNetwork(encoder, config) if config.head == "points" else CubeNetwork(encoder, config)
        if config.window:
            self._enable_window_attention(config.window)

    def _enable_window_attention(self, window_size: int) -> None:
        """As in ViTDet, the blocks that feed the head keep global attention."""
        for backbone in filter(None, (self.encoder.backbone, self.encoder.depth_backbone)):
            if not isinstance(backbone, VitBackbone):
                raise InputError(
                    f"detector.window is for a ViT, got {window_size} with {self.encoder.config.name}. Set it to 0."
                )
            block_indices = range(len(backbone.levels))
            backbone.window_sizes = {index: window_size for index in block_indices if index not in self.network.layers}

    @torch.no_grad()
    def forward(self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor) -> list[Detections]:
        """The inputs are those of `Encoder`, at any size, except that `intrinsics` is required."""
        require(intrinsics is not None, "A 3D detector needs the camera's intrinsics, got intrinsics=None.")
        rgb, depth, original_size = self.validate_inputs(rgb, depth, intrinsics)
        size = self.config.get_input_size(original_size)
        rgb, depth, resized_intrinsics = resize_inputs(rgb, depth, intrinsics, original_size, size)
        assert resized_intrinsics is not None
        features = self.extract_features(rgb, depth, resized_intrinsics)
        batch_size = next(image for image in (rgb, depth) if image is not None).shape[0]
        batch_intrinsics = resized_intrinsics.to(self.device, torch.float32).expand(batch_size, 3, 3)
        results = self.network.detect_objects(features, depth, batch_intrinsics, size)
        scale = torch.tensor([original_size[1] / size[1], original_size[0] / size[0]] * 2, device=self.device)
        # Subtracting 0.5 moves the pixel centres to integer coordinates, as in the intrinsics.
        return [detections._replace(bounds=detections.bounds * scale - 0.5) for detections in results]

    def get_onnx_signature(self) -> OnnxSignature:
        outputs = ("centres", "sizes", "rotations", "classes", "scores", "bounds")
        return OnnxSignature(outputs, self.config.get_input_size((3, 4)), batched=False, needs_intrinsics=True)

    def forward_onnx(self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor | None) -> Sequence[Tensor]:
        ((boxes, scores, bounds),) = self(rgb, depth, intrinsics)
        return boxes.centres, boxes.sizes, boxes.rotations, boxes.classes, scores, bounds

    def extract_features(
        self, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, keep: Tensor | None = None
    ) -> Any:
        """The input of `network`'s heads. `keep` is the modality dropout mask."""
        return self.network.combine_levels(
            self.encoder.encode(rgb, depth, intrinsics, keep, self.network.layers).intermediates
        )


def load_detector(source: PathLike, revision: str | None = None) -> Detector:
    """A trained detector from its export directory, its run directory or a Hub id, in eval mode."""
    return Detector.from_pretrained(source, revision)
