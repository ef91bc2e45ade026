"""The calibration values in a document, found by the keys that tools use and by the number of values."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rgbd_ssl.errors import require

MAX_NODES = 500_000
"""YAML aliases can make a small file expand without bound."""
MAX_NESTING = 16
MAX_MATRIX_VALUES = 16

type Words = tuple[str, ...]

COLOUR_WORDS = frozenset({"rgb", "color", "colour"})
DEPTH_WORDS = frozenset({"depth", "tof"})
INFRARED_WORDS = frozenset({"ir", "infra", "infrared"})
ROLE_WORDS = COLOUR_WORDS | DEPTH_WORDS | INFRARED_WORDS
_UNMATCHED_WORDS = ROLE_WORDS | {"to", "from"}
"""These may stand anywhere in a key: `color_K`, `K_color`, `R_depth_to_color`."""
_ABBREVIATIONS = {"d2c": "depth_to_color", "c2d": "color_to_depth"}
_STREAM = r"(?:rgb|colou?r|depth|ir)"
_COEFFICIENTS = r"co(?:ef|eff|efficient)s?"
_FIELD_RULES: tuple[tuple[str, str, tuple[int, ...] | None], ...] = (
    # (field, the last words of its key, the valid numbers of values or None for text)
    ("body_to_camera", r"t cam imu", (16,)),
    ("camera_to_body", r"t bs", (16,)),
    ("previous_to_camera", r"t cn cnm 1", (16,)),
    ("fx", r"fx|fu|fl? x|focal(?: length)? x", (1,)),
    ("fy", r"fy|fv|fl? y|focal(?: length)? y", (1,)),
    ("cx", r"cx|cu|ppx|c x|u 0|principal point x", (1,)),
    ("cy", r"cy|cv|ppy|c y|v 0|principal point y", (1,)),
    ("focal_length", r"focal(?: length)?(?: px)?", (1, 2)),
    ("principal_point", r"principal point(?: px)?", (2,)),
    ("projection", r"p|projection(?: matrix)?", (12,)),
    ("matrix", r"(?:[km]|(?:intrinsics?|cam|camera|calibration|k) mat(?:rix)?)(?: \d)?|mtx", (9, 12, 16)),
    ("matrix", r"intrinsics?", (4, 9, 12, 16)),
    ("other_intrinsics", r"intrinsics", (5, 6)),
    ("coefficient", r"k [1-6]|p [12]", (1,)),
    ("distortion", rf"(?:d|dist|distortion|(?:dist |distortion )?{_COEFFICIENTS})(?: \d)?", (1, 3, 4, 5, 8, 12, 14)),
    ("distortion", r"distortion param(?:eter)?s", (1, 3, 4, 5, 8, 12, 14)),
    ("projection_model", r"camera (?:model|type)", None),
    ("model", r"(?:distortion )?model|distortion(?: type)?", None),
    ("model", r"(?:distortion )?model", (1,)),
    ("roi", r"roi (?:[xy] offset|width|height)", (1,)),
    ("width", r"width|w|cols|resolution x", (1,)),
    ("height", r"height|h|rows|resolution y", (1,)),
    ("size", r"resolution|size|shape|dimensions", (2,)),
    ("rotation", r"r|rot|rvec|rotation(?: mat| matrix| vector| colmajor)?", (3, 9)),
    ("quaternion", r"(?:rotation|quaternion|orientation) [xyzw]", (1,)),
    ("translation", r"t|tvec|trans|translation(?: vector)?(?: m| mm)?", (3,)),
    ("translation_axis", r"translation [xyz]", (1,)),
    ("transform", r"t|rt|(?:extrinsics?|transform|transformation)(?: matrix)?|matrix", (12, 16)),
    ("file", r"file(?: path| name)?|filename|image(?: path| name)?", None),
    ("label", r"rostopic|topic|frame id|(?:camera )?name|comment|stream|type", None),
)  # fmt: skip
_FIELD_PATTERNS = [(field, re.compile(rf"(?:^| )({keys})$"), counts) for field, keys, counts in _FIELD_RULES]


class Field(NamedTuple):
    kind: str
    key: str
    """The words that matched, such as "k 1"."""
    context: Words
    """The other words of the key and of its parents."""
    words: Words
    """All words, in their order."""
    value: Any
    """A float64 array, or text."""


def split_key(key: str) -> Words:
    """Lower-case words and numbers without leading zeros: `distCoeffs_01` gives dist, coeffs, 1."""
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    key = re.sub(r"(?<![a-z])(d2c|c2d)(?![a-z])", lambda match: _ABBREVIATIONS[match[0]], key)
    key = re.sub(rf"({_STREAM})[ _]?2[ _]?({_STREAM})", r"\1 to \2", key)
    key = re.sub(r"(?<=[a-z0-9])_d$", " depth", key)  # fx_d, as in the NYUv2 toolbox.
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", key))


def _convert_to_array(value: Any) -> np.ndarray | None:
    """A number, a vector or a matrix as an array. Anything else, or anything longer than a 4×4 matrix, is None."""
    rows = value if isinstance(value, list) else [value]
    if len(rows) > MAX_MATRIX_VALUES:
        return None
    for row in rows:
        cells = row if isinstance(row, list) else [row]
        if len(cells) > MAX_MATRIX_VALUES or not all(type(cell) in (int, float, str) for cell in cells):
            return None
    try:
        return np.array(value, np.float64)
    except (ValueError, OverflowError):
        return None


def _iter_leaves(document: Any) -> Iterator[tuple[Words, Any]]:
    stack: list[tuple[Words, Any, int]] = [((), document, 0)]
    node_count = 0
    while stack:
        words, value, nesting = stack.pop()
        require(nesting <= MAX_NESTING, f"It nests values over {MAX_NESTING} deep.")
        if isinstance(value, dict) and "data" in value and ("rows" in value or "cols" in value):
            value = _convert_to_array(value["data"])  # A row-major matrix of ROS, EuRoC or OpenCV.
            yield words, value if value is None or value.size != 9 else value.reshape(3, 3)
        elif not isinstance(value, dict) and (array := _convert_to_array(value)) is not None:
            yield words, array
        elif isinstance(value, dict | list):
            node_count += len(value)
            require(node_count <= MAX_NODES, f"It has over {MAX_NODES} values.")
            prefix = "" if words[-1:] in (("cameras",), ("cams",)) else "frame "
            children = (
                value.items()
                if isinstance(value, dict)
                else ((f"{prefix}{index}", child) for index, child in enumerate(value))
            )
            stack += reversed([((*words, *split_key(str(key))), child, nesting + 1) for key, child in children])
        else:
            yield words, value


def iter_fields(document: Any) -> Iterator[Field]:
    for words, value in _iter_leaves(document):
        key = " ".join(word for word in words if word not in _UNMATCHED_WORDS)
        unmatched = tuple(word for word in words if word in _UNMATCHED_WORDS)
        count = value.size if isinstance(value, np.ndarray) else 0
        for kind, pattern, counts in _FIELD_PATTERNS:
            is_valid = isinstance(value, str) if counts is None else count in counts
            if is_valid and (match := pattern.search(key)):
                yield Field(kind, match[1], (*key[: match.start()].split(), *unmatched), words, value)
                break
        else:
            if count in (12, 16) and ROLE_WORDS.issuperset(words[-1:]) and not {"to", "from"}.isdisjoint(words):
                yield Field("transform", "transform", words, words, value)  # depth_to_color
            elif count == 9 and _is_pinhole_matrix(value.ravel()):
                yield Field("matrix", "matrix", words, words, value)  # Its key names a camera or a frame.


def _is_pinhole_matrix(values: np.ndarray) -> bool:
    return values[[1, 3, 6, 7, 8]].tolist() == [0, 0, 0, 0, 1] and bool((values[[0, 2, 4, 5]] > 2).all())
