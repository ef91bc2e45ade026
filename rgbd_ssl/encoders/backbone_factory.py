"""Creating timm models, and wrapping them as backbones."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import timm
from timm.layers import to_2tuple
from timm.models.dla import DLA
from timm.models.eva import Eva
from timm.models.hiera import Hiera
from timm.models.swin_transformer import SwinTransformer
from timm.models.swin_transformer_v2 import SwinTransformerV2
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from rgbd_ssl.encoders.backbones import Backbone, DlaBackbone, SwinBackbone, VitBackbone
from rgbd_ssl.encoders.config import TIMM_OPTIONS
from rgbd_ssl.encoders.rotary_backbone import RotaryVitBackbone
from rgbd_ssl.encoders.timm_backbone import HieraBackbone, TimmBackbone
from rgbd_ssl.errors import InputError, get_first_line, require, suggest_choice
from rgbd_ssl.files import PathLike


class Family(NamedTuple):
    model_class: type[nn.Module]
    backbone_class: type[Backbone]
    required_options: dict[str, Any]
    """Arguments of `timm.create_model` that make the model accept any input size."""
    supported_options: tuple[str, ...]
    """The keys that `timm_options` may have."""


VIT_OPTIONS = ("img_size", "patch_size", "embed_dim", "depth", "num_heads", "global_pool")
SWIN_OPTIONS = ("img_size", "patch_size", "embed_dim", "depths", "num_heads", "window_size")
VIT_FAMILY = Family(VisionTransformer, VitBackbone, {"dynamic_img_size": True}, VIT_OPTIONS)
GENERIC_FAMILY = "generic"
FAMILIES = {
    "vision_transformer": VIT_FAMILY,
    "deit": VIT_FAMILY,
    "eva": Family(Eva, RotaryVitBackbone, {"dynamic_img_size": True}, VIT_OPTIONS),
    "swin_transformer": Family(SwinTransformer, SwinBackbone, {"strict_img_size": False}, SWIN_OPTIONS),
    "swin_transformer_v2": Family(SwinTransformerV2, SwinBackbone, {"strict_img_size": False}, SWIN_OPTIONS),
    "hiera": Family(Hiera, HieraBackbone, {}, ("img_size", "embed_dim", "stages", "num_heads")),
    "dla": Family(DLA, DlaBackbone, {}, ()),
    GENERIC_FAMILY: Family(nn.Module, TimmBackbone, {}, TIMM_OPTIONS),
}
"""By the name of the module in `timm.models` that registers them. The generic family has every other model."""
SKIPPED_INITIALISATION_CLASSES = (VisionTransformer, SwinTransformer)
"""They take `weight_init="skip"`. Random initialisation takes longer than loading the weights that replace it."""
RESAMPLED_OPTIONS = ("img_size", "patch_size", "window_size")
"""timm resamples pretrained weights to fit these."""


def get_family(name: str) -> str:
    """The key in `FAMILIES` of the timm model `name`."""
    return next((family for family in FAMILIES if timm.models.is_model_in_modules(name, [family])), GENERIC_FAMILY)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    """`timm.create_model` without a classifier. Every failure is an `InputError`."""
    _check_model_name(name)
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # Download, tag and shape errors have no common base class.
        remedy = " Check the name and the network, or set pretrained to false." if pretrained else ""
        raise InputError(f"Cannot create {name}: {get_first_line(error)}{remedy}") from error


def check_timm_options(name: str, options: dict[str, Any]) -> None:
    """Reject the options that the family of `name` lacks; timm's Swin would silently ignore them."""
    _check_option_names(name, options, FAMILIES[get_family(name)].supported_options)


def create_backbone(
    name: str, pretrained: bool, drop_path: float, options: dict[str, Any], cache_dir: PathLike | None = None
) -> Backbone:
    """The timm model `name`, built with the `timm_options` in `options`, in its family's wrapper."""
    _check_model_name(name)
    family = FAMILIES[get_family(name)]
    common_options = family.required_options | {"cache_dir": cache_dir}
    if pretrained and family.model_class in SKIPPED_INITIALISATION_CLASSES:
        common_options["weight_init"] = "skip"
    resampled_options = {key: value for key, value in options.items() if key in RESAMPLED_OPTIONS}
    is_reshaped = pretrained and resampled_options != options
    model = _create_with_drop_path(name, pretrained and not is_reshaped, drop_path, common_options | options)
    if is_reshaped:
        source = create_timm_model(name, True, **common_options, **resampled_options)
        copy_first_blocks(source, model, f"timm_options {options} do not fit the pretrained weights of {name}")
    if type(model) is family.model_class and not issubclass(family.backbone_class, TimmBackbone):
        return family.backbone_class(model)
    if family.model_class is nn.Module:
        _check_option_names(name, options, tuple(inspect.signature(type(model)).parameters))
    return _wrap_generic_model(name, model, family, options)


def load_checkpoint_weights(model: Any, weights: Mapping[str, Tensor], error_prefix: str) -> None:
    """Strict, except that `weights` may also have a classifier, and buffers that timm now recomputes."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    classifiers = model.pretrained_cfg.get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else classifiers
    unused_prefixes = tuple(f"{classifier}." for classifier in classifiers)
    mismatches = [name for name, shape in shapes.items() if name not in weights or weights[name].shape != shape]
    mismatches += [
        name
        for name in weights.keys() - shapes.keys() - dict(model.named_buffers()).keys()
        if not name.startswith(unused_prefixes) and not name.endswith(".attn_mask")
    ]
    if mismatches:
        raise InputError(
            f"{error_prefix}: {len(mismatches)} tensors are missing, extra or of another shape, such as "
            f"{min(mismatches)}. Use the config and the weights of one model."
        )
    model.load_state_dict({name: weights[name] for name in shapes})


def _check_option_names(name: str, options: dict[str, Any], supported: tuple[str, ...]) -> None:
    for key in options:
        require(key in supported, f"timm_options.{key} does not apply to {name}.{suggest_choice(key, supported)}")


def _create_with_drop_path(name: str, pretrained: bool, drop_path: float, options: dict[str, Any]) -> Any:
    """Passes a `drop_path` of 0 too, because some models have another default."""
    try:
        return create_timm_model(name, pretrained, drop_path_rate=drop_path, **options)
    except InputError as error:
        if not isinstance(error.__cause__, TypeError) or "drop_path_rate" not in str(error.__cause__):
            raise
    require(not drop_path, f"drop_path must be 0 for {name}, which has no drop path, got {drop_path}.")
    return create_timm_model(name, pretrained, **options)


def _wrap_generic_model(name: str, model: Any, family: Family, options: dict[str, Any]) -> Backbone:
    pretrained_cfg = model.pretrained_cfg
    tile_size = None
    if pretrained_cfg.get("fixed_input_size") and not family.required_options:
        tile_size = to_2tuple(options.get("img_size", pretrained_cfg["input_size"][1:]))
    try:
        backbone = HieraBackbone(model) if family.backbone_class is HieraBackbone else TimmBackbone(model, tile_size)
        if not next(model.parameters()).is_meta:  # An export was checked when it was created.
            backbone.check_outputs()
    except InputError as error:
        raise InputError(
            f"{name} is not supported as an encoder: {error}. Choose another timm model, such as convnext_tiny."
        ) from error
    return backbone


def _check_model_name(name: str) -> None:
    if ":" in name or not timm.is_model(name):
        hint = suggest_choice(name.split(".")[0], timm.list_models())
        raise InputError(f"{name} is not a timm model, an export directory or a Hub id.{hint}")


def copy_first_blocks(source: nn.Module, target: nn.Module, error_prefix: str) -> None:
    """`target` may have fewer blocks than `source`, and must otherwise have the same architecture."""
    source_weights = source.state_dict()
    source_modules = dict(source.named_modules())
    mismatches = [
        name
        for name, tensor in target.state_dict().items()
        if name not in source_weights or source_weights[name].shape != tensor.shape
    ]
    # A ViT's head count changes its outputs but no tensor's shape.
    mismatches += [
        f"{name}.num_heads"
        for name, module in target.named_modules()
        if getattr(module, "num_heads", None) != getattr(source_modules.get(name), "num_heads", None)
    ]
    if mismatches:
        raise InputError(
            f"{error_prefix}: {mismatches[0]} differs. They allow fewer blocks and, for a timm name, another "
            f"{', '.join(RESAMPLED_OPTIONS)}; for other changes, use a timm name and set pretrained to false."
        )
    target.load_state_dict({name: source_weights[name] for name in target.state_dict()})
