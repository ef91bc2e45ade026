"""Digests of a run's inputs, stored in its directory so that it never resumes with changed inputs."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rgbd_ssl.data.identity import DIGEST_COLUMNS, NO_DIGEST
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import read_json, write_tensors
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.serialisation.storage import CONFIG_FILE

RECORD_FILE = "inputs.safetensors"
FORMAT_VERSION = 1
HASH_STRIDE = 61
REMEDY = "Restore them, or choose another --output; nothing there was changed."


class InputsRecord(NamedTuple):
    digests: Tensor | None
    """(N, K) int64, the first K of `DIGEST_COLUMNS` for each training frame; None for a stream."""
    metadata: dict[str, Any]
    """Further JSON values by a plural noun that the error names, such as "classes"."""


def hash_weights(model: nn.Module) -> str:
    """A digest of a strided subsample of each tensor."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.detach().flatten()[::HASH_STRIDE].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def check_inputs_record(directory: Path, record: InputsRecord) -> None:
    """Compare with the saved record, or with the exported classes of a run that predates records."""
    path = directory / RECORD_FILE
    if not path.is_file():
        if "classes" in record.metadata:
            _check_exported_classes(directory, record.metadata["classes"])
        return
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["rgbd_ssl"])
            digests = file.get_tensor("digests")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({get_first_line(error)}). Delete it to resume without it.") from error
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, path)
    for name, value in record.metadata.items():
        require(metadata.get(name) == value, f"The {name} changed since the run in {directory} began. {REMEDY}")
    if record.digests is None:
        return
    require(
        digests.shape == record.digests.shape,
        f"Frames were added or removed since the run in {directory} began: it had {len(digests)}, and there are "
        f"now {len(record.digests)}. {REMEDY}",
    )
    # A frame that was unreadable then or is now does not make a different run.
    is_readable = (digests[:, :1] != NO_DIGEST) & (record.digests[:, :1] != NO_DIGEST)
    changed_counts = ((digests != record.digests) & is_readable).sum(0).tolist()
    for name, count in zip(DIGEST_COLUMNS, changed_counts, strict=False):
        require(not count, f"The {name} of {count} frames changed since the run in {directory} began. {REMEDY}")


def _check_exported_classes(directory: Path, class_names: list[str]) -> None:
    for config_path in directory.glob(f"[!.]*/{CONFIG_FILE}"):
        # An export's directory and its section of the config are both named after the model's kind.
        exported_names = read_json(config_path).get(config_path.parent.name, {}).get("class_names", class_names)
        require(exported_names == class_names, f"The classes changed since the run in {directory} began. {REMEDY}")


def write_inputs_record(directory: Path, record: InputsRecord) -> None:
    digests = torch.zeros(0, 0, dtype=torch.int64) if record.digests is None else record.digests
    metadata = json.dumps(record.metadata | {"format_version": FORMAT_VERSION})
    write_tensors(directory / RECORD_FILE, {"digests": digests}, {"rgbd_ssl": metadata})
