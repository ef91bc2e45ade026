"""Depth scales that calibration and metadata files state, beside or above the depth files."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rgbd_ssl.data.decoders.sidecars import (
    PARENT_LEVELS,
    RECORD_FILE,
    is_outside_dataset,
    list_text_files,
    read_record,
    read_sidecar_text,
)
from rgbd_ssl.data.decoders.units import DEPTH_UNIT_REMEDY, DepthUnit, describe_unit, parse_unit
from rgbd_ssl.errors import InputError

DEPTH_SCALE_FILE = "depth_scale.txt"
CALIBRATION_SUBDIRECTORIES = ("calib", "calibration", "intrinsics", "camera_info")
MAX_FILE_BYTES = 4_000_000
UNIT_NAMES = {1000.0: "mm", 100.0: "cm", 1.0: "m"}

# Regular expressions instead of a parser, because OpenCV's YAML and plain "key = value" text are neither JSON nor YAML.
_KEY = r"(?:png_|integer_)?depth[_ ]?(?:map)?_?(?:scale|factor|units?)(?:_scale)?(?:_factor)?|factor_depth"
_VALUE = r"""["']?[ \t]*[:= \t][ \t]*["']?(?P<value>[\w.+-]+(?:,\d+)?)["']?[ \t]*(?=[,;}\r\n]|$)"""
_ENTRY = re.compile(rf"""(?:^|[{{,])[ \t]*["']?(?:\w+\.)?(?P<key>{_KEY}){_VALUE}""", re.MULTILINE)
_CAMERA_BLOCK = re.compile(r"""\bcam(?:era)?["']?[ \t]*:(?:\s*\{([^{}]*)\}|[ \t\r]*\n((?:[ \t]+.*\n?)+))""")
_SCALE_ENTRY = re.compile(rf"""(?:^|,)[ \t]*["']?(?P<key>scale){_VALUE}""", re.MULTILINE)
_UNIT_WORD = re.compile(r"(?:(m)illi|(c)enti)?met(?:re|er)s?|(m|c)?m")
_CAMERA_FILE_NAME = re.compile(r"cam|calib|intrinsic|meta|depth|transforms|rgbd-ssl", re.IGNORECASE)


class StatedUnit(NamedTuple):
    unit: DepthUnit
    path: Path


def find_stated_units(root: Path, directories: Iterable[str], excluded: Iterable[Path] = ()) -> dict[str, StatedUnit]:
    """The stated unit of each of `directories` (relative to `root`) that has one. Conflicts raise an error.

    Above `root`, only files named like camera files are read, since others may describe another dataset.
    """
    root = Path(os.path.abspath(root))
    excluded_paths = {Path(os.path.abspath(path)) for path in excluded}
    units_by_directory: dict[Path, StatedUnit | None] = {}

    def resolve_directory(directory: Path) -> StatedUnit | None:
        if directory not in units_by_directory:
            paths = [directory / name for name in list_text_files(directory)]
            if not is_outside_dataset(directory, root):
                for subdirectory in (directory / name for name in CALIBRATION_SUBDIRECTORIES):
                    paths += [subdirectory / name for name in list_text_files(subdirectory)]
            is_above_root = directory in root.parents
            if is_above_root or not directory.is_relative_to(root):
                paths = [path for path in paths if _CAMERA_FILE_NAME.search(path.name)]
            stated_units = [
                StatedUnit(unit, path) for path in paths if path not in excluded_paths for unit in _read_units(path)
            ]
            is_top_level = is_above_root and len(root.parts) - len(directory.parts) >= PARENT_LEVELS
            if not is_top_level and directory.parent != directory:
                inherited = resolve_directory(directory.parent)
                if inherited:
                    stated_units.append(inherited)
            units_by_directory[directory] = _check_agreement(stated_units)
        return units_by_directory[directory]

    resolved = {name: resolve_directory(Path(os.path.normpath(root / name))) for name in directories}
    return {name: stated_unit for name, stated_unit in resolved.items() if stated_unit}


def read_stated_unit(paths: Iterable[Path]) -> DepthUnit | None:
    """The unit that the calibration files `paths` state, if any."""
    stated_unit = _check_agreement([StatedUnit(unit, path) for path in paths for unit in _read_units(path)])
    return stated_unit.unit if stated_unit else None


def _check_agreement(stated_units: list[StatedUnit]) -> StatedUnit | None:
    for other in stated_units[1:]:
        if other.unit != stated_units[0].unit:
            raise InputError(
                f"{stated_units[0].path} states the depth unit {describe_unit(stated_units[0].unit)}, but {other.path} "
                f"states {describe_unit(other.unit)}. Correct one. Or: {DEPTH_UNIT_REMEDY}."
            )
    return stated_units[0] if stated_units else None


def read_recorded_unit(directory: Path) -> DepthUnit | None:
    """The `depth_unit` in the directory's `RECORD_FILE`."""
    value = read_record(directory).get("depth_unit")
    try:
        unit = parse_unit(value)
    except InputError as error:
        raise InputError(f"{directory / RECORD_FILE}: {error}") from error
    return UNIT_NAMES.get(unit, unit) if isinstance(unit, float) else unit


def _read_units(path: Path) -> Iterator[DepthUnit]:
    if path.name == RECORD_FILE:
        if unit := read_recorded_unit(path.parent):
            yield unit
    elif path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MAX_FILE_BYTES:
        text = read_sidecar_text(path)
        if path.name.lower() == DEPTH_SCALE_FILE:
            text = f"{text}\ndepth_scale: {text}"
        elif path.suffix.lower() == ".xml":
            text = re.sub(r"<(\w+)>\s*([^<\s]*)\s*</\w+>", r"\n\1: \2\n", text)
        yield from parse_stated_units(text, path)


def parse_stated_units(text: str, name: object = "The text") -> list[DepthUnit]:
    """The distinct depth units that JSON, YAML or "key = value" text states."""
    text = text.lower()
    if "depth" not in text and "scale" not in text:
        return []
    text = re.sub(r"(?:^|[ \t])#.*", "", text, flags=re.MULTILINE)
    entries = list(_ENTRY.finditer(text))
    for braced, indented in _CAMERA_BLOCK.findall(text):
        entries += _SCALE_ENTRY.finditer(braced or indented)
    for entry in entries:
        if "," in entry["value"]:
            raise InputError(f"{name} has the {entry['key']} {entry['value']}. Write it without a comma: 0.001, 10000.")
    units = (_convert_entry(entry["key"], entry["value"]) for entry in entries)
    return list(dict.fromkeys(unit for unit in units if unit))


def _convert_entry(key: str, text: str) -> DepthUnit | None:
    """Tools use the same keys for units per metre and for their inverse, so the magnitude gives the convention."""
    if word := _UNIT_WORD.fullmatch(text):
        return "".join(filter(None, word.groups())) + "m"
    try:
        value = float(text)
    except ValueError:
        return None
    # 1 means metres in Open3D and millimetres in BOP. A camera's `scale` near 1 is an image resize factor.
    if not 1e-9 < value < math.inf or value == 1 or (key == "scale" and 0.01 < value < 100):
        return None
    if value <= 0.01:
        units_per_metre = 1 / value
    elif value < 1:
        units_per_metre = 1000 / value  # BOP: millimetres per unit.
    elif key == "depth_units":
        units_per_metre = 1e6 / value  # RealSense's depth table: micrometres per unit.
    else:
        units_per_metre = value
    units_per_metre = float(f"{units_per_metre:.6g}")  # RealSense writes 0.001 as a float32.
    return UNIT_NAMES.get(units_per_metre, units_per_metre)
