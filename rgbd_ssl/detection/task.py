"""The detector's training objective, with modality dropout and Cube R-CNN's divergence guard."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rgbd_ssl.augment import Batch
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.feature_cache import FeatureCache
from rgbd_ssl.detection.points.network import PointNetwork
from rgbd_ssl.devices.collectives import average_over_processes
from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.errors import TrainingFailed
from rgbd_ssl.training.task import Metrics, Progress, Task

SPIKE_FACTOR = 4.0
LOSS_EMA_WEIGHT = 0.02
MAX_SKIPPED_FRACTION = 0.02
MIN_STEPS_BEFORE_CHECK = 2500


class DetectionTask(Task):
    loss_ema: Tensor

    def __init__(
        self, detector: Detector, dropout: DropoutMix, augment_batch: Callable[[Batch], Batch] | None = None
    ) -> None:
        """`augment_batch` is needed for batches of fixed "variants", whose features are then cached."""
        super().__init__()
        self.detector = detector
        self.dropout = dropout
        self.augment_batch = augment_batch
        self.cache = FeatureCache(detector)
        self.replayable = isinstance(detector.network, PointNetwork)
        self.register_buffer("loss_ema", torch.zeros(()))

    def begin_step(self, batch: Batch, progress: Progress) -> None:
        network = self.detector.network
        keys = batch.pop("variants", None)
        if keys is None:
            return
        assert self.augment_batch and isinstance(network, PointNetwork)
        encoded = {}
        if not self.cache.contains_views(keys):
            views = self.augment_batch(batch)["views"]
            keep = self.dropout.sample_keep_mask(views.random_values[:, 0])
            encoded = self.cache.add_views(keys, batch["sizes"].tolist(), views, keep)
        stride = network.head.stride
        divisor = max(stride, self.detector.encoder.backbone.size_divisor)
        grid = [math.ceil(length / divisor) * divisor // stride for length in batch["views"].depth.shape[2:]]
        batch["features"] = self.cache.stack_features(keys, encoded, grid)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = batch["views"]
        detector = self.detector
        network = detector.network
        keep = self.dropout.sample_keep_mask(views.random_values[:, 0])
        # The heads read depth too, so modality dropout is also applied to the depth map.
        rgb, depth = select_modalities(detector.config.inputs, views.rgb, views.depth * keep[:, 1, None, None, None])
        features = batch.get("features")
        if features is None:
            features = detector.extract_features(rgb, depth, views.intrinsics, keep)
        if isinstance(network, PointNetwork):
            # Most proposals of a trained head are duplicates, so training refines fewer.
            query_count = 2 * network.query_count // 3
            with disable_autocast(keep.device):
                losses = network.head.compute_losses(
                    features, views.depth, keep[:, 1], views.intrinsics, batch["sizes"], batch["targets"], query_count
                )
        else:
            losses = network.compute_losses(features, depth, views.intrinsics, batch["sizes"], batch["targets"])
        return self.mask_loss_spike(torch.stack(list(losses.values())).sum()), losses

    def mask_loss_spike(self, loss: Tensor) -> Tensor:
        """NaN for a loss spike, so that every process skips the step and restores `loss_ema`."""
        mean_loss = average_over_processes(loss.detach())
        baseline = torch.where(self.loss_ema > 0, self.loss_ema, 2 * mean_loss)
        self.loss_ema.copy_(baseline.lerp(mean_loss, LOSS_EMA_WEIGHT))
        return loss + torch.where(mean_loss > SPIKE_FACTOR * baseline, torch.nan, 0)

    def review(self, metrics: dict[str, float], progress: Progress) -> None:
        if progress.step > MIN_STEPS_BEFORE_CHECK and metrics["skipped_steps"] >= MAX_SKIPPED_FRACTION * progress.step:
            raise TrainingFailed(
                f"The detector is diverging: {metrics['skipped_steps']} of {progress.step} steps were skipped for a "
                "loss spike. Lower optimiser.lr and optimiser.head_lr, or raise train.batch_size."
            )
