"""One function per format and version step. The stored version selects them; none modifies its argument."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rgbd_ssl.formats.versions import MODEL_VERSIONS, SETTINGS_VERSION, STATE_VERSION

if TYPE_CHECKING:
    from torch import Tensor

type Fields = dict[str, Any]
type Tensors = dict[str, "Tensor"]

UNKNOWN_DEPTH_UNIT = {"depth_unit": None, "depth_unit_source": None}

ENCODER_DEFAULTS_V2 = {
    "encoder.depth_encoding": "normals",
    "encoder.fusion": "early",
    "encoder.depth_weight": 0.1,
    "encoder.dropout_placement": "after_embedding",
    "encoder.timm_options": {},
}


def migrate_encoder_config_v1(fields: Fields) -> Fields:
    return fields | UNKNOWN_DEPTH_UNIT | {"shift_last_stage": False, "antialias_positions": True}


def migrate_detector_config_v1(fields: Fields) -> Fields:
    return _add_depth_provenance(fields, "detector")


def migrate_detector_config_v2(fields: Fields) -> Fields:
    return fields | {"detector": fields["detector"] | {"head": "cube", "queries": 0}}


def migrate_detector_weights_v2(tensors: Tensors) -> Tensors:
    return {name if name.startswith("encoder.") else f"network.{name}": tensor for name, tensor in tensors.items()}


def migrate_segmenter_config_v2(fields: Fields) -> Fields:
    fields = _migrate_stages(fields, migrate_segmenter_config_v2)
    return fields | {"segmenter": fields["segmenter"] | {"adapter_rank": 0}}


def migrate_segmenter_config_v3(fields: Fields) -> Fields:
    fields = _add_depth_provenance(_migrate_stages(fields, migrate_segmenter_config_v3), "segmenter")
    segmenter = fields["segmenter"]
    # A two-stage segmenter has no encoder of its own: its last stage that uses depth gives the kind.
    for stage in (stage["segmenter"] for stage in segmenter["stages"]):
        if stage["inputs"] != "colour" and stage["depth_kind"]:
            segmenter["depth_kind"] = stage["depth_kind"]
    return fields


def migrate_segmenter_config_v4(fields: Fields) -> Fields:
    fields = _migrate_stages(fields, migrate_segmenter_config_v4)
    return fields | {"segmenter": fields["segmenter"] | {"gate": False, "agreement_range": None, "merged_values": []}}


def migrate_segmenter_config_v5(fields: Fields) -> Fields:
    fields = _migrate_stages(fields, migrate_segmenter_config_v5)
    return fields | {"segmenter": fields["segmenter"] | {"aligned_detail": False}}


def migrate_segmenter_config_v6(fields: Fields) -> Fields:
    fields = _migrate_stages(fields, migrate_segmenter_config_v6)
    return fields | {"segmenter": fields["segmenter"] | {"min_tile_agreement": None}}


def migrate_segmenter_weights_v1(tensors: Tensors) -> Tensors:
    return tensors | _create_placement_weights(tensors)


def migrate_state_weights_v1(tensors: Tensors) -> Tensors:
    """Version 1 was written both before and after pyramid heads gained `placement.weight`."""
    renamed = {"loss_ema" if name == "usual_loss" else name: tensor for name, tensor in tensors.items()}
    return _create_placement_weights(tensors) | renamed


def migrate_settings_v1(values: Fields) -> Fields:
    """Version 1 of the segmentation settings predates LoRA, which is now on by default."""
    is_segmentation = "views.hazards.light" in values
    return {"adapter.rank": 0} | values if is_segmentation else values


def migrate_settings_v2(values: Fields) -> Fields:
    """Removes the values that version 2 saved without applying them."""
    unapplied = set()
    name = str(values.get("encoder.name", ""))
    if "/" in name or (name and Path(name).exists()):
        unapplied |= {key for key, default in ENCODER_DEFAULTS_V2.items() if values.get(key) == default}
    if values.get("inputs", "both") != "both":
        unapplied |= {key for key in values if key.startswith("dropout.")}
    is_comparison_model = values.get("segmenter.model", "pyramid") != "pyramid"
    if is_comparison_model:
        unapplied |= {key for key in values if key.startswith("encoder.")}
        unapplied |= {"optimiser.depth_lr", "optimiser.layer_decay"}
    migrated = {key: value for key, value in values.items() if key not in unapplied}
    if is_comparison_model:
        migrated["optimiser.head_lr"] = None
    if name.startswith("swin_") and not is_comparison_model:
        migrated["encoder.shift_last_stage"] = False
    if "inputs" in values and "search.trials" not in values:  # Fine-tuning held no frames out.
        migrated["eval.held_out"] = 0.0
    if "views.hazards.light" in values:  # Segmentation left out the frames without labels.
        migrated["unlabelled.fraction"] = 0.0
    return migrated


def migrate_settings_v3(values: Fields) -> Fields:
    """Adds the values that version 3 implied, for settings whose default differs from them."""
    implied: Fields = {}
    if "detector.side" in values:
        implied = {"detector.head": "cube", "views.empty_frames": False, "unlabelled.fraction": 0.0}
    if "views.hazards.light" in values:
        implied = {"segmenter.gate": False, "linear_init": False, "unlabelled.teacher": None}
    return implied | values


def migrate_settings_v4(values: Fields) -> Fields:
    """Up to version 4, these corruptions were absent or off by default."""
    implied = {f"views.hazards.{name}": 0.0 for name in ("misregistration", "hue", "occlusion")}
    return implied | values if "views.hazards.light" in values else values


def migrate_settings_v5(values: Fields) -> Fields:
    return {"views.class_sampling": 0.0, "interpolation": 1.0} | values if "views.hazards.light" in values else values


CONFIG_MIGRATIONS: dict[str, dict[int, Callable[[Fields], Fields]]] = {
    "encoder": {1: migrate_encoder_config_v1},
    "detector": {1: migrate_detector_config_v1, 2: migrate_detector_config_v2},
    "segmenter": {
        2: migrate_segmenter_config_v2,
        3: migrate_segmenter_config_v3,
        4: migrate_segmenter_config_v4,
        5: migrate_segmenter_config_v5,
        6: migrate_segmenter_config_v6,
    },
}
"""By format, and by the version that a function reads. A version without an entry needs no migration."""
WEIGHT_MIGRATIONS: dict[str, dict[int, Callable[[Tensors], Tensors]]] = {
    "encoder": {},
    "detector": {2: migrate_detector_weights_v2},
    "segmenter": {1: migrate_segmenter_weights_v1},
}
SETTINGS_MIGRATIONS: dict[int, Callable[[Fields], Fields]] = {
    1: migrate_settings_v1,
    2: migrate_settings_v2,
    3: migrate_settings_v3,
    4: migrate_settings_v4,
    5: migrate_settings_v5,
}
STATE_MIGRATIONS: dict[int, Callable[[Tensors], Tensors]] = {1: migrate_state_weights_v1}


def migrate_config(fields: Fields, kind: str, version: int) -> Fields:
    return _apply_migrations(fields, CONFIG_MIGRATIONS[kind], version, MODEL_VERSIONS[kind])


def migrate_weights(tensors: Tensors, kind: str, version: int) -> Tensors:
    return _apply_migrations(tensors, WEIGHT_MIGRATIONS[kind], version, MODEL_VERSIONS[kind])


def migrate_settings(values: Fields, version: int) -> Fields:
    """`values` are those of a `config.yaml`, by dotted name."""
    return _apply_migrations(values, SETTINGS_MIGRATIONS, version, SETTINGS_VERSION)


def migrate_state_weights(tensors: Tensors, version: int) -> Tensors:
    return _apply_migrations(tensors, STATE_MIGRATIONS, version, STATE_VERSION)


def migrate_state_name(name: str, version: int) -> str:
    """The current name of a checkpoint's parameter or buffer. Version 3 moved a detector's heads into `network`."""
    is_moved = version < 3 and name.startswith("detector.") and not name.startswith("detector.encoder.")
    return name.replace("detector.", "detector.network.", 1) if is_moved else name


def _apply_migrations[T](value: T, migrations: Mapping[int, Callable[[T], T]], version: int, newest: int) -> T:
    for source_version in range(version, newest):
        if source_version in migrations:
            value = migrations[source_version](value)
    return value


def _add_depth_provenance(fields: Fields, kind: str) -> Fields:
    encoder = fields["encoder"]
    if encoder:
        encoder = migrate_encoder_config_v1(encoder)
    provenance = {"depth_kind": encoder["depth_kind"] if encoder else None} | UNKNOWN_DEPTH_UNIT
    return fields | {"encoder": encoder, kind: fields[kind] | provenance}


def _migrate_stages(fields: Fields, migrate_stage: Callable[[Fields], Fields]) -> Fields:
    segmenter = fields["segmenter"]
    return fields | {"segmenter": segmenter | {"stages": [migrate_stage(stage) for stage in segmenter["stages"]]}}


def _create_placement_weights(tensors: Tensors) -> Tensors:
    """A zero `placement.weight` for each pyramid head, which leaves its outputs unchanged."""
    suffix = "detail.0.weight"
    return {
        f"{name.removesuffix(suffix)}placement.weight": tensor.new_zeros(*tensor.shape[:1], 2, *tensor.shape[2:])
        for name, tensor in tensors.items()
        if name.endswith(f"network.{suffix}")
    }
