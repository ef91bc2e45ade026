"""The reader of CSV manifests, which list one colour and depth pair per row."""

import csv
import io
import posixpath
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from rgbd_ssl.data.decoders.calibration import parse_intrinsics
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.readers.directory_index import join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.names import parse_directory, parse_heading, strip_colour_affix
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.data.readers.paths import is_file_with_suffix, resolve_index_file
from rgbd_ssl.data.readers.split_selection import parse_split_name, select_by_column
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike, read_text

MANIFEST_NAMES = ("frames.csv", "manifest.csv")
CAMERA_COLUMNS = ("fx", "fy", "cx", "cy")
MAX_TITLE_ROWS = 20


def can_read(path: PathLike) -> bool:
    return is_file_with_suffix(resolve_index_file(path, MANIFEST_NAMES), ".csv", ".tsv")


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None) -> FileDataset:
    return ManifestDataset(resolve_index_file(path, MANIFEST_NAMES)).load_manifest(split, unit)


class ManifestDataset(FileDataset):
    layout = "manifest"

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)
        self.path = path
        self.index_files = [path]

    def load_manifest(self, split: str | None, unit: DepthUnit | None) -> FileDataset:
        cameras: dict[str, tuple[Tensor, str]] = {}
        pairs: dict[str, Pair] = {}
        splits: dict[str, str] = {}
        for line_number, row in _iter_rows(self.path):
            location = f"{self.path}, line {line_number}"
            for role in ("colour", "depth"):
                if not row.get(role):
                    raise InputError(f"{location} needs both a colour and a depth file, but its {role} cell is empty.")
            colour, depth, labels = (row.get(role, "").replace("\\", "/") for role in ("colour", "depth", "labels"))
            directory, name = posixpath.split(posixpath.normpath(colour))
            parsed_directory = parse_directory(directory.lstrip("/"))
            group = directory.lstrip("/") if parsed_directory.remainder else parsed_directory.group
            frame_id = row.get("id") or join_path(group, strip_colour_affix(posixpath.splitext(name)[0]))
            if frame_id in pairs and not row.get("id") and pairs[frame_id].colour != colour:
                frame_id = posixpath.normpath(colour)
            require(
                frame_id not in pairs,
                f"{location} repeats the frame {frame_id}. Remove it, or add an id column.",
            )
            recording = unicodedata.normalize("NFC", row.get("recording", group))
            pairs[frame_id] = Pair(frame_id, colour, depth, labels, recording)
            splits[frame_id] = parse_split_name(row.get("split", ""), location, strict=bool(split))
            if any(row.get(column) for column in CAMERA_COLUMNS):
                camera_text = " ".join(row.get(column, "").replace(",", ".") for column in CAMERA_COLUMNS)
                cameras[frame_id] = parse_intrinsics(camera_text, location), location
        require(pairs, f"{self.path} lists no frames under its header.")
        listed_pairs = list(pairs.values())
        self.cameras.read_ancestors(self.root, listed_pairs)
        self.cameras.add_frames(cameras)
        paths = (path for pair in listed_pairs for path in (pair.colour, pair.depth, pair.labels))
        self.used_paths.update(posixpath.normpath(path).removeprefix(f"{self.root}/") for path in paths)
        if split and any(splits.values()):
            self.set_pairs(select_by_column(listed_pairs, splits, split, self.path), [], None, unit)
        else:
            self.set_pairs(listed_pairs, [], split, unit)
        self.info.source = f"{self.path}, split {split}" if split else str(self.path)
        return self


def _normalise_heading(heading: str) -> str:
    name = parse_heading(heading)
    if name.role and name.remainder in ("", "path", "file", "filename", "file name", "file path"):
        return name.role
    return heading.strip().lower()


def _iter_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, row) below the first line that names a colour and a depth column, for any delimiter."""
    text = read_text(path)
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line_number} has a NUL character. Remove it, or save the file as UTF-8.")
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
            for cells in reader:
                columns = [_normalise_heading(cell) for cell in cells]
                if "colour" in columns and "depth" in columns:
                    for role in ("colour", "depth"):
                        count = columns.count(role)
                        require(count == 1, f"{path} has {count} {role} columns. Keep one.")
                    for cells in reader:
                        row = dict(zip(columns, (cell.strip() for cell in cells), strict=False))
                        if any(row.values()) and not cells[0].startswith("# "):
                            yield reader.line_num, row
                    return
                if reader.line_num > MAX_TITLE_ROWS:
                    break
    except csv.Error as error:
        raise InputError(f"{path} is not a readable CSV file: {error}.") from error
    raise InputError(f"{path} needs a header row with the columns rgb and depth.")
