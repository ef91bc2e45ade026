"""Sidecar files: finding them, and reading `rgbd-ssl.json` (depth kind and unit, white level, registration)."""

import codecs
import os
import re
import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from rgbd_ssl.data.frame import DepthKind
from rgbd_ssl.data.split_names import get_canonical_split
from rgbd_ssl.errors import require
from rgbd_ssl.files import read_json
from rgbd_ssl.formats.versions import check_format_version

RECORD_FILE = "rgbd-ssl.json"
RECORD_VERSION = 1
WHITE_LEVEL_KEY = "colour_white_level"
REGISTERED_KEY = "assume_registered"
TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".cfg", ".conf", ".ini", ".toml", ".xml")
CALIBRATION_DIRECTORY = re.compile(
    r"(?:(?:cam|camera|colou?r|rgb|depth)[-_ ]?)?"
    r"(?:calib(?:ration)?|(?:in|ex)trinsic|info|param(?:eter)?|camera|config|meta(?:data)?)s?",
    re.IGNORECASE,
)
"""Subdirectories whose calibration files count as their parent's."""
PARENT_LEVELS = 2
"""How many directories above a dataset are searched for files that describe it."""
MAX_NUMBERED_FILES = 4
_DIGITS = re.compile(r"[0-9]+")
_MODALITY_DIRECTORY = re.compile(r"(?:rgb|colou?r|image|depth)s?", re.IGNORECASE)


def is_outside_dataset(directory: Path, root: Path) -> bool:
    """Whether `directory` is above `root` and may hold other datasets, unlike the parent of `train/` or `depth/`."""
    return directory in root.parents and not all(
        get_canonical_split(name) or _MODALITY_DIRECTORY.fullmatch(name) for name in root.relative_to(directory).parts
    )


def list_text_files(directory: Path) -> tuple[str, ...]:
    """Names of the text files in `directory`. Of a numbered series, such as per-frame poses, only the first few."""
    try:
        modified_ns = directory.stat().st_mtime_ns
        # A directory that has just changed can change again within the resolution of its timestamp.
        is_recent = time.time_ns() - modified_ns < 2e9
        return (_scan_text_files.__wrapped__ if is_recent else _scan_text_files)(directory, modified_ns)
    except OSError:
        return ()


@lru_cache(maxsize=64)
def _scan_text_files(directory: Path, modified_ns: int) -> tuple[str, ...]:
    """Cached, so that reading each file of a large directory on its own takes linear time."""
    series: defaultdict[str, list[str]] = defaultdict(list)
    for name in os.listdir(directory):
        if name.lower().endswith(TEXT_SUFFIXES) and name[0] != ".":
            series[_DIGITS.sub("", name)].append(name)
    return tuple(sorted(name for names in series.values() for name in sorted(names)[:MAX_NUMBERED_FILES]))


def read_sidecar_text(path: Path) -> str:
    """Never fails on the encoding, since the file may be unrelated. PowerShell's redirection writes UTF-16."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def read_record(directory: Path) -> dict[str, Any]:
    """The directory's `RECORD_FILE`, or {}. A hand-written record, with one of its keys, may omit the version."""
    path = directory / RECORD_FILE
    if not os.path.isfile(path):
        return {}
    record = read_json(path)
    require(
        isinstance(record, dict),
        f'{path} must hold a JSON object, such as {{"depth_unit": "mm"}}, got {type(record).__name__}.',
    )
    if record.keys() & {"depth_unit", WHITE_LEVEL_KEY, REGISTERED_KEY}:
        record = {"format_version": RECORD_VERSION, "depth_kind": "metric"} | record
    check_format_version(record.get("format_version"), RECORD_VERSION, path)
    require(
        record.get("depth_kind") in get_args(DepthKind),
        f"depth_kind in {path} must be one of {', '.join(get_args(DepthKind))}, got {record.get('depth_kind')!r}.",
    )
    return record


def read_depth_kind(root: Path) -> DepthKind:
    return read_record(root).get("depth_kind", "metric")


def is_stated_registered(root: Path) -> bool:
    value = read_record(root).get(REGISTERED_KEY, False)
    require(isinstance(value, bool), f"{REGISTERED_KEY} in {root / RECORD_FILE} must be true or false, got {value!r}.")
    return value


def find_white_level(directory: Path) -> float | None:
    """The colour's white level in the nearest `RECORD_FILE` at or above `directory` that states one."""
    directory = directory.absolute()
    for candidate in (directory, *directory.parents[:PARENT_LEVELS]):
        value = read_record(candidate).get(WHITE_LEVEL_KEY)
        if value is not None:
            require(
                isinstance(value, int | float) and 0 < value < 2**32,
                f"{WHITE_LEVEL_KEY} in {candidate / RECORD_FILE} must be a positive number, such as 4095, "
                f"got {value!r}.",
            )
            return float(value)
    return None
