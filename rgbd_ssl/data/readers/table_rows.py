"""Decoding the rows of a Hugging Face dataset or parquet file into frames."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from rgbd_ssl.compat import open_dataset_file
from rgbd_ssl.data.decoders.arrays import InMemoryFile, normalise_image_axes, read_array
from rgbd_ssl.data.decoders.bit_depth import StoredColour, check_white_level, infer_white_level
from rgbd_ssl.data.decoders.colour import COLOUR_KEYS, convert_colour_array, read_stored_colour
from rgbd_ssl.data.decoders.depth import (
    DEPTH_KEYS,
    align_to_colour,
    extract_single_channel,
    is_applicable,
    read_samples,
)
from rgbd_ssl.data.decoders.labels import convert_label_array
from rgbd_ssl.data.decoders.stated_units import StatedUnit, parse_stated_units
from rgbd_ssl.data.decoders.units import (
    DEPTH_UNIT_REMEDY,
    DepthUnit,
    check_frame_scale,
    convert_to_metres,
    describe_unit,
    get_units_per_metre,
    infer_unit,
    subsample_indices,
    subsample_measured,
)
from rgbd_ssl.data.frame import DatasetInfo, DepthKind, Frame, UnitSource
from rgbd_ssl.errors import InputError, UnreadableFileError, require
from rgbd_ssl.formats.versions import check_format_version

PACK_FORMAT_VERSION = 2
VERSION_COLUMN = "rgbd_ssl_format"
ANNOTATIONS_COLUMN = "annotations"

Row = dict[str, Any]


def _parse_row_unit(row: Row) -> DepthUnit | None:
    """A packed dataset's depth_scale is stored units per metre; other datasets have several conventions."""
    scale = row.get("depth_scale")
    if VERSION_COLUMN in row:
        return scale
    return next(iter(parse_stated_units(f"depth_scale: {scale}")), None)


def find_image_columns(features: dict[str, Any]) -> dict[str, str]:
    """The dtype of each column that holds encoded images or arrays of at least two dimensions."""
    dtypes = {}
    for column, feature in features.items():
        nesting = 0
        while hasattr(feature, "feature"):
            feature = feature.feature
            nesting += 1
        is_image = hasattr(feature, "decode") or getattr(feature, "dtype", None) == "binary"
        if (is_image or nesting >= 2 or hasattr(feature, "shape")) and hasattr(feature, "dtype"):
            dtypes[column] = feature.dtype
    return dtypes


class RowDecoder:
    """Decodes one camera's images from their stored bytes, so that 16-bit depth never passes through 8 bits.

    `columns` has the column of each role. `camera` is the prefix of the frames' ids and recordings.
    """

    def __init__(self, dtypes: dict[str, str], columns: dict[str, str], source: str, camera: str = "") -> None:
        self.dtypes = dtypes
        self.columns = columns
        self.source = source
        self.camera = camera
        self.white_level: float | None = None
        self.median_m: float | None = None
        """Set if the unit is assumed, so that a row in another unit is an error."""

    def add_camera_prefix(self, name: str) -> str:
        return "/".join(filter(None, (self.camera, name)))

    def describe_dataset(self, rows: Any, unit: DepthUnit | None) -> DatasetInfo:
        """Also resolves the depth unit and the white level that `decode_frame` uses."""
        require(len(rows), f"{self.source} has no rows. Select another split or dataset.")
        first_row = rows[0]
        if VERSION_COLUMN in first_row:
            check_format_version(first_row[VERSION_COLUMN], PACK_FORMAT_VERSION, self.source)
        self.has_row_scale = False
        self.unit: DepthUnit = unit or self._resolve_unit(rows)
        self.white_level = None if VERSION_COLUMN in first_row else self._infer_white_level(rows)
        depth_kind: DepthKind = (
            first_row["depth_kind"] if first_row.get("depth_kind") in get_args(DepthKind) else "metric"
        )
        self.depth_kind: DepthKind = "relative" if self.unit == "relative" else depth_kind
        class_names = list(first_row.get("class_names") or [])
        ignore_label = first_row.get("ignore_label", 255)
        info = DatasetInfo(
            self.source, "Hugging Face", describe_unit(self.unit), self.depth_kind, class_names, ignore_label
        )
        if unit:
            info.unit_source = "specified"
        else:
            info.unit_source = "stated" if self.has_row_scale else "assumed"
        if first_row.get(VERSION_COLUMN, 0) >= 2:
            info.class_colours = {entry["colour"]: entry["index"] for entry in first_row["class_colours"]}
            if not unit and first_row["unit_source"] in get_args(UnitSource):
                info.depth_unit = first_row["depth_unit"]
                info.unit_source = first_row["unit_source"]
        return info

    def _resolve_unit(self, rows: Any) -> DepthUnit:
        """Also sets `has_row_scale` and `median_m`."""
        if VERSION_COLUMN in rows[0]:
            self.has_row_scale = True
            return float(rows[0]["depth_scale"])
        samples = read_samples(lambda index: self.read_stored_depth(rows[index], self.source), range(len(rows)))
        for index, stored in samples.items():
            unit = _parse_row_unit(rows[index])
            if unit and is_applicable(StatedUnit(unit, Path(self.source)), [stored]):
                self.has_row_scale = True
                return unit
        unit = infer_unit(list(samples.values()), self.source)
        medians = [np.median(values) for values in map(subsample_measured, samples.values()) if values.size]
        self.median_m = float(np.median(medians)) / get_units_per_metre(unit) if medians else None
        return unit

    def _infer_white_level(self, rows: Any) -> float | None:
        """One value for all rows, or None if the colour has 8 bits or states its own."""
        samples = []
        for index in subsample_indices(len(rows)):
            with suppress(UnreadableFileError):
                values, white_level = self._read_stored_colour(rows[index], self.source)
                if values.dtype != np.uint8 and white_level is None:
                    samples.append(values)
        return infer_white_level(samples, self.source) if samples else None

    def _read_stored_colour(self, row: Row, name: str) -> StoredColour:
        if file := self._get_cell_file(row, "colour", name):
            return read_stored_colour(file)
        return StoredColour(self.decode_array(row, "colour", name, COLOUR_KEYS, "RGB"))

    def read_colour(self, row: Row, name: str) -> torch.Tensor:
        values, white_level = self._read_stored_colour(row, name)
        if values.dtype != np.uint8 and white_level is None and self.white_level:
            check_white_level(values, self.white_level, name)
        return convert_colour_array(values, white_level or self.white_level, name)

    def _read_metres(self, row: Row, name: str) -> np.ndarray:
        stored = self.read_stored_depth(row, name)
        unit = _parse_row_unit(row) if self.has_row_scale else self.unit
        if not unit:
            raise InputError(
                f"{name} has the depth_scale {row['depth_scale']!r}, which names no unit. {DEPTH_UNIT_REMEDY}."
            )
        if self.median_m and stored.dtype.itemsize > 1:
            check_frame_scale(stored, unit, self.median_m, name)
        return convert_to_metres(stored, unit, name)

    def _get_cell_file(self, row: Row, role: str, name: str) -> InMemoryFile | Path | None:
        """None if the cell holds an array."""
        column = self.columns[role]
        cell = {"bytes": row[column]} if isinstance(row[column], bytes) else row[column]
        is_file = isinstance(cell, dict) and (cell.get("bytes") or cell.get("path"))
        return self._load_file(cell, f"{name}, {column}") if is_file else None

    def decode_array(self, row: Row, role: str, name: str, keys: Sequence[str], mode: str | None) -> np.ndarray:
        if file := self._get_cell_file(row, role, name):
            return read_array(file, keys, mode)
        column = self.columns[role]
        try:
            return normalise_image_axes(np.asarray(row[column], dtype=self.dtypes[column]))
        except (TypeError, ValueError) as error:
            raise UnreadableFileError(f"{name}: the column {column} does not contain an image array.") from error

    def _load_file(self, cell: Row, name: str) -> InMemoryFile | Path:
        path = cell.get("path") or ""
        if cell.get("bytes"):
            return InMemoryFile(f"{name} {Path(path).name}".strip(), cell["bytes"])
        if "://" not in path:
            return Path(path)
        # A streamed repository of image files refers to them on the Hub; any other URL is rejected.
        if not path.rpartition("::")[2].startswith("hf://"):
            raise UnreadableFileError(f"{name} refers to {path[:80]}, outside the dataset. Embed the images.")
        with open_dataset_file(path) as stream:
            return InMemoryFile(path.partition("::")[0], stream.read())

    def read_stored_depth(self, row: Row, name: str) -> np.ndarray:
        return extract_single_channel(self.decode_array(row, "depth", name, DEPTH_KEYS, None), name)

    def decode_frame(self, row: Row, frame_id: str) -> Frame:
        frame_id = self.add_camera_prefix(frame_id)
        name = f"{self.source}, frame {frame_id}"
        rgb = self.read_colour(row, name)
        size = (rgb.shape[1], rgb.shape[2])
        depth = align_to_colour(torch.from_numpy(self._read_metres(row, name))[None], size, name)
        recording = self.add_camera_prefix(str(row.get("recording") or ""))
        frame = Frame(frame_id, rgb, depth, recording, depth_kind=self.depth_kind)
        intrinsics = row.get(f"{self.camera}_intrinsics" if self.camera else "intrinsics")
        if np.size(intrinsics or []) == 9:
            frame.intrinsics = torch.tensor(intrinsics, dtype=torch.float32).view(3, 3)
        if row.get(self.columns.get("labels", "")) is not None:
            labels = convert_label_array(self.decode_array(row, "labels", name, ("labels",), "stored"))
            frame.labels = align_to_colour(labels, size, name)
        return frame

    def get_frame_id(self, row: Row) -> str:
        """A streamed row has no index that survives shuffling, so a hash of its colour identifies it."""
        if row.get("id") is not None:
            return str(row["id"])
        cell = row[self.columns["colour"]]
        content = (cell.get("bytes") or str(cell).encode()) if isinstance(cell, dict) else np.asarray(cell).tobytes()
        return hashlib.sha256(content).hexdigest()[:16]
