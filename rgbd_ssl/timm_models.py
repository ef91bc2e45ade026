"""Import this module to register the RGB-D encoders with `timm.create_model`.

They take (B, 4, H, W): RGB in [0, 1], not normalised, then depth in metres with 0 in holes.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from timm.models import register_model
from torch import Tensor, nn

from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.encoders.backbones import DlaBackbone, Features, SwinBackbone, VitBackbone
from rgbd_ssl.encoders.inputs import split_modalities
from rgbd_ssl.encoders.parameter_groups import create_group_matcher, list_undecayed_names
from rgbd_ssl.encoders.timm_backbone import TimmBackbone
from rgbd_ssl.errors import InputError, require

BACKBONES = (
    *(f"vit_{size}_patch14{registers}_dinov2" for size in ("small", "base", "large") for registers in ("", "_reg4")),
    *(f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")),
    *(f"swin_{size}_patch4_window7_224" for size in ("tiny", "small", "base")),
    "dla34",
)


class FourChannelModel(nn.Module):
    """timm's interface around an `Encoder`. With `out_indices`, `forward` returns those levels' maps."""

    def __init__(self, encoder: Encoder, num_classes: int, out_indices: Sequence[int] | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.out_indices = out_indices
        self.num_features = encoder.num_features
        self.head_hidden_size = encoder.head_hidden_size
        self.feature_info = encoder.feature_info.from_other(tuple(out_indices or encoder.backbone.default_levels))
        size = encoder.backbone.model.pretrained_cfg["input_size"][1:]
        self.pretrained_cfg = {"input_size": (4, *size), "mean": (0.0,) * 4, "std": (1.0,) * 4}
        self.default_cfg = self.pretrained_cfg
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.encoder.set_grad_checkpointing(enable)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        return create_group_matcher(self.encoder.backbone.model, coarse, "encoder.")

    def no_weight_decay(self) -> set[str]:
        return list_undecayed_names(self.encoder.backbone.model, "encoder.")

    def forward_features(self, x: Tensor) -> Tensor:
        """(B, C, h, w), the final feature map."""
        return _attach_pooled(self.encoder.encode(*split_modalities(x)))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The final map, and the maps of `indices`: all levels, the last n, or the listed ones.

        `norm` applies the final norm to every level of a ViT, and otherwise to the last. Every block runs, with or
        without `stop_early`.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise InputError(f"output_fmt must be NCHW or NLC, got {output_fmt!r}.")
        levels = _resolve_levels(indices, len(self.encoder.backbone.levels))
        features = self.encoder.encode(*split_modalities(x), levels=levels)
        feature_maps = features.intermediates
        if norm:
            pairs = zip(levels, feature_maps, strict=True)
            feature_maps = [self._apply_final_norm(level, feature_map, features.final) for level, feature_map in pairs]
        if output_fmt == "NLC":
            feature_maps = [feature_map.flatten(-2).mT for feature_map in feature_maps]
        return feature_maps if intermediates_only else (_attach_pooled(features), feature_maps)

    def _apply_final_norm(self, level: int, feature_map: Tensor, final: Tensor) -> Tensor:
        backbone = self.encoder.backbone
        if level == len(backbone.levels) - 1 and feature_map.shape == final.shape:
            return final
        if not isinstance(backbone, VitBackbone):
            return feature_map
        if self.encoder.config.fusion != "early":
            raise InputError(f"norm=True before the last block needs early fusion, got {self.encoder.config.fusion}.")
        return backbone.model.norm(feature_map.movedim(-3, -1)).movedim(-1, -3)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """(B, num_classes), or (B, C) with `pre_logits`, for the final map `x` of `forward_features`."""
        pooled = getattr(x, "pooled", None)
        if pooled is None:
            pooled = self._pool_map(x)
        return pooled if pre_logits else self.head(pooled)

    def _pool_map(self, feature_map: Tensor) -> Tensor:
        """The pooled output for a (B, C, h, w) map that the caller changed or stored."""
        backbone = self.encoder.backbone
        if isinstance(backbone, SwinBackbone | DlaBackbone):
            return feature_map.mean((-2, -1))
        is_convolutional = type(backbone) is TimmBackbone and not backbone.is_isotropic and backbone.tile_size is None
        if is_convolutional and self.encoder.config.fusion == "early":
            is_channels_last = getattr(backbone.model, "output_fmt", None) == "NHWC"
            head_input = feature_map.movedim(-3, -1) if is_channels_last else feature_map
            pooled = backbone.model.forward_head(head_input, pre_logits=True)
            if pooled.shape == (feature_map.shape[0], self.head_hidden_size):
                return pooled
        raise InputError(
            f"The pooled output of {self.encoder.config.name} does not follow from its final map, so forward_head "
            "needs the tensor that forward_features returned. Pool a changed map, and call get_classifier() on that."
        )

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if self.out_indices is not None:
            return self.encoder.forward_intermediates(*split_modalities(x), indices=self.out_indices)
        return self.head(self.encoder(*split_modalities(x)))


def _resolve_levels(indices: int | Sequence[int] | None, level_count: int) -> list[int]:
    """timm's convention: None is every level, an integer n is the last n, and negative indices count from the end."""
    if indices is None:
        return list(range(level_count))
    selected = list(range(-indices, 0) if isinstance(indices, int) else indices)
    if not selected or not all(-level_count <= index < level_count for index in selected):
        raise InputError(f"indices must select from the levels 0 to {level_count - 1}, got {indices}.")
    return [index % level_count for index in selected]


def _attach_pooled(features: Features) -> Tensor:
    """The final map, with the pooled output as an attribute for `forward_head`: a class token is not in the map."""
    final = features.final
    final.pooled = features.pooled  # type: ignore[attr-defined]
    return final


def _resolve_encoder_name(pretrained_cfg: Any, backbone: str | None) -> str:
    """timm passes a dictionary as `pretrained_cfg` for "local-dir:" and "hf-hub:", and otherwise the name's tag."""
    if isinstance(pretrained_cfg, dict) and pretrained_cfg.keys() & {"hf_hub_id", "file"}:
        require(backbone is None, f"An export has its own backbone, which cannot change to {backbone}.")
        return pretrained_cfg.get("hf_hub_id") or str(Path(pretrained_cfg["file"]).resolve())
    require(
        isinstance(pretrained_cfg, str | None),
        f"pretrained_cfg must be a tag, such as 'lvd142m', got {pretrained_cfg!r}.",
    )
    if backbone is None:
        # transformers creates an export's architecture by name alone, and then finds none of its weights.
        raise InputError(
            "rgbd_encoder needs backbone=NAME. To load an export with transformers.AutoModel, first run "
            "`import rgbd_ssl.transformers_models`."
        )
    return f"{backbone.split('.')[0]}.{pretrained_cfg}" if pretrained_cfg else backbone


@register_model
def rgbd_encoder(
    pretrained: bool = False,
    pretrained_cfg: Any = None,
    backbone: str | None = None,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
    num_classes: int = 0,
    in_chans: int = 4,
    drop_path_rate: float = 0.0,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **options: Any,
) -> FourChannelModel:
    """An export given as "local-dir:" or "hf-hub:" always loads its weights, with or without `pretrained`."""
    require(in_chans == 4, f"in_chans must be 4 for an RGB-D model, got {in_chans}.")
    require(
        not pretrained_cfg_overlay,
        f"RGB-D models do not support pretrained_cfg_overlay, got {pretrained_cfg_overlay}. Leave it out.",
    )
    require(features_only or out_indices is None, f"out_indices={out_indices} needs features_only=True.")
    require(
        not (features_only and num_classes),
        f"features_only=True has no classifier, got num_classes={num_classes}. Leave it out.",
    )
    require(
        "drop_path" not in options, f"timm.create_model takes drop_path_rate, got drop_path={options.get('drop_path')}."
    )
    name = _resolve_encoder_name(pretrained_cfg, backbone)
    encoder = create_encoder(name, pretrained, drop_path=drop_path_rate, **options)
    levels = range(len(encoder.backbone.levels))
    selected_levels = [levels[index] for index in out_indices or encoder.backbone.default_levels]
    return FourChannelModel(encoder, num_classes, selected_levels if features_only else None)


def _create_entrypoint(backbone: str) -> Callable[..., FourChannelModel]:
    def create_model(**options: Any) -> FourChannelModel:
        return rgbd_encoder(backbone=backbone, **options)

    create_model.__name__ = f"rgbd_{backbone}"
    return create_model


globals().update({f"rgbd_{backbone}": register_model(_create_entrypoint(backbone)) for backbone in BACKBONES})
