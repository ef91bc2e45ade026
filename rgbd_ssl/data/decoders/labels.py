"""Segmentation label maps, and their class names from `classes.txt` or `labelmap.txt`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.arrays import Source, read_array
from rgbd_ssl.data.decoders.class_lists import LABELME_IGNORE, parse_class_list, parse_label_map
from rgbd_ssl.errors import require

CLASSES_FILE = "classes.txt"
LABEL_MAP_FILE = "labelmap.txt"
VOC_CLASS_FILES = (LABEL_MAP_FILE, "class_names.txt")
"""As CVAT and LabelMe write them beside `SegmentationClass/`."""
VOC_VOID_COLOUR = (224, 224, 192)
UNLABELLED = ("unlabelled", "unlabeled", "void", "ignore", "ignored", LABELME_IGNORE)
MAX_CLASSES = 65536
COLOUR_MARK = 1 << 24
"""Added to 0xRRGGBB, so that no colour code collides with a class index."""


class ClassList(NamedTuple):
    names: list[str]
    """By stored value. An index that the file skips is named `str(index)`."""
    ignored: int | None
    colours: dict[int, int]
    """The class index of each remapped stored value: colour codes, and ignored indices after the first."""


def encode_colour_code(red: int, green: int, blue: int) -> int:
    return COLOUR_MARK | red << 16 | green << 8 | blue


def decode_colour_code(code: int) -> tuple[int, int, int]:
    return code >> 16 & 255, code >> 8 & 255, code & 255


def describe_label(value: int) -> str:
    return ",".join(map(str, decode_colour_code(value))) if value >= COLOUR_MARK else str(value)


def select_colour_codes(colours: dict[int, int]) -> dict[int, int]:
    """The entries of `ClassList.colours` whose keys are colour codes."""
    return {code: index for code, index in colours.items() if code >= COLOUR_MARK}


def decode_labels(source: Source, colours: dict[int, int] | None = None) -> Tensor:
    """`colours` maps stored values to indices. If it has colour codes, palette entries and greys count as colours."""
    is_colour_coded = bool(select_colour_codes(colours or {}))
    labels = convert_label_array(read_array(source, ("labels", "label"), "stored RGB" if is_colour_coded else "stored"))
    if not colours:
        return labels
    values = convert_greys_to_codes(labels.numpy()) if is_colour_coded else labels.numpy()
    indices = find_indices(list(colours), values)
    return convert_label_array(np.where(indices < 0, values, np.array(list(colours.values()))[indices]))


def convert_label_array(array: np.ndarray) -> Tensor:
    """(H, W) class indices, as uint8 where they fit and int32 otherwise. Colours become colour codes."""
    if array.ndim == 3:
        has_colour = array.shape[2] > 2 and (array[..., :3] != array[..., :1]).any()
        array = array[..., :3] @ np.array([1 << 16, 1 << 8, 1]) + COLOUR_MARK if has_colour else array[..., 0]
    fits_uint8 = array.min() >= 0 and array.max() <= 255
    return torch.from_numpy(array.astype(np.uint8 if fits_uint8 else np.int32, order="C"))


def convert_greys_to_codes(values: np.ndarray) -> np.ndarray:
    """Convert 8-bit `values` to colour codes, since an all-grey file of a colour-coded dataset decodes as indices."""
    return values.astype(np.int32) * 0x010101 + COLOUR_MARK if 0 <= values.max() <= 255 else values


def find_indices(keys: Sequence[int], values: np.ndarray) -> np.ndarray:
    """The index of each of `values` in `keys`, or -1."""
    if values.dtype == np.uint8:
        return find_indices(keys, np.arange(256)).take(values)
    order = np.argsort(keys).astype(np.int32)
    sorted_keys = np.asarray(keys)[order]
    insertion_indices = sorted_keys.searchsorted(values).clip(max=len(order) - 1)
    return np.where(sorted_keys[insertion_indices] == values, order[insertion_indices], -1)


def read_classes(root: Path) -> ClassList:
    """The classes of the `classes.txt` in `root`, whose name matches in any letter case, or else VOC's."""
    paths = sorted(path for path in root.glob(CLASSES_FILE, case_sensitive=False) if path.is_file())
    if not paths:
        names = VOC_CLASS_FILES if (root / "SegmentationClass").is_dir() else [LABEL_MAP_FILE]
        paths = [root / name for name in names if (root / name).is_file()][:1]
    if not paths:
        return ClassList([], None, {})
    require(len(paths) == 1, f"Both {paths[0]} and {paths[-1].name} list the classes. Remove one of them.")
    return read_class_file(paths[0])


def read_class_file(path: Path) -> ClassList:
    is_label_map = path.name == LABEL_MAP_FILE
    entries = parse_label_map(path) if is_label_map else parse_class_list(path)
    ignored_values = [entry.value for entry in entries if entry.name.lower() in UNLABELLED]
    ignored = next(iter(ignored_values), None)
    colours = {value: ignored_values[0] for value in ignored_values if value != ignored}
    names: dict[int, str] = {}
    for value, name, colour in entries:
        require(
            names.setdefault(value, name) == name,
            f"{path} gives index {value} to both {names[value]!r} and {name!r}. Give each class its own index.",
        )
        require(
            0 <= value < MAX_CLASSES or (value < 0 and name.lower() in UNLABELLED),
            f"{path} gives {name!r} the index {value}. Class indices run from 0 to {MAX_CLASSES - 1}.",
        )
        if colour:
            require(max(colour) <= 255, f"{path} gives {name!r} the colour {colour}. R, G and B must be in [0, 255].")
            index = colours.get(value, value)
            require(
                colours.setdefault(encode_colour_code(*colour), index) == index,
                f"{path} gives two classes one colour, {colour}. Remove one of them.",
            )
    names = {value: name for value, name in names.items() if value not in colours}
    class_count = max((index + 1 for index in names if index != ignored), default=0)
    if is_label_map and select_colour_codes(colours):
        # With the same list, masks may also hold indices, which decode as greys, and VOC's void.
        void = 255 if ignored is None else ignored
        greys = {encode_colour_code(index, index, index): index for index in range(min(class_count, 255))}
        defaults = greys | {encode_colour_code(*colour): void for colour in (VOC_VOID_COLOUR, (255, 255, 255))}
        colours = {code: index for code, index in defaults.items() if code not in colours} | colours
    return ClassList([names.get(index, str(index)) for index in range(class_count)], ignored, colours)
