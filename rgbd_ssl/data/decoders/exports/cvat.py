"""CVAT's XML 1.1, for images and for video."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from rgbd_ssl.data.decoders.exports.shapes import (
    ImageShapes,
    Shape,
    ShapeExport,
    Size,
    create_ellipse,
    create_rectangle,
    draw_polygon,
    expand_run_lengths,
    parse_points,
    parse_run_lengths,
    parse_size,
    paste_mask,
    rotate_points,
)
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import contains_words, read_text

NAME = "CVAT"
SUFFIX = ".xml"
AREA_TAGS = ("polygon", "mask", "ellipse", "box")

type LabelledElement = tuple[str, Element]
"""A shape's class name and element."""


def can_parse(path: Path) -> bool:
    return contains_words(path, "<annotations", " label=")


def parse_export(path: Path) -> ShapeExport:
    text = read_text(path)
    require("<!DOCTYPE" not in text, f"{path} has a DOCTYPE, which CVAT does not write. Remove it.")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}). Export it again.") from error
    elements: defaultdict[tuple[str, Size], list[LabelledElement]] = defaultdict(list)
    for image in root.iterfind("image"):
        key = (image.attrib["name"], parse_size(image.attrib["height"], image.attrib["width"]))
        elements[key] += [(element.attrib["label"], element) for element in image if "label" in element.attrib]
    for track in root.iterfind("track"):
        size = parse_size(*(root.findtext(f"meta//original_size/{name}") for name in ("height", "width")))
        for element in track:  # The export holds the interpolated shape of every frame.
            if element.get("outside") != "1":
                elements[f"frame_{int(element.attrib['frame']):06d}", size].append((track.attrib["label"], element))
    tags = {element.tag for image_elements in elements.values() for _, element in image_elements}
    has_only_boxes = tags.intersection(AREA_TAGS) == {"box"}
    images = []
    for (name, size), image_elements in elements.items():
        image_elements.sort(key=lambda item: int(item[1].get("z_order", 0)))
        shapes = [
            _parse_shape(None if has_only_boxes else class_name, element)
            for class_name, element in image_elements
            if element.tag in AREA_TAGS
        ]
        if shapes:
            images.append(ImageShapes((name,), size, shapes))
    class_names = [element.text or "" for element in root.iterfind("meta//labels/label/name")]
    return ShapeExport(images, class_names, skipped_types=frozenset(tags.difference(AREA_TAGS)))


def _parse_shape(class_name: str | None, element: Element) -> Shape:
    def parse_floats(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    angle_deg = float(element.get("rotation", 0))
    if element.tag == "mask":
        left, top, height, width = map(int, parse_floats("left", "top", "height", "width"))
        patch_size = parse_size(height, width)
        run_lengths = parse_run_lengths(element.attrib["rle"].split(","), patch_size)
        return Shape(class_name, _draw_mask, (patch_size, run_lengths, left, top))
    if element.tag == "ellipse":
        points = create_ellipse(parse_floats("cx", "cy"), parse_floats("rx", "ry"), angle_deg)
    elif element.tag == "box":
        corners = create_rectangle(*parse_floats("xtl", "ytl", "xbr", "ybr"))
        points = rotate_points(corners, np.mean(corners, 0), angle_deg)
    else:
        points = parse_points(element.attrib["points"].replace(";", ",").split(","))
    return Shape(class_name, draw_polygon, (points,))


def _draw_mask(size: Size, patch_size: Size, run_lengths: list[int], left: int, top: int) -> np.ndarray:
    return paste_mask(size, expand_run_lengths(patch_size, run_lengths), left, top)
