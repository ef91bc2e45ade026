"""An export's files: `config.json`, `model.safetensors` and the model card."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import PathLike, is_hub_id, read_json, write_json, write_tensors, write_text
from rgbd_ssl.formats.migrations import migrate_config, migrate_weights
from rgbd_ssl.formats.versions import FIRST_VERSIONS_WITH_DIGESTS, MODEL_VERSIONS, parse_version
from rgbd_ssl.serialisation.staging import stage_files
from rgbd_ssl.serialisation.trained_frames import TRAINED_FRAMES_FILE, write_trained_frames

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "README.md"
EXPORT_FILES = (CONFIG_FILE, CARD_FILE, TRAINED_FRAMES_FILE, WEIGHTS_FILE)
"""In the order that `stage_files` needs."""
CARD_DIGEST_PREFIX = "\n<!-- rgbd-ssl sha256: "
KINDS = tuple(MODEL_VERSIONS)
"""Also the names of their subdirectories in a run directory."""
FUNCTIONAL_FIELDS = (
    "depth_encoding",
    "fusion",
    "depth_weight",
    "dropout_placement",
    "colour_mean",
    "colour_std",
)
"""They change the outputs but not the tensors' shapes, so weights files without a config digest record them."""


@dataclass(frozen=True)
class StoredConfig:
    path: Path
    kind: str
    version: int
    digest: str
    """Of the file's values as stored."""
    fields: dict[str, Any]
    """Migrated to the newest version."""


def write_model(
    directory: Path, fields: dict[str, Any], weights: Mapping[str, Tensor], card: str, trained_frames: Tensor | None
) -> None:
    _check_ownership(directory, fields["architecture"])
    fields = {"format_version": MODEL_VERSIONS[get_model_kind(fields)]} | fields
    with stage_files(directory, EXPORT_FILES) as staging_directory:
        write_json(staging_directory / CONFIG_FILE, fields)
        metadata = {"config_digest": _compute_config_digest(read_json(staging_directory / CONFIG_FILE))}
        write_tensors(staging_directory / WEIGHTS_FILE, weights, {"rgbd_ssl": json.dumps(metadata)})
        write_text(staging_directory / CARD_FILE, _append_card_digest(card))
        if trained_frames is not None:
            write_trained_frames(staging_directory, trained_frames)


def _compute_config_digest(fields: dict[str, Any]) -> str:
    """Independent of whitespace and key order."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _append_card_digest(card: str) -> str:
    """The digest distinguishes a generated card from one that a user wrote or edited."""
    return f"{card}{CARD_DIGEST_PREFIX}{hashlib.sha256(card.encode()).hexdigest()} -->\n"


def _check_ownership(directory: Path, architecture: str) -> None:
    """Allow overwriting only an export of the same `architecture` whose model card is unedited."""
    if not any((directory / name).exists() for name in EXPORT_FILES):
        return
    existing = read_json(directory / CONFIG_FILE) if (directory / CONFIG_FILE).exists() else None
    if not isinstance(existing, dict) or existing.get("architecture") != architecture:
        raise InputError(f"{directory} holds another project's config, weights or README. Choose an empty directory.")
    card_path = directory / CARD_FILE
    if not card_path.exists():
        return
    card = card_path.read_text(encoding="utf-8", errors="replace")
    if existing.get("format_version") in range(FIRST_VERSIONS_WITH_DIGESTS[get_model_kind(existing)]):
        is_generated = "\nlibrary_name: rgbd-ssl\n" in card
    else:
        is_generated = card == _append_card_digest(card.rpartition(CARD_DIGEST_PREFIX)[0])
    require(is_generated, f"{card_path} is not the generated model card. Rename it, or choose another directory.")


def get_model_kind(fields: dict[str, Any]) -> str:
    return next((kind for kind in KINDS if fields.get("architecture") == f"rgbd_{kind}"), "encoder")


def read_stored_config(path: Path, kind: str | None = None) -> StoredConfig:
    """Read and migrate a `config.json`. If `kind` is not None, the model must be of that kind."""
    fields = read_json(path)
    require(isinstance(fields, dict), f"{path} is not a model's config: expected a JSON object.")
    stored_kind = get_model_kind(fields)
    digest = _compute_config_digest(fields)
    version = parse_version(fields.pop("format_version", None), MODEL_VERSIONS[stored_kind], path)
    require(
        kind in (None, stored_kind),
        f"{path.parent} holds a model of kind {stored_kind}, not {kind}. Load it with rgbd_ssl.load_{stored_kind}.",
    )
    try:
        return StoredConfig(path, stored_kind, version, digest, migrate_config(fields, stored_kind, version))
    except (KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({get_first_line(error)}). Restore it from the export.") from error


def read_fields(path: Path, kind: str | None = None) -> dict[str, Any]:
    return read_stored_config(path, kind).fields


def read_weights(stored: StoredConfig, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """The migrated weights beside a config. They must have exactly `shapes`, and have been saved with that config."""
    path = stored.path.with_name(WEIGHTS_FILE)
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(json.loads((file.metadata() or {}).get("rgbd_ssl", "{}")))
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is missing, truncated or damaged ({get_first_line(error)}). Copy or save it again."
        ) from error
    weights = migrate_weights(weights, stored.kind, stored.version)
    stored_shapes = {name: tensor.shape for name, tensor in weights.items()}
    if mismatches := sorted({name for name, _ in shapes.items() ^ stored_shapes.items()}):
        raise InputError(
            f"{path} does not fit the model in its config: {len(mismatches)} tensors are "
            f"missing, extra or of another shape, such as {mismatches[0]}. Use the two files of one export."
        )
    _check_config_matches(stored, metadata, path)
    return weights


def _check_config_matches(stored: StoredConfig, metadata: dict[str, Any], weights_path: Path) -> None:
    """Compare a config with the `metadata` of its weights file: by digest, or in older formats field by field."""
    has_digest = stored.version >= FIRST_VERSIONS_WITH_DIGESTS[stored.kind]
    require(
        metadata.get("config_digest") == (stored.digest if has_digest else None),
        f"{weights_path} was not saved with this {CONFIG_FILE}. Use the two files of one export, unedited; "
        "to change a value, set it on model.config and call save_pretrained.",
    )
    encoder_fields = stored.fields if stored.kind == "encoder" else stored.fields.get("encoder")
    if has_digest or not encoder_fields:
        return
    for name in metadata.keys() & set(FUNCTIONAL_FIELDS):
        require(
            metadata[name] == encoder_fields[name],
            f"{weights_path} was saved with {name} = {metadata[name]}, but its config has {encoder_fields[name]}. "
            "Use the two files of one export.",
        )


def locate_export(source: PathLike, revision: str | None = None, cache_dir: PathLike | None = None) -> Path:
    """The directory of the export `source`: that directory, the run directory above it, or a Hub id to download."""
    if is_hub_id(source):
        return _download_export(str(source), revision, None if cache_dir is None else Path(cache_dir))
    require(revision is None, f"revision={revision!r} needs a Hub id, but {source} is a local path. Leave it out.")
    directory = Path(source).expanduser()
    directory = next((directory / kind for kind in KINDS if (directory / kind / CONFIG_FILE).is_file()), directory)
    require(
        (directory / CONFIG_FILE).is_file(),
        f"{source} is not an exported model's directory: it has no {CONFIG_FILE}.",
    )
    return directory


def _download_export(source: str, revision: str | None, cache_directory: Path | None) -> Path:
    """`source` is owner/name or owner/name@revision."""
    from huggingface_hub import hf_hub_download

    repo_id, _, pinned_revision = source.partition("@")
    if revision and pinned_revision and revision != pinned_revision:
        raise InputError(f"{source} conflicts with revision={revision!r}. Pass one revision.")
    revision = revision or pinned_revision or None
    try:
        config_path = Path(hf_hub_download(repo_id, CONFIG_FILE, revision=revision, cache_dir=cache_directory))
        read_fields(config_path)  # Rejects another library's model before its weights are downloaded.
        # The snapshot directory is named after its commit, so both files come from one upload.
        hf_hub_download(repo_id, WEIGHTS_FILE, revision=config_path.parent.name, cache_dir=cache_directory)
    except InputError:
        raise
    except Exception as error:  # Network and Hub errors have no common base class.
        raise InputError(
            f"{source} is not a local directory, and did not load from the Hub: {get_first_line(error)} "
            "Check the name; a private repository needs `hf auth login`."
        ) from error
    return config_path.parent
