"""Predictions as a structured array, and in Omni3D's JSON format."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import read_json, write_atomically

PREDICTION_DTYPE = np.dtype([
    ("image_id", "<i8"), ("category", "<i8"), ("score", "<f8"), ("depth", "<f8"), ("box", "<f8", 4),
    ("corners", "<f8", (8, 3)),
])  # fmt: skip
"""`box` is left, top, width, height."""
ROW_STRUCT = struct.Struct("<2q30d")
EXPECTED_FORMAT = "a list of predictions with image_id, category_id, score, bbox and bbox3D"

Entry = Mapping[str, Any]


def read_predictions(source: Path | Iterable[Entry] | np.ndarray) -> np.ndarray:
    """An array of dtype PREDICTION_DTYPE. `source` may already be one."""
    if isinstance(source, np.ndarray) and source.dtype == PREDICTION_DTYPE:
        return source
    name = source if isinstance(source, Path) else "The list of predictions"
    with translate_field_errors(name, EXPECTED_FORMAT):
        rows = read_json(source, _pack_entry) if isinstance(source, Path) else list(map(_pack_entry, source))
        table = np.frombuffer(b"".join(rows), PREDICTION_DTYPE)
    is_finite = np.isfinite(table["score"]) & np.isfinite(table["box"]).all(1)
    if not is_finite.all():
        index = is_finite.argmin()
        raise InputError(
            f"{name} has a score or bbox that is not a number at index {index}, got score {table['score'][index]} and "
            f"bbox {table['box'][index].tolist()}. Remove that prediction."
        )
    return table


def _pack_entry(entry: Entry) -> bytes:
    """One row of PREDICTION_DTYPE. Packing during parsing takes a tenth of the memory of Python lists."""
    corners = [value for corner in entry["bbox3D"] for value in corner]
    depth = entry["depth"] if "depth" in entry else sum(corners[2::3]) / 8
    try:
        return ROW_STRUCT.pack(
            int(entry["image_id"]), int(entry["category_id"]), entry["score"], depth, *entry["bbox"], *corners
        )
    except struct.error as error:
        raise ValueError(f"in image {entry['image_id']!r}: {error}") from error


def write_predictions(path: Path, entries: Iterable[Entry]) -> None:
    """Stream `entries` to a JSON list, one per line."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(_iter_json_lines(entries))


def _iter_json_lines(entries: Iterable[Entry]) -> Iterator[str]:
    yield "["
    for index, entry in enumerate(entries):
        yield (",\n" if index else "\n") + json.dumps(entry)
    yield "\n]\n"
