"""The digests of a model's training frames, stored beside its weights and never uploaded."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import write_tensors
from rgbd_ssl.formats.versions import TRAINED_FRAMES_VERSION, check_format_version

TRAINED_FRAMES_FILE = "trained_frames.safetensors"


def write_trained_frames(directory: Path, digests: Tensor) -> None:
    _check_digests(digests, "trained_frames")
    metadata = {"rgbd_ssl": json.dumps({"format_version": TRAINED_FRAMES_VERSION})}
    write_tensors(directory / TRAINED_FRAMES_FILE, {"digests": digests}, metadata)


def read_trained_frames(directory: Path) -> Tensor | None:
    path = directory / TRAINED_FRAMES_FILE
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            version = json.loads(file.metadata()["rgbd_ssl"])["format_version"]
            check_format_version(version, TRAINED_FRAMES_VERSION, path)
            digests = file.get_tensor("digests").clone()
    except (SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated or damaged ({get_first_line(error)}). Copy it again.") from error
    _check_digests(digests, str(path))
    return digests


def _check_digests(digests: Tensor, name: str) -> None:
    require(
        digests.dtype == torch.int64 and digests.shape[1:] == (2,),
        f"{name} must be int64 with shape (N, 2), got {digests.dtype} with shape {tuple(digests.shape)}.",
    )
