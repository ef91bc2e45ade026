"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rgbd_ssl.data.decoders.arrays import IMAGE_SUFFIXES
from rgbd_ssl.data.decoders.exports.shapes import (
    ImageShapes,
    Shape,
    ShapeExport,
    Size,
    create_ellipse,
    create_rectangle,
    decode_base64_mask,
    draw_polygon,
    parse_points,
    parse_size,
    paste_mask,
    rotate_points,
)
from rgbd_ssl.files import contains_words, read_json

NAME = "Label Studio"
SUFFIX = ".json"

type Region = dict[str, Any]
"""A result's `value`, with `original_width` and `original_height`, as JSON-MIN writes it."""


def can_parse(path: Path) -> bool:
    return contains_words(path, '"original_width"', '"original_height"', 'labels"')


def parse_export(path: Path) -> ShapeExport:
    content = read_json(path)
    images = []
    skipped_types = set()
    for task in content if isinstance(content, list) else [content]:
        is_minimal = "data" not in task
        shapes = []
        for region in _iter_minimal_regions(task) if is_minimal else _merge_results(task):
            size = parse_size(region["original_height"], region["original_width"])
            label_key = next((key for key in region if key.endswith("labels") and region[key]), None)
            if label_key and (shape := _parse_region(region, str(region[label_key][0]), size)):
                shapes.append(shape)
            else:
                skipped_types.add(label_key or "regions without a label")
        if shapes:
            images.append(ImageShapes(_list_image_names(task if is_minimal else task["data"]), size, shapes))
    return ShapeExport(images, skipped_types=frozenset(skipped_types))


def _list_image_names(data: dict[str, Any]) -> tuple[str, ...]:
    """The paths in URLs such as `/data/upload/1/a.png`, `/data/local-files/?d=a.png` and `https://b/a.png?token`."""
    urls = [data["image"]] if "image" in data else [value for value in data.values() if isinstance(value, str)]
    paths = (unquote(url.rpartition("?d=")[2].partition("?")[0]) for url in urls)
    return tuple(path for path in paths if path.lower().endswith(IMAGE_SUFFIXES))


def _iter_minimal_regions(task: dict[str, Any]) -> Iterator[Region]:
    for value in task.values():
        if isinstance(value, list):
            yield from (region for region in value if isinstance(region, dict) and "original_width" in region)


def _merge_results(task: dict[str, Any]) -> list[Region]:
    """The regions of the ground-truth annotation, or else the latest. Predictions and skipped tasks have none."""
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    annotations.sort(key=lambda annotation: (bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""))
    regions: dict[object, Region] = {}
    for index, result in enumerate(annotations[-1]["result"] if annotations else []):
        if "original_width" in result:
            # With separate <Polygon> and <Labels> tags, a region is two results with one id.
            regions.setdefault(result.get("id", index), {}).update(result | result["value"])
    return list(regions.values())


def _parse_region(region: Region, class_name: str, size: Size) -> Shape | None:
    pixels_per_percent = np.array(size[::-1]) / 100
    if "rle" in region:
        return Shape(class_name, _decode_brush, (bytes(list(region["rle"])),))
    if "imageDataURL" in region:
        return Shape(class_name, _decode_bitmask, (region["imageDataURL"].rpartition(",")[2],))
    if "points" in region:
        return Shape(class_name, draw_polygon, (parse_points(parse_points(region["points"]) * pixels_per_percent),))
    if "radiusX" not in region and "height" not in region:
        return None
    origin = np.array([region["x"], region["y"]], float) * pixels_per_percent
    angle_deg = float(region.get("rotation") or 0)
    if "radiusX" in region:
        radii = np.array([region["radiusX"], region["radiusY"]], float) * pixels_per_percent
        return Shape(class_name, draw_polygon, (create_ellipse(origin, radii, angle_deg),))
    right, bottom = origin + np.array([region["width"], region["height"]], float) * pixels_per_percent
    rectangle = create_rectangle(origin[0], origin[1], right, bottom)
    return Shape(None, draw_polygon, (rotate_points(rectangle, origin, angle_deg),))


def _decode_bitmask(size: Size, encoded_image: str) -> np.ndarray:
    return paste_mask(size, decode_base64_mask(encoded_image), 0, 0)


def _decode_brush(size: Size, stream: bytes) -> np.ndarray:
    """The alpha channel of RGBA values in the bit stream of @thi.ng/rle-pack."""
    bits = f"{int.from_bytes(stream):0{8 * len(stream)}b}"
    offset = 0

    def read_bits(bit_count: int) -> int:
        nonlocal offset
        offset += bit_count
        if offset > len(bits):
            raise ValueError("a brush's RLE is truncated")
        return int(bits[offset - bit_count : offset], 2)

    value_count = read_bits(32)
    if value_count != 4 * size[0] * size[1]:
        raise ValueError(f"a brush has {value_count // 4} pixels, and its image {size[1]}×{size[0]}")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    values = np.zeros(value_count, np.uint8)
    start = 0
    while start < value_count:
        is_repeat = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        run = read_bits(value_bits) if is_repeat else [read_bits(value_bits) for _ in range(length)]
        values[start : start + length] = run
        start += length
    alpha = values[3::4].reshape(size)
    return alpha > alpha.max() // 2  # Strokes are antialiased, and imported masks may peak at 1.
