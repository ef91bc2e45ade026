"""Writing an encoder's export, and parsing its `config.json`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from rgbd_ssl.encoders.config import EncoderConfig
from rgbd_ssl.errors import InputError, get_first_line
from rgbd_ssl.serialisation.cards import FEATURES_IMAGE_FILE, render_encoder_card
from rgbd_ssl.serialisation.storage import StoredConfig, read_stored_config, write_model

TIMM_FIELDS = {"architecture": "rgbd_encoder", "num_classes": 0, "pretrained_cfg": {}}
"""The fields that timm reads to find `rgbd_ssl.timm_models.rgbd_encoder`."""


def save_encoder(
    config: EncoderConfig,
    weights: Mapping[str, Tensor],
    directory: Path,
    source: str | None = None,
    with_image: bool = False,
    trained_frames: Tensor | None = None,
) -> Path:
    """The model card's snippet loads `source`. With `with_image`, the card shows the directory's `features.png`."""
    fields = asdict(config)
    has_image = with_image and (directory / FEATURES_IMAGE_FILE).is_file()
    card = render_encoder_card(fields, source or directory.resolve().name, has_image)
    write_model(directory, fields | TIMM_FIELDS, weights, card, trained_frames)
    return directory


def read_encoder_config(path: Path) -> EncoderConfig:
    return parse_encoder_config(read_stored_config(path, "encoder"))


def parse_encoder_config(stored: StoredConfig) -> EncoderConfig:
    fields = {name: value for name, value in stored.fields.items() if name not in TIMM_FIELDS}
    return parse_encoder_fields(fields, stored.path)


def parse_encoder_fields(fields: dict[str, Any], path: Path) -> EncoderConfig:
    try:
        config = EncoderConfig(**fields)
        if missing := asdict(config).keys() - fields.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}.")
        if not isinstance(config.name, str):
            raise ValueError(f"name must be a string, got {config.name!r}.")
        if not 0 < config.field_of_view_deg < 180:
            raise ValueError(f"field_of_view_deg must be in (0, 180), got {config.field_of_view_deg}.")
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {get_first_line(error)} Restore it from the export.") from error
    return config
