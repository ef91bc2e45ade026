"""YOLO segmentation: one text file per image, with `class x1 y1 x2 y2 ...` in normalised coordinates on each line."""

import re
from pathlib import Path

import numpy as np
import yaml

from rgbd_ssl.data.decoders.class_lists import parse_class_list
from rgbd_ssl.data.decoders.exports.shapes import ImageShapes, Points, Shape, ShapeExport, Size, create_rectangle
from rgbd_ssl.data.decoders.labels import CLASSES_FILE
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import contains_words, read_text

NAME = "YOLO"
SUFFIX = ".txt"
MAX_CLASS_INDEX = 4094
MAX_OVERSHOOT = 0.5
"""How far a vertex may lie outside the image, as a fraction of its size."""
SEARCH_LEVELS = 3
"""Of `dataset/labels/train/7.txt`, the class names are in `dataset`."""
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d{1,4}(?:\.0*)?((?:[ \t]+-?[\d.]+(?:[eE][-+]?\d+)?){4,})[ \t]*[\r\n]")

type ClassNames = tuple[list[str], Path | None]
"""The names by class index, and their file."""


def can_parse(path: Path) -> bool:
    """The first line is a box or a polygon within the image. A line of whole numbers may be a pose's matrix."""
    with path.open("rb") as file:
        match = _FIRST_LINE.match(file.read(1 << 18) + b"\n")
    try:
        values = np.array(match[1].split() if match else [0], float)
    except ValueError:
        return False
    is_normalised = bool((np.abs(values - 0.5) <= 0.5 + MAX_OVERSHOOT).all())
    return len(values) % 2 == 0 and is_normalised and (bool((values % 1).any()) or "labels" in path.parts[-3:])


def parse_export(path: Path, class_list: ClassNames | None = None) -> ShapeExport:
    """`class_list` is the result of `find_class_names` for the file's directory."""
    class_names, class_file = class_list or find_class_names(path.parent)
    shapes = []
    max_index = -1
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        class_index, points, is_box = _parse_line(line, f"{path}, line {line_number}")
        require(
            class_index < len(class_names) or not class_file,
            f"{path}, line {line_number} has class {class_index}, and {class_file} names only {len(class_names)}. "
            "Add the class there.",
        )
        max_index = max(max_index, class_index)
        class_name = class_names[class_index] if class_file else str(class_index)
        shapes.append(Shape(None if is_box else class_name, _draw_polygon, (points,)))
    class_names = class_names or list(map(str, range(max_index + 1)))
    return ShapeExport([ImageShapes((path.stem,), None, shapes)], class_names, class_file)


def _parse_line(line: str, location: str) -> tuple[int, Points, bool]:
    """The class index, the vertices, and whether they are a bounding box's."""
    try:
        class_index, *values = map(float, line.split())
    except ValueError:
        class_index = -1
        values = []
    require(
        class_index in range(MAX_CLASS_INDEX + 1)
        and len(values) >= 4
        and len(values) % 2 == 0
        and all(abs(value - 0.5) <= 0.5 + MAX_OVERSHOOT for value in values),
        f"{location}: {line[:60]!r} is not 'class x1 y1 x2 y2 x3 y3 ...' with a class up to {MAX_CLASS_INDEX} and "
        "coordinates from 0 to 1. Correct or remove it.",
    )
    if len(values) > 4:
        return int(class_index), np.reshape(values, (-1, 2)).tolist(), False
    x, y, width, height = values
    return int(class_index), create_rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2), True


def find_class_names(directory: Path) -> ClassNames:
    """From the nearest Ultralytics YAML, Darknet `.names` file or `classes.txt` at or above `directory`."""
    for parent in (directory, *directory.parents)[:SEARCH_LEVELS]:
        for path in sorted(parent.glob("[!.]*.y*ml")):
            if path.is_file() and contains_words(path, "names:") and (names := _read_yaml_names(path)):
                return names, path
        for path in filter(Path.is_file, [parent / CLASSES_FILE, *sorted(parent.glob("[!.]*.names"))]):
            return _list_by_index({str(entry.value): entry.name for entry in parse_class_list(path)}, path), path
    return [], None


def _read_yaml_names(path: Path) -> list[str]:
    """`names` is a list, or a mapping from class indices."""
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)  # Keeps a class named "no" a string.
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({get_first_line(error)}). Repair it.") from error
    names = content.get("names") if isinstance(content, dict) else None
    if not isinstance(names, list | dict):
        return []
    by_index = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}
    return _list_by_index(by_index, path)


def _list_by_index(by_index: dict[str, str], path: Path) -> list[str]:
    """An index without a name is named by its number."""
    require(
        all(
            key.isdecimal() and float(key) <= MAX_CLASS_INDEX and isinstance(name, str)
            for key, name in by_index.items()
        ),
        f"{path} must map class indices up to {MAX_CLASS_INDEX} to names. Correct it.",
    )
    return [by_index.get(str(index), str(index)) for index in range(max(map(int, by_index), default=-1) + 1)]


def _draw_polygon(size: Size, points: Points) -> np.ndarray:
    """Vertices are rounded to pixels, and the edges are filled too."""
    import cv2

    mask = np.zeros(size, np.uint8)
    cv2.fillPoly(mask, [np.multiply(points, size[::-1]).round().astype(np.int32)], (1,))
    return mask.astype(bool)
