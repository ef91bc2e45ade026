"""One encoder for colour, depth or both."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timm.models import FeatureInfo
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from rgbd_ssl.encoders.backbones import Backbone, Features
from rgbd_ssl.encoders.batch_dimensions import flatten_inputs, get_batch_shape, unflatten_features
from rgbd_ssl.encoders.config import EncoderConfig
from rgbd_ssl.encoders.depth_encoding import CHANNELS, encode_depth
from rgbd_ssl.encoders.inputs import RangeChecker, check_inputs, sanitise_depth
from rgbd_ssl.encoders.parameter_groups import create_group_matcher, list_undecayed_names
from rgbd_ssl.encoders.storage import save_encoder
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.cameras import create_centred_intrinsics


class Encoder(nn.Module):
    """Takes raw colour and metres; normalisation and depth encoding happen inside.

    rgb: (B, 3, H, W), uint8 or float in [0, 1], or None.
    depth: (B, 1, H, W), float metres along the optical axis, 0 or NaN where unmeasured, or None. It may have a
        lower resolution than `rgb`, with the same aspect ratio.
    intrinsics: (B, 3, 3) or (3, 3), in pixels of `rgb`; by default from the field of view in `config`.
    keep: (B, 2) bool, whether each sample's colour and depth are used; see `DropoutMix.sample_keep_mask`.

    B may be several dimensions, such as (B, T). The outputs then have the same ones.
    """

    kind = "encoder"
    colour_mean: Tensor
    colour_std: Tensor

    def __init__(self, config: EncoderConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.trained_frames: Tensor | None = None
        """(N, 2) int64 digests of the training frames; None when unknown. Saved, but never uploaded."""
        self.range_checker = RangeChecker()
        encoding = config.depth_encoding
        self.depth_embedding = backbone.create_embedding(CHANNELS[encoding], copy_filters=encoding == "normals")
        self.depth_backbone = None
        if config.fusion == "late_separate":
            self.depth_backbone = copy.deepcopy(backbone)
            self.depth_backbone.model.set_submodule(backbone.embedding_name, _create_embedding_stub(backbone.embedding))
        self.init_non_persistent_buffers()
        self.feature_info = FeatureInfo(backbone.levels, tuple(backbone.default_levels))
        self.num_features: int = backbone.num_features
        self.head_hidden_size: int = backbone.head_hidden_size
        """The width of the pooled output. It differs from `num_features` where timm's head has a hidden layer."""
        self.stride: int = backbone.levels[-1]["reduction"]
        """Input pixels per cell of the final feature map."""

    def init_non_persistent_buffers(self) -> None:
        """timm's hook for the buffers that are derived from the config and not saved."""
        for name in ("colour_mean", "colour_std"):
            self.register_buffer(name, torch.tensor(getattr(self.config, name)).view(3, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.colour_mean.device

    def forward(
        self,
        rgb: Tensor | None = None,
        depth: Tensor | None = None,
        intrinsics: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """(B, C): a ViT's class token, or the mean of the final feature map."""
        return self.encode(rgb, depth, intrinsics, keep, pooled_only=True).pooled

    def forward_features(
        self,
        rgb: Tensor | None = None,
        depth: Tensor | None = None,
        intrinsics: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """(B, C, h, w), the final feature map."""
        return self.encode(rgb, depth, intrinsics, keep).final

    def forward_intermediates(
        self,
        rgb: Tensor | None = None,
        depth: Tensor | None = None,
        intrinsics: Tensor | None = None,
        keep: Tensor | None = None,
        indices: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """(B, C, h, w) maps of the levels that `feature_info` describes, or of the blocks or stages `indices`."""
        all_levels = range(len(self.backbone.levels))
        levels = self.backbone.default_levels if indices is None else [all_levels[index] for index in indices]
        return self.encode(rgb, depth, intrinsics, keep, levels=levels).intermediates

    def encode(
        self,
        rgb: Tensor | None,
        depth: Tensor | None,
        intrinsics: Tensor | None = None,
        keep: Tensor | None = None,
        levels: Sequence[int] = (),
        pooled_only: bool = False,
    ) -> Features:
        """All outputs of one forward pass. With early fusion, `keep` may also be (B, 2, h, w), per region."""
        batch_shape = get_batch_shape(rgb, depth)
        if len(batch_shape) > 1:
            features = self.encode(*flatten_inputs(rgb, depth, intrinsics, keep), levels, pooled_only)
            return unflatten_features(features, batch_shape, pooled_only)
        reference = check_inputs(rgb, depth, intrinsics)
        self.range_checker.check_ranges(rgb, depth)
        if keep is not None:
            _check_keep(keep, reference.shape[0], self.config.fusion)
        if depth is not None:
            depth = sanitise_depth(depth, (reference.shape[2], reference.shape[3]))
        use_colour, use_depth = _compute_modality_masks(reference, rgb, depth, keep)
        colour_input = None if rgb is None else self._prepare_colour(rgb)
        depth_input = None if depth is None else self._prepare_depth(depth, intrinsics)
        if self.config.dropout_placement == "before_embedding":
            colour_input = self._mask_input(colour_input, use_colour, reference, 3)
            depth_input = self._mask_input(depth_input, use_depth, reference, CHANNELS[self.config.depth_encoding])
            use_colour = torch.ones_like(use_colour)
            use_depth = torch.ones_like(use_depth)

        # Modality dropout multiplies by zero, so that every parameter gets a gradient, as DDP requires.
        depth_weight = use_depth * torch.where(use_colour, self.config.depth_weight, 1.0)
        branches = []
        if colour_input is not None:
            branches.append((self.backbone.embedding(colour_input), use_colour.float(), self.backbone))
        if depth_input is not None:
            branches.append((self.depth_embedding(depth_input), depth_weight, self.depth_backbone or self.backbone))
        if self.config.fusion == "early":
            (fused, weight, _), *others = branches
            if keep is not None or not others:  # Otherwise it is the colour embedding, with a weight of 1.
                fused = fused * self._broadcast_weight(weight, fused)
            for embedded, weight, _ in others:
                fused = torch.addcmul(fused, embedded, self._broadcast_weight(weight, embedded))
            return self.backbone(fused, levels, pooled_only)
        outputs = [backbone(embedded, levels, pooled_only) for embedded, _, backbone in branches]
        return _fuse_features(outputs, [weight for _, weight, _ in branches])

    def _pad_image(self, image: Tensor) -> Tensor:
        divisor = self.backbone.size_divisor
        # In this form, a graph with symbolic sizes can prove that the padded size is a multiple of `divisor`.
        bottom, right = ((length + divisor - 1) // divisor * divisor - length for length in image.shape[-2:])
        if has_static_value(bottom) and has_static_value(right) and not (bottom or right):
            return image
        return F.pad(image, (0, right, 0, bottom))

    def _prepare_colour(self, rgb: Tensor) -> Tensor:
        """Normalise and pad."""
        max_value = 255 if rgb.dtype == torch.uint8 else 1
        mean = self.colour_mean
        std = self.colour_std
        return self._pad_image(torch.addcmul(-mean / std, rgb.to(mean.dtype), 1 / (max_value * std)))

    def _prepare_depth(self, depth: Tensor, intrinsics: Tensor | None) -> Tensor:
        """Pad and encode."""
        if intrinsics is None:
            intrinsics = create_centred_intrinsics(depth.shape[2], depth.shape[3], self.config.field_of_view_deg)
        intrinsics = intrinsics.to(depth).reshape(-1, 3, 3)
        return encode_depth(self._pad_image(depth), intrinsics, self.config.depth_encoding).to(self.colour_mean.dtype)

    def _mask_input(self, image: Tensor | None, mask: Tensor, reference: Tensor, channel_count: int) -> Tensor:
        """Zero `image` where `mask` is false. A missing image becomes zeros with the padded size of `reference`."""
        if image is None:
            zeros = torch.zeros_like(reference[:, :1], dtype=self.colour_mean.dtype)
            return self._pad_image(zeros.expand(-1, channel_count, -1, -1))
        return image * _resize_weight(mask.to(image.dtype), image.shape[2:])

    def _broadcast_weight(self, weight: Tensor, embedded: Tensor) -> Tensor:
        """A (B, 1, h, w) `weight` in the layout of `embedded`."""
        if self.backbone.channels_last:
            return _resize_weight(weight, embedded.shape[1:3]).permute(0, 2, 3, 1).to(self.colour_mean.dtype)
        return _resize_weight(weight, embedded.shape[2:]).to(embedded.dtype)

    def _get_backbones(self) -> list[Backbone]:
        return [self.backbone] if self.depth_backbone is None else [self.backbone, self.depth_backbone]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Gradient checkpointing: recompute each block's activations in the backward pass instead of saving them."""
        for backbone in self._get_backbones():
            backbone.set_grad_checkpointing(enable)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """timm's hook for layer-wise learning rate decay."""
        return create_group_matcher(self.backbone.model, coarse)

    def no_weight_decay(self) -> set[str]:
        """timm's hook for the parameters, such as position embeddings, that get no weight decay."""
        return list_undecayed_names(self.backbone.model)

    def find_unused_without(self, modality: str) -> list[nn.Parameter]:
        """The parameters that get no gradient when `modality`, "colour" or "depth", is always None."""
        if modality == "depth":
            modules = filter(None, (self.depth_embedding, self.depth_backbone))
            return [parameter for module in modules for parameter in module.parameters()]
        return list((self.backbone if self.depth_backbone else self.backbone.embedding).parameters())

    def find_unused_by(self, levels: Sequence[int]) -> list[nn.Parameter]:
        """The parameters that get no gradient from the intermediate feature maps at `levels`."""
        unused_names = set(self.backbone.find_unused_names(levels))
        return [
            parameter
            for backbone in self._get_backbones()
            for name, parameter in backbone.model.named_parameters()
            if name in unused_names
        ]

    def save_pretrained(self, directory: PathLike, with_picture: bool = False) -> Path:
        """Write `config.json`, `model.safetensors` and a model card, which shows `features.png` if `with_picture`."""
        return save_encoder(
            self.config, self.state_dict(), Path(directory), with_image=with_picture, trained_frames=self.trained_frames
        )

    def push_to_hub(
        self, repo_id: str, private: bool = True, token: str | None = None, image_path: Path | None = None
    ) -> str:
        """Upload the weights, the config and a model card that shows `image_path`. Returns the repository's URL."""
        from rgbd_ssl.serialisation.hub import push_model

        save_export = partial(save_encoder, self.config, self.state_dict(), with_image=image_path is not None)
        return push_model(save_export, repo_id, private, token, image_path)


def _check_keep(keep: Tensor, batch_size: int, fusion: str) -> None:
    if keep.dtype != torch.bool or keep.ndim not in (2, 4) or keep.shape[:2] not in ((batch_size, 2), (1, 2)):
        raise InputError(
            f"keep must be bool with shape ({batch_size}, 2) or ({batch_size}, 2, h, w), "
            f"got {keep.dtype} with shape {tuple(keep.shape)}."
        )
    if keep.ndim == 4 and fusion != "early":
        raise InputError(f"keep with shape {tuple(keep.shape)} drops regions, which needs early fusion, got {fusion}.")


def _compute_modality_masks(
    reference: Tensor, rgb: Tensor | None, depth: Tensor | None, keep: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Two (B, 1, h, w) bool masks: where colour is used, and where depth is.

    Depth that is all holes counts as missing. Where `keep` selects only a missing modality, the other is used.
    """
    all_false = torch.zeros_like(reference[:, :1, :1, :1], dtype=torch.bool)
    has_colour = all_false if rgb is None else ~all_false
    has_depth = all_false if depth is None else depth.amax((2, 3), keepdim=True) > 0
    if keep is None:
        return has_colour, has_depth
    if keep.ndim == 2:
        keep = keep[:, :, None, None]
    keep_colour = keep[:, :1]
    keep_depth = keep[:, 1:]
    use_colour = has_colour & (keep_colour | (keep_depth & ~has_depth))
    use_depth = has_depth & (keep_depth | (keep_colour & ~has_colour))
    return use_colour, use_depth


def _resize_weight(weight: Tensor, size: Sequence[int]) -> Tensor:
    """Make a (B, 1, h, w) `weight` broadcastable to (B, 1, *size)."""
    return weight if weight.shape[2:] == (1, 1) else F.interpolate(weight, tuple(size), mode="nearest-exact")


def _fuse_features(outputs: Sequence[Features], weights: Sequence[Tensor]) -> Features:
    """Late fusion: the sum of the branches' `outputs`, each scaled by its (B, 1, 1, 1) weight."""

    def compute_weighted_sum(tensors: Sequence[Tensor]) -> Tensor:
        first = tensors[0]
        if not first.numel():
            return first
        shape = (-1, *[1] * (first.ndim - 1))
        terms = [tensor * weight.view(shape).to(first.dtype) for tensor, weight in zip(tensors, weights, strict=True)]
        return torch.stack(terms).sum(0)

    pooled, final, intermediates = zip(*outputs, strict=True)
    return Features(
        compute_weighted_sum(pooled),
        compute_weighted_sum(final),
        [compute_weighted_sum(feature_maps) for feature_maps in zip(*intermediates, strict=True)],
    )


def _create_embedding_stub(embedding: nn.Module) -> nn.Module:
    """A module without parameters that keeps `grid_size`, which timm reads to resample the position embedding."""
    stub = nn.Identity()
    stub.grid_size = getattr(embedding, "grid_size", None)  # type: ignore[assignment]
    return stub
