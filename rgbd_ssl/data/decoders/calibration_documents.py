"""Calibration files of any syntax to nested dictionaries and lists. Numbers may remain strings."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from rgbd_ssl.errors import InputError, get_first_line, require

MAX_OPENCV_NODES = 4000
"""OpenCV's parsers recurse without a limit, so this bounds the nesting."""
_DECIMAL = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?"
_KEY_VALUE_LINE = re.compile(r"^[ \t]*([A-Za-z][\w. ]{0,60})[:=,][ \t,]*([^#;\r\n]*)", re.MULTILINE)
_REALSENSE_HEADING = re.compile(
    r'(?:Intrinsic of "([^"]+)"\s*/\s*(\d+x\d+)|Extrinsic from "([^"]+)"\s+To\s+"([^"]+)").*'
)


def parse_document(text: str, path: Path) -> Any:
    try:
        return _parse_text(text, path.suffix.lower())
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} is not a readable calibration file ({get_first_line(error)}). Repair it, or move it."
        ) from error


def _parse_text(text: str, suffix: str) -> Any:
    if text.startswith("%YAML:") or suffix == ".xml":
        return _parse_file_storage(text)
    if suffix == ".json":
        return json.loads(text)
    if suffix == ".toml":
        return tomllib.loads(text)
    if _REALSENSE_HEADING.search(text):
        return _parse_realsense_listing(text)
    if suffix in (".yaml", ".yml"):
        return _parse_yaml(text)
    if text.lstrip().startswith("{") or re.search(r"^header:", text, re.MULTILINE):  # Redirected `rostopic echo`.
        return _parse_yaml(text)
    return _parse_key_values(text)


def _parse_yaml(text: str) -> Any:
    """The first document. `BaseLoader` ignores tags, such as !!opencv-matrix, and constructs no objects."""
    return next(filter(None, yaml.load_all(text, yaml.BaseLoader)), None)


def _parse_file_storage(text: str) -> Any:
    import cv2

    node_count = len(re.findall(r"[\[{<:]|-\s", text))
    require(node_count <= MAX_OPENCV_NODES, f"it has {node_count} nodes, and the limit is {MAX_OPENCV_NODES}")

    def convert_node(node: Any) -> Any:
        if node.isMap():
            keys = node.keys()
            return node.mat().tolist() if "dt" in keys else {key: convert_node(node.getNode(key)) for key in keys}
        if node.isSeq():
            return [convert_node(node.at(index)) for index in range(node.size())]
        return node.real() if node.isReal() or node.isInt() else node.string()

    try:
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return convert_node(storage.root())
    except (cv2.error, SystemError, AttributeError) as error:
        raise ValueError("OpenCV's FileStorage cannot parse it") from error


def _parse_key_values(text: str) -> dict[str, Any]:
    """Lines such as "fx = 525", or "Fx:,525" in the RealSense Viewer's CSV files. [Sections] prefix the keys."""
    document: dict[str, Any] = {}
    parts = ["", *re.split(r"^\[([A-Za-z][\w .]*)\]\s*$", text, flags=re.MULTILINE)]
    for section, body in zip(parts[::2], parts[1::2], strict=True):
        for key, value in _KEY_VALUE_LINE.findall(body):
            words = re.findall(r"[^\s,\[\]]+", value)
            is_vector = len(words) > 1 and all(re.fullmatch(_DECIMAL, word) for word in words)
            document.setdefault(section, {})[key] = words if is_vector else value.strip()
    return document


def _parse_realsense_listing(text: str) -> dict[str, Any]:
    """The output of `rs-enumerate-devices -c`, which lists each stream at every resolution."""
    document: dict[str, Any] = {}
    headings = list(_REALSENSE_HEADING.finditer(text))
    for heading, end in zip(headings, [*(match.start() for match in headings[1:]), len(text)], strict=True):
        stream, resolution, source, target = heading.groups()
        body = text[heading.end() : end]
        if stream in ("Color", "Depth"):
            document[f"{stream} {resolution}"] = _parse_key_values(body)
        elif (source, target) == ("Depth", "Color"):
            elements = re.findall(_DECIMAL, body)
            rows = [elements[start : start + 3] for start in (0, 3, 6)]
            document["depth_to_color"] = {"rotation": rows, "translation": elements[9:12]}
    return document
