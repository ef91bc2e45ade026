"""Creating and loading encoders."""

import copy
from collections.abc import Container
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import timm
import torch

from rgbd_ssl.encoders.backbone_factory import (
    check_timm_options,
    copy_first_blocks,
    create_backbone,
    load_checkpoint_weights,
)
from rgbd_ssl.encoders.backbones import Backbone, SwinBackbone, VitBackbone
from rgbd_ssl.encoders.checkpoints import is_checkpoint, read_checkpoint, remove_source_prefix
from rgbd_ssl.encoders.config import (
    ARCHITECTURE_OPTIONS,
    DEFAULT_BACKBONE,
    Architecture,
    EncoderConfig,
    EncoderSettings,
)
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.encoders.storage import parse_encoder_config, read_encoder_config
from rgbd_ssl.errors import require, suggest_choice
from rgbd_ssl.files import PathLike, is_hub_id
from rgbd_ssl.serialisation.storage import (
    CONFIG_FILE,
    StoredConfig,
    locate_export,
    read_stored_config,
    read_weights,
)
from rgbd_ssl.serialisation.trained_frames import read_trained_frames


def is_export(name: str) -> bool:
    """Whether `name` is a path or a Hub id, and not a timm name."""
    if remove_source_prefix(name) != name:
        return True
    return not timm.is_model(name) and (is_hub_id(name) or "/" in name or Path(name).exists())


def resolve_encoder_settings(settings: EncoderSettings) -> EncoderSettings:
    """A copy in which each unset field has the export's value, or else its default."""
    source = remove_source_prefix(settings.name)
    if is_export(settings.name) and not is_checkpoint(source):
        architecture: Architecture = read_encoder_config(locate_export(source) / CONFIG_FILE)
        _check_export_options(settings, architecture)
    else:
        architecture = Architecture(**copy.deepcopy(settings.get_explicit_options()))
    return replace(settings, **{name: getattr(architecture, name) for name in ARCHITECTURE_OPTIONS})


def _check_export_options(settings: EncoderSettings, saved: Architecture) -> None:
    for name, value in settings.get_explicit_options().items():
        saved_value = getattr(saved, name)
        if name == "timm_options":  # They are overrides: an absent key is unset. JSON stores tuples as lists.
            overrides = {key: list(option) if isinstance(option, tuple) else option for key, option in value.items()}
            value = saved_value | overrides
        require(
            value == saved_value,
            f"{settings.name} was saved with {name} = {saved_value}, which cannot change to {value}. "
            f"Leave {name} unset, or start from a timm name.",
        )


def create_encoder(
    name: str = DEFAULT_BACKBONE, pretrained: bool = True, *, cache_dir: PathLike | None = None, **options: Any
) -> Encoder:
    """An encoder on a timm backbone, with its colour weights if `pretrained`, or an export to train further.

    `name` is a timm name, or the directory or Hub id of an export or of a timm or transformers model.
    `options` are the other fields of `EncoderSettings`; None is unset. `cache_dir` replaces the Hub's cache.
    """
    option_names = [field.name for field in fields(EncoderSettings)]
    for key in options:
        require(key in option_names, f"create_encoder has no option {key!r}.{suggest_choice(key, option_names)}")
    settings = EncoderSettings(name=str(name), pretrained=pretrained, **options)
    source = remove_source_prefix(settings.name)
    if not is_export(settings.name):
        encoder = _create_from_timm_name(settings, cache_dir)
    elif is_checkpoint(source, cache_dir):
        encoder = _create_from_checkpoint(source, settings, cache_dir)
    else:
        encoder = load_encoder(locate_export(source, cache_dir=cache_dir), drop_path=settings.drop_path)
        _check_export_options(settings, encoder.config)
        require(
            settings.shift_last_stage in (None, encoder.config.shift_last_stage),
            f"{source} was saved with shift_last_stage = {encoder.config.shift_last_stage}, which cannot change to "
            f"{settings.shift_last_stage}. Leave shift_last_stage unset, or start from a timm name.",
        )
    if settings.freeze_batch_norm is not None:
        for backbone in filter(None, (encoder.backbone, encoder.depth_backbone)):
            backbone.is_batch_norm_frozen = settings.freeze_batch_norm
    return encoder.train()


def _create_config(settings: EncoderSettings) -> EncoderConfig:
    options = copy.deepcopy(settings.get_explicit_options())
    return EncoderConfig(settings.name, shift_last_stage=settings.shift_last_stage is not False, **options)


def _assemble_encoder(config: EncoderConfig, backbone: Backbone, is_trained: bool) -> Encoder:
    backbone.is_batch_norm_frozen = is_trained and backbone.freezes_trained_batch_norm
    if isinstance(backbone, SwinBackbone):
        backbone.shifts_last_stage = config.shift_last_stage
    if isinstance(backbone, VitBackbone):
        backbone.antialiases_positions = config.antialias_positions
    return Encoder(config, backbone)


def _create_from_checkpoint(source: str, settings: EncoderSettings, cache_dir: PathLike | None) -> Encoder:
    checkpoint = read_checkpoint(source, cache_dir)
    config = _create_config(settings)
    config.name = checkpoint.name
    config.timm_options = checkpoint.timm_options | config.timm_options
    config.colour_mean = checkpoint.colour_mean
    config.colour_std = checkpoint.colour_std
    config.base_model = checkpoint.base_model
    config.licence = checkpoint.licence
    config.antialias_positions = checkpoint.antialias_positions
    check_timm_options(config.name, config.timm_options)
    backbone = create_backbone(config.name, False, settings.drop_path, checkpoint.timm_options)
    load_checkpoint_weights(backbone.model, checkpoint.weights, f"{source} does not fit timm's {config.name}")
    if config.timm_options != checkpoint.timm_options:
        source_model = backbone.model
        backbone = create_backbone(config.name, False, settings.drop_path, config.timm_options)
        error_prefix = f"timm_options {settings.timm_options} do not fit the pretrained weights of {source}"
        copy_first_blocks(source_model, backbone.model, error_prefix)
    return _assemble_encoder(config, backbone, is_trained=True)


def _create_from_timm_name(settings: EncoderSettings, cache_dir: PathLike | None) -> Encoder:
    config = _create_config(settings)
    check_timm_options(config.name, config.timm_options)
    backbone = create_backbone(config.name, settings.pretrained, settings.drop_path, config.timm_options, cache_dir)
    pretrained_cfg = backbone.model.pretrained_cfg
    config.colour_mean = list(pretrained_cfg["mean"])
    config.colour_std = list(pretrained_cfg["std"])
    # timm may change which weights an untagged name means.
    config.name = ".".join(filter(None, (pretrained_cfg["architecture"], pretrained_cfg.get("tag"))))
    if settings.pretrained:
        config.base_model = pretrained_cfg.get("hf_hub_id") or config.name
        config.licence = pretrained_cfg.get("license") or "other"
    return _assemble_encoder(config, backbone, settings.pretrained)


def load_encoder(source: PathLike, revision: str | None = None, drop_path: float = 0.0) -> Encoder:
    """An exported encoder from a directory or a Hub id, in eval mode. Loading is strict."""
    stored = read_stored_config(locate_export(source, revision) / CONFIG_FILE, "encoder")
    return restore_model(create_empty_encoder(parse_encoder_config(stored), drop_path), stored)


def create_empty_encoder(config: EncoderConfig, drop_path: float = 0.0) -> Encoder:
    """On the meta device, so that a config allocates no memory before validation and consumes no random values."""
    with torch.device("meta"):
        backbone = create_backbone(config.name, False, drop_path, config.timm_options)
        return _assemble_encoder(config, backbone, is_trained=True)


def restore_model[Model: torch.nn.Module](model: Model, stored: StoredConfig) -> Model:
    """Load the export that `stored` describes into a `model` on the meta device."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    weights = read_weights(stored, shapes)
    model.to_empty(device=torch.get_default_device()).load_state_dict(weights)
    _initialise_buffers(model, persistent_names=shapes.keys())
    model.trained_frames = read_trained_frames(stored.path.parent)  # type: ignore[assignment]
    return model.eval()


def _initialise_buffers(model: torch.nn.Module, persistent_names: Container[str]) -> None:
    """Recompute the non-persistent buffers. A sentinel value reveals any that no hook initialises."""
    for name, buffer in model.named_buffers():
        if name not in persistent_names:
            buffer.fill_(torch.nan if buffer.is_floating_point() else -1)
    for module in model.modules():
        if init_buffers := getattr(module, "init_non_persistent_buffers", None):
            init_buffers()
    for name, buffer in model.named_buffers():
        if name not in persistent_names and buffer.numel():
            require(
                not (buffer.isnan() | (buffer == -1)).all(),
                f"timm {timm.__version__} leaves the buffer {name} uninitialised. Run: pip install --upgrade timm",
            )
