"""The segmentation objective: class-balanced cross-entropy, plus feature distillation into a depth-only LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.augment import Batch, Views
from rgbd_ssl.data.classes import IGNORED
from rgbd_ssl.devices.precision import disable_autocast
from rgbd_ssl.devices.selection import prefers_static_shapes
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.errors import require
from rgbd_ssl.segmentation.config import MAX_LORA_RANK
from rgbd_ssl.segmentation.networks.hidanet import HiDANet
from rgbd_ssl.segmentation.networks.network import ComparisonNetwork, NetworkOutput
from rgbd_ssl.segmentation.networks.pyramid_head import find_usable_modalities
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.training.task import Metrics, Task

LOSS_PIXELS = slice(1, None, 2)
"""The rows and columns of the labels that the loss reads. The logits are coarser still."""
MAX_WEIGHT_RATIO = 20
DEPTH_PASS_COLUMN = 1
"""The column of `Views.random_values` that selects views for the LoRA's depth-only pass."""
LORA_LOSS_WEIGHT = 0.1
"""Keeps the depth-only pass from dominating the head's gradient. Adam rescales the LoRA's own gradient."""
MIN_DISTILLATION_BRIGHTNESS = 0.05
"""Views whose mean colour is below this are not distillation targets."""


@dataclass(frozen=True)
class LoraSettings:
    """LoRA for depth-only input."""

    rank: int = 32
    """Rank of the LoRA that adapts a pretrained ViT to depth-only inputs. With 0, those train the ViT itself."""
    extra: float = 0.375
    """The fraction of views with colour that also train the LoRA, in addition to the depth-only views."""
    guidance: float = 12.0
    """Weight of the feature distillation from a view with colour into the LoRA's depth-only pass of that view."""

    def __post_init__(self) -> None:
        require(0 <= self.rank <= MAX_LORA_RANK, f"adapter.rank must be in [0, {MAX_LORA_RANK}], got {self.rank}.")
        require(0 <= self.extra <= 1, f"adapter.extra must be in [0, 1], got {self.extra}.")
        require(0 <= self.guidance <= 1000, f"adapter.guidance must be in [0, 1000], got {self.guidance}.")


def compute_class_weights(pixel_counts: Tensor, balance: float) -> Tensor:
    """(classes,) inverse frequencies to the power `balance`. The most frequent class has weight 1."""
    return (pixel_counts.max() / pixel_counts.clamp(min=1)).pow(balance).clamp(max=MAX_WEIGHT_RATIO)


def compute_correlation_loss(features: Tensor, target: Tensor) -> Tensor:
    """(B,): 1 − the Pearson correlation over the channels of two (B, C, h, w) maps, averaged over positions."""
    centred_features = features.float() - features.float().mean(1, keepdim=True)
    centred_target = target.float() - target.float().mean(1, keepdim=True)
    return 1 - F.cosine_similarity(centred_features, centred_target).mean((1, 2))


class SegmentationTask(Task):
    """With a LoRA, the main pass never drops colour, and selected views get a second, depth-only pass through it."""

    accumulable = True
    weights: Tensor

    def __init__(self, segmenter: Segmenter, class_weights: Tensor, lora_settings: LoraSettings) -> None:
        super().__init__()
        self.segmenter = segmenter
        self.lora_settings = lora_settings
        self.replayable = segmenter.encoder is not None
        self.sharding_requirement = "needs --adapter.rank 0" if segmenter.config.adapter_rank else ""
        self.register_buffer("weights", class_weights, persistent=False)

    def get_backbone_parameters(self) -> list[nn.Parameter]:
        return [
            parameter
            for module in self.modules()
            if isinstance(module, ComparisonNetwork)
            for name, parameter in module.named_parameters()
            if not name.startswith("head.")
        ]

    def get_checkpointed_encoders(self) -> list[Encoder]:
        """The LoRA's gradients flow through the encoder, even a frozen one."""
        encoder = self.segmenter.encoder
        return [encoder] if encoder and self.segmenter.config.adapter_rank else self.encoders()

    def compute_normalisers(self, batch: Batch) -> dict[str, Tensor]:
        labels = _subsample_labels(batch["labels"])
        return {"weight_sum": (self.weights[labels] * (labels != IGNORED)).sum()}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = batch["views"]
        keep = batch["keep"]  # (B, 2) bool: colour, depth
        segmenter = self.segmenter
        has_lora = segmenter.config.adapter_rank > 0
        main_keep = torch.stack([torch.ones_like(keep[:, 0]), keep[:, 1]], dim=1) if has_lora else keep
        rgb, depth = select_modalities(segmenter.config.inputs, views.rgb, views.depth)
        output = segmenter.network(segmenter.encoder, rgb, depth, views.intrinsics, main_keep)

        labels = _subsample_labels(batch["labels"])
        # The normaliser covers all processes and micro-batches, so that their mean gradient is that of one large batch.
        weight_sum = self.get_normalisers(batch)["weight_sum"].clamp(min=1e-3)
        metrics: Metrics = {}
        loss = output.penalty
        if has_lora:
            has_colour, has_depth = find_usable_modalities(views.rgb, views.depth, None).unbind(1)
            is_extra = views.random_values[:, DEPTH_PASS_COLUMN] < self.lora_settings.extra
            lora_mask = (~keep[:, 0] | ~has_colour | is_extra) & has_depth & batch["is_registered"]
            cross_entropy_sum, distillation_loss = self._compute_lora_losses(views, labels, lora_mask, output)
            depth_loss = cross_entropy_sum / weight_sum
            metrics = {"depth_loss": depth_loss, "guidance_loss": distillation_loss}
            loss = loss + LORA_LOSS_WEIGHT * (depth_loss + self.lora_settings.guidance * distillation_loss)
            labels = labels.masked_fill(~has_colour[:, None, None], IGNORED)
        pixel_logits = sample_logits(output.logits, views.depth.shape[2:])
        if isinstance(segmenter.network, HiDANet):
            loss = loss + segmenter.network.compute_loss(output, batch["labels"])
        else:
            all_logits = [pixel_logits, *(sample_logits(logits, views.depth.shape[2:]) for logits in output.branches)]
            cross_entropy_sums = [self._sum_cross_entropy(logits, labels) for logits in all_logits]
            loss = loss + torch.stack(cross_entropy_sums).sum() / weight_sum
        correct_count = (pixel_logits.detach().max(1).indices == labels.flatten()).sum()
        return loss, {"accuracy": 100 * correct_count / (labels != IGNORED).sum().clamp(min=1)} | metrics

    def _compute_lora_losses(
        self, views: Views, labels: Tensor, lora_mask: Tensor, colour_output: NetworkOutput
    ) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy and the distillation loss of a depth-only pass where `lora_mask` (B,) is true."""
        indices: Tensor | slice = slice(None)
        if not prefers_static_shapes(lora_mask.device):
            # At least one view runs, because DDP needs a gradient for every parameter.
            indices = lora_mask.nonzero()[:, 0] if lora_mask.any() else slice(1)
        depth_output = self.segmenter.network(
            self.segmenter.encoder, None, views.depth[indices], views.intrinsics[indices], None
        )
        assert depth_output.features is not None and colour_output.features is not None
        labels = labels.masked_fill(~lora_mask[:, None, None], IGNORED)[indices]
        distillation_mask = lora_mask & (views.rgb.mean((1, 2, 3)) > MIN_DISTILLATION_BRIGHTNESS)
        view_losses = compute_correlation_loss(depth_output.features, colour_output.features.detach()[indices])
        distillation_loss = (view_losses * distillation_mask[indices]).sum() / len(lora_mask)
        return self._sum_cross_entropy(
            sample_logits(depth_output.logits, views.depth.shape[2:]), labels
        ), distillation_loss

    def _sum_cross_entropy(self, pixel_logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(pixel_logits, labels.flatten(), self.weights, ignore_index=IGNORED, reduction="sum")


def _subsample_labels(labels: Tensor) -> Tensor:
    """(B, H, W) class indices to the int64 ones of LOSS_PIXELS."""
    return labels[:, LOSS_PIXELS, LOSS_PIXELS].long()


def sample_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """(B, classes, h, w) logits, resized bilinearly to `size`, at its LOSS_PIXELS alone: (pixels, classes).

    Resizing to the subsampled size instead would teach the model to shift its masks by half a pixel.
    """
    row_weights, column_weights = (
        F.interpolate(torch.eye(length, device=logits.device)[None], new_length, mode="linear")[0, :, LOSS_PIXELS].T
        for length, new_length in zip(logits.shape[2:], size, strict=True)
    )
    with disable_autocast(logits.device):
        columns = column_weights @ logits.float().permute(0, 2, 3, 1)
        return (row_weights @ columns.flatten(2)).view(-1, logits.shape[1])
