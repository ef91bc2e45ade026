"""What all pretraining methods share: modality dropout and feature distillation (the anchor loss)."""

from torch import Tensor

from rgbd_ssl.augment import Batch, Views
from rgbd_ssl.encoders import DropoutMix, Encoder
from rgbd_ssl.encoders.backbones import Features
from rgbd_ssl.methods.anchor import AnchorLoss
from rgbd_ssl.training.task import Metrics, Progress, Task


class Method(Task):
    """A pretraining objective. Subclasses implement `forward`; `configure_method` sets `dropout` and `anchor`."""

    view_count = 2
    """Views of each frame in `batch["views"]`."""
    length_scale = 1.0
    """The default run's length as a factor of the device's, which is meant for two views of each frame."""
    min_batch_size = 1
    """The smallest global batch size for which the loss is defined."""
    needs_anchor = False
    """Whether a run without a teacher is an error."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = DropoutMix()
        self.anchor: AnchorLoss | None = None

    def begin_step(self, batch: Batch, progress: Progress) -> None:
        if self.anchor:
            batch |= self.anchor.compute_targets(batch["keys"])

    def encode(self, views: Views, pooled_only: bool = False) -> Features:
        """Encode N views in one pass, each with its own modality dropout.

        The result has `pooled` (N, C) and `final` (N, C, h, w). `pooled_only` is faster if only `pooled` is used.
        """
        keep = self.dropout.sample_keep_mask(views.random_values[:, 0])
        return self.encoder.encode(views.rgb, views.depth, views.intrinsics, keep, pooled_only=pooled_only)

    def anchored(self, loss: Tensor, weight: float, features: Features, batch: Batch) -> tuple[Tensor, Metrics]:
        """`weight * loss` plus the feature distillation loss, and its metrics. Without a teacher, `loss` unweighted."""
        if self.anchor is None:
            return loss, {}
        anchor_loss, metrics = self.anchor(features, batch)
        return weight * loss + anchor_loss, metrics
