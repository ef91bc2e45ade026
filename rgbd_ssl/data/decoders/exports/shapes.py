"""The 2D shapes that labelling tools export, and their rasterisation."""

import base64
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rgbd_ssl.data.decoders.arrays import MAX_PIXELS, InMemoryFile, read_array
from rgbd_ssl.errors import import_extra

MAX_COORDINATE_PX = 100_000
ELLIPSE_VERTEX_COUNT = 128

type Size = tuple[int, int]
"""Height and width."""
type Points = list[list[float]]
"""(N, 2) x and y."""


class Shape(NamedTuple):
    class_name: str | None
    """None for a bounding box, which does not state which of its pixels are the object's."""
    draw: Callable[..., np.ndarray]
    """Takes the image's size and `arguments`, and returns an (H, W) bool mask."""
    arguments: tuple[Any, ...]


class ImageShapes(NamedTuple):
    image_names: tuple[str, ...]
    """The names or paths that may be the image's, in order of precedence."""
    size: Size | None
    """None if the coordinates are normalised."""
    shapes: list[Shape]
    """From back to front."""


class ShapeExport(NamedTuple):
    """The content of one file."""

    images: list[ImageShapes]
    class_names: Sequence[str] = ()
    """The classes that the export declares, in its order."""
    class_file: Path | None = None
    """The file that `class_names` were read from, if it is another."""
    skipped_types: frozenset[str] = frozenset()
    """The shape types that have no area."""


def parse_size(height: Any, width: Any) -> Size:
    size = (int(height), int(width))
    if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"the size {width}×{height} is not between 1 and {MAX_PIXELS} pixels")
    return size


def parse_points(coordinates: Any) -> Points:
    points = np.asarray(coordinates, np.float64).reshape(-1, 2)
    if not (np.abs(points) <= MAX_COORDINATE_PX).all():
        raise ValueError(f"a coordinate is {np.abs(points).max()}, and the limit is {MAX_COORDINATE_PX}")
    return points.tolist()


def parse_run_lengths(run_lengths: Sequence[Any], size: Size) -> list[int]:
    lengths = list(map(int, run_lengths))
    if min(lengths, default=0) < 0 or sum(lengths) != size[0] * size[1]:
        raise ValueError(f"run lengths add up to {sum(lengths)} in a mask of {size[1]}×{size[0]} pixels")
    return lengths


def rotate_points(points: Any, pivot: Any, angle_deg: float) -> Points:
    """Rotate clockwise in the image, whose y axis points down."""
    cosine = np.cos(np.radians(angle_deg))
    sine = np.sin(np.radians(angle_deg))
    return parse_points(np.subtract(points, pivot) @ np.array([[cosine, sine], [-sine, cosine]]) + pivot)


def create_rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    return parse_points([[left, top], [right, top], [right, bottom], [left, bottom]])


def create_ellipse(centre: Any, radii: Any, angle_deg: float) -> Points:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    return rotate_points(np.stack([np.cos(angles), np.sin(angles)], 1) * radii + centre, centre, angle_deg)


def draw_polygon(size: Size, points: Points) -> np.ndarray:
    """COCO's fill rule: the pixel (0, 0) covers [0, 1]², and belongs to a polygon that contains its centre."""
    if len(points) < 3:
        return np.zeros(size, bool)
    coco_mask = import_extra("pycocotools.mask", "labels")
    return coco_mask.decode(coco_mask.frPyObjects([np.ravel(points).tolist()], *size))[..., 0].astype(bool)


def expand_run_lengths(size: Size, run_lengths: list[int]) -> np.ndarray:
    """A row-major mask from runs that alternate, starting with False."""
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(size)


def decode_base64_mask(text: str) -> np.ndarray:
    """(h, w) bool from a base64 PNG: its opaque pixels if any is transparent, and otherwise its non-zero ones."""
    pixels = np.atleast_3d(read_array(InMemoryFile("an embedded mask", base64.b64decode(text)), (), "stored"))
    has_transparency = pixels.shape[2] in (2, 4) and not pixels[..., -1].all()
    return pixels[..., -1] > 127 if has_transparency else pixels[..., :3].any(2)


def paste_mask(size: Size, patch: np.ndarray, left: int, top: int) -> np.ndarray:
    """`patch` at (`left`, `top`) in an image of `size`, cropped to it."""
    mask = np.zeros(size, bool)
    patch = patch[max(0, -top) : max(0, size[0] - top), max(0, -left) : max(0, size[1] - left)]
    mask[max(0, top) :, max(0, left) :][: patch.shape[0], : patch.shape[1]] = patch
    return mask


def rasterise_shapes(shapes: Sequence[Shape], size: Size, values: Mapping[str | None, int]) -> np.ndarray:
    """(H, W) int32 with each shape's entry in `values`, and 0 outside them. Bounding boxes are drawn first."""
    labels = np.zeros(size, np.int32)
    for shape in sorted(shapes, key=lambda shape: shape.class_name is not None):
        labels[shape.draw(size, *shape.arguments)] = values[shape.class_name]
    return labels
