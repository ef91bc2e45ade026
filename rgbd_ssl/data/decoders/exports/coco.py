"""COCO instances: polygons, uncompressed RLE and compressed RLE."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rgbd_ssl.data.decoders.exports.shapes import (
    ImageShapes,
    Shape,
    ShapeExport,
    Size,
    create_rectangle,
    draw_polygon,
    expand_run_lengths,
    parse_points,
    parse_run_lengths,
    parse_size,
)
from rgbd_ssl.files import contains_words, read_json

NAME = "COCO"
SUFFIX = ".json"
PANOPTIC_TYPE = "panoptic segments"


def can_parse(path: Path) -> bool:
    """COCO's own keypoint files repeat a subset of the instances."""
    words = ('"images"', '"file_name"', '"annotations"', '"categories"', '"category_id"')
    return not path.name.startswith("person_keypoints") and contains_words(path, *words)


def parse_export(path: Path) -> ShapeExport:
    content = read_json(path)
    categories = dict(sorted((category["id"], str(category["name"])) for category in content["categories"]))
    images = {image["id"]: image for image in content["images"]}
    names = {image_id: str(image["file_name"]) for image_id, image in images.items()}
    sizes = {}
    shapes: defaultdict[object, list[Shape]] = defaultdict(list)
    for annotation in content["annotations"]:
        if "segments_info" in annotation:
            return ShapeExport([], skipped_types=frozenset({PANOPTIC_TYPE}))
        image_id = annotation["image_id"]
        category_id = annotation["category_id"]
        if image_id not in images or category_id not in categories:
            raise ValueError(f"the image_id {image_id} or the category_id {category_id} is not listed")
        sizes[image_id] = parse_size(images[image_id]["height"], images[image_id]["width"])
        shapes[image_id] += _parse_annotation(annotation, categories[category_id], sizes[image_id])
    return ShapeExport(
        [ImageShapes((names[image_id],), size, shapes[image_id]) for image_id, size in sizes.items()],
        list(categories.values()),
    )


def _parse_annotation(annotation: dict[str, Any], class_name: str, size: Size) -> Iterator[Shape]:
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != size:
            raise ValueError(f"an RLE has the size {segmentation['size']}, and its image {list(size)}")
        counts = segmentation["counts"]
        if isinstance(counts, str):
            yield Shape(class_name, _decode_compressed_rle, (counts,))
        else:
            yield Shape(class_name, _decode_rle, (parse_run_lengths(counts, size),))
    elif segmentation and any(segmentation):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        yield from (Shape(class_name, draw_polygon, (parse_points(polygon),)) for polygon in polygons)
    elif annotation.get("bbox"):
        left, top, width, height = map(float, annotation["bbox"])
        yield Shape(None, draw_polygon, (create_rectangle(left, top, left + width, top + height),))


def _decode_compressed_rle(size: Size, text: str) -> np.ndarray:
    """Signed varints of 5 bits per character; from the fourth, differences from the run before the last.

    pycocotools is not used, since a malformed string makes it write out of bounds.
    """
    run_lengths: list[int] = []
    value = 0
    shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 64:
            raise ValueError(f"a compressed RLE is malformed at the character {character!r}")
        value |= (code & 31) << shift
        shift += 5
        if code < 32:
            value -= (code >> 4) << shift
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = 0
            shift = 0
    return _decode_rle(size, parse_run_lengths(run_lengths, size))


def _decode_rle(size: Size, run_lengths: list[int]) -> np.ndarray:
    """COCO's runs are column-major."""
    return expand_run_lengths((size[1], size[0]), run_lengths).T
