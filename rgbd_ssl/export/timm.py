"""An encoder's colour path as a checkpoint that timm loads without this package."""

import json
from pathlib import Path
from typing import Any

from rgbd_ssl.encoders.backbone_factory import FAMILIES, get_family
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.files import read_json, write_json, write_tensors
from rgbd_ssl.serialisation.staging import stage_files
from rgbd_ssl.serialisation.storage import CONFIG_FILE, WEIGHTS_FILE

COPIED_PREPROCESSING_KEYS = (
    "input_size",
    "interpolation",
    "crop_pct",
    "crop_mode",
    "first_conv",
    "classifier",
    "fixed_input_size",
)


def export_timm(encoder: Encoder, directory: Path) -> None:
    """Write a checkpoint for `timm.create_model("local-dir:DIRECTORY", pretrained=True)`, on normalised colour."""
    require(
        encoder.config.dropout_placement == "after_embedding",
        f"dropout_placement must be after_embedding for a timm export, got {encoder.config.dropout_placement}: "
        "this encoder embeds zeros for missing depth, so it has no plain colour path. Export ONNX instead.",
    )
    fields = _create_timm_config(encoder)
    # An interrupted export may have left an identical config, without weights.
    config_path = directory / CONFIG_FILE
    has_other_config = config_path.exists() and read_json(config_path) != json.loads(json.dumps(fields))
    is_occupied = has_other_config or (directory / WEIGHTS_FILE).exists()
    require(not is_occupied, f"{directory} already holds a model. Choose an empty directory.")
    with stage_files(directory, (CONFIG_FILE, WEIGHTS_FILE)) as staging_directory:
        write_json(staging_directory / CONFIG_FILE, fields)
        write_tensors(staging_directory / WEIGHTS_FILE, encoder.backbone.model.state_dict(), {"format": "pt"})


def _create_timm_config(encoder: Encoder) -> dict[str, Any]:
    config = encoder.config
    model_args = FAMILIES[str(get_family(config.name))].required_options | config.timm_options
    if isinstance(encoder.backbone, VitBackbone):
        model_args["dynamic_img_pad"] = True
    source_cfg = encoder.backbone.model.pretrained_cfg
    pretrained_cfg = {key: source_cfg[key] for key in COPIED_PREPROCESSING_KEYS if key in source_cfg}
    pretrained_cfg |= {"mean": config.colour_mean, "std": config.colour_std, "license": config.licence}
    return {
        "architecture": config.name.split(".")[0],
        "num_classes": 0,
        "model_args": model_args,
        "pretrained_cfg": pretrained_cfg,
    }
