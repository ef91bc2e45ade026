"""Reading and writing Omni3D's annotation JSON."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgbd_ssl.data.annotations import IMAGE_DTYPE, NO_CATEGORY, OBJECT_DTYPE, AnnotatedDataset, Annotations
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import read_json
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.geometry.boxes import project_bounds

FORMAT_VERSION = 1
"""The version of this package's extension to the format: `depth_path` and `depth_scale` in each image."""
VERSION_KEY = "rgbd_ssl_format"
INDOOR_DATASETS = ("SUNRGBD", "Hypersim", "ARKitScenes")
INDOOR_CATEGORIES = frozenset((
    "bicycle", "books", "bottle", "chair", "cup", "laptop", "shoes", "towel", "blinds", "window", "lamp", "shelves",
    "mirror", "sink", "cabinet", "bathtub", "door", "toilet", "desk", "box", "bookcase", "picture", "table", "counter",
    "bed", "night stand", "pillow", "sofa", "television", "floor mat", "curtain", "clothes", "stationery",
    "refrigerator", "bin", "stove", "oven", "machine",
))  # fmt: skip
OFFICIAL_CATEGORIES = {
    "SUNRGBD": INDOOR_CATEGORIES,
    "Hypersim": INDOOR_CATEGORIES - {"bicycle", "bottle", "cup", "laptop", "shoes", "bin", "stove", "oven", "machine"},
    "ARKitScenes": frozenset((
        "table", "bed", "sofa", "television", "refrigerator", "chair", "oven", "machine", "stove", "shelves", "sink",
        "cabinet", "bathtub", "toilet",
    )),
    "Objectron": frozenset(("bicycle", "books", "bottle", "camera", "cereal box", "chair", "cup", "laptop", "shoes")),
    "KITTI": frozenset(("pedestrian", "car", "cyclist", "van", "truck")),
    "nuScenes": frozenset((
        "pedestrian", "car", "truck", "traffic cone", "barrier", "motorcycle", "bicycle", "bus", "trailer",
    )),
}  # fmt: skip
"""The categories that Omni3D's metric averages per dataset (its `get_omni3d_categories`). The files list more."""
IGNORED_NAMES = ("dontcare", "ignore", "void")
MAX_DEPTH = 1e8
MAX_DEPTH_ERROR = 0.5


@contextmanager
def translate_field_errors(source: object, expected: str) -> Iterator[None]:
    """Raise a missing or malformed field of `source` as an `InputError` that describes the `expected` format."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a wrong value ({get_first_line(error)})"
        raise InputError(f"{source} {cause}. It must be {expected}.") from error


def read_omni3d(paths: Sequence[Path]) -> tuple[Annotations, list[dict[str, Any]]]:
    """The merged annotations of all `paths`, and each image's JSON entry."""
    datasets: list[AnnotatedDataset] = []
    entries: list[dict[str, Any]] = []
    images = []
    objects = []
    for path in paths:
        with translate_field_errors(path, "Omni3D JSON, with images, categories and annotations"):
            content = read_json(path, _pack_annotation)
            check_format_version(content.get(VERSION_KEY, FORMAT_VERSION), FORMAT_VERSION, path)
            rows = [
                (entry["id"], len(datasets), (entry["height"], entry["width"]), _parse_camera_matrix(entry["K"]))
                for entry in content["images"]
            ]
            images.append(np.array(rows, IMAGE_DTYPE))
            datasets.append(_parse_dataset(content, path))
            objects.append(_parse_objects(content, datasets[-1], len(entries), path))
            entries += content["images"]
    annotations = Annotations(datasets, np.concatenate(images), np.concatenate(objects))

    sources = " and ".join(map(str, paths))
    image_ids, id_counts = np.unique(annotations.images["id"], return_counts=True)
    if len(image_ids) < len(entries):
        raise InputError(f"Image ids repeat in {sources}, such as {image_ids[id_counts.argmax()]}. Make them unique.")
    categories = {item for dataset in datasets for item in dataset.categories.items()}
    if not len(categories) == len(annotations.categories) == len({name for _, name in categories}):
        first, second = next((a, b) for a, b in combinations(sorted(categories), 2) if a[0] == b[0] or a[1] == b[1])
        raise InputError(
            f"Category ids and names do not match one to one in {sources}, got {first} and {second}. "
            "Give each name one id."
        )
    return annotations, entries


def _parse_camera_matrix(rows: Any) -> np.ndarray:
    matrix = np.array(rows, float).reshape(3, 3)
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        raise ValueError(f"K is {rows}")
    return matrix


def _parse_dataset(content: dict[str, Any], path: Path) -> AnnotatedDataset:
    info = content.get("info") or {}
    name = str((info[0] if isinstance(info, list) else info).get("name") or path.stem)
    names = {int(category["id"]): str(category["name"]) for category in content["categories"]}
    # The official names are "KITTI_test" and the like; "KITTI-360" is another dataset.
    scored_names = OFFICIAL_CATEGORIES.get(re.split("[ _]", name)[0], set(names.values())) - set(IGNORED_NAMES)
    return AnnotatedDataset(
        name, {category_id: category for category_id, category in names.items() if category in scored_names}
    )


def _pack_annotation(entry: dict[str, Any]) -> Any:
    """JSON object hook: pack an annotation as an `OBJECT_DTYPE` row, in a tenth of the memory, or drop it as None."""
    if "image_id" not in entry:
        return entry
    projected = entry["bbox2D_proj"]
    truncated = entry.get("bbox2D_trunc", [-1] * 4)
    tight = entry.get("bbox2D_tight", [-1] * 4)
    bounds = truncated if any(coordinate != -1 for coordinate in truncated) else projected
    is_unreliable = (
        entry.get("behind_camera", False)
        or not entry.get("valid3D", True)
        or min(entry["dimensions"]) <= 0
        or entry["center_cam"][2] > MAX_DEPTH
        or 0 in (entry.get("lidar_pts"), entry.get("segmentation_pts"))
        or entry.get("depth_error", -1) > MAX_DEPTH_ERROR
    )
    if bounds is projected and projected[0] == -1:
        # Omni3D's height thresholds never use the tight box, so the object is always ignored.
        bounds = tight
        is_unreliable = True
        if tight[0] == -1:
            return None
    category = NO_CATEGORY if entry.get("category_name") in IGNORED_NAMES else entry["category_id"]
    geometry = (entry["center_cam"], entry["dimensions"][::-1], entry["R_cam"], entry["bbox3D_cam"])
    truncation = entry.get("truncation", -1)
    visibility = entry.get("visibility", -1)
    row = (entry["image_id"], category, *geometry, bounds, truncation, visibility, is_unreliable)
    return np.array(row, OBJECT_DTYPE).tobytes()


def _parse_objects(content: dict[str, Any], dataset: AnnotatedDataset, first_row: int, path: Path) -> np.ndarray:
    objects = np.frombuffer(b"".join(filter(None, content["annotations"])), OBJECT_DTYPE)
    objects = objects[np.isin(objects["category"], [NO_CATEGORY, *dataset.categories])]
    rows = {entry["id"]: row for row, entry in enumerate(content["images"], start=first_row)}
    unknown_ids = set(objects["image"].tolist()) - rows.keys()
    require(
        not unknown_ids, f"{path} annotates image {min(unknown_ids, default=0)}, which it does not list. Add the image."
    )
    objects["image"] = [rows[image_id] for image_id in objects["image"].tolist()]
    objects["unreliable"] |= ~np.isfinite(objects["corners"]).all((1, 2))
    return objects[objects["image"].argsort(kind="stable")]


def encode_omni3d(annotations: Annotations, files: Sequence[dict[str, Any]], first_id: int = 0) -> dict[str, Any]:
    """The JSON's content for one dataset. `files` holds each image's `file_path` and `depth_path`."""
    (dataset,) = annotations.datasets
    objects = annotations.objects
    intrinsics = annotations.images["intrinsics"][objects["image"]]
    projected = project_bounds(torch.from_numpy(objects["corners"].copy()), torch.from_numpy(intrinsics)).tolist()
    images = [
        {
            "id": first_id + row,
            "dataset_id": 0,
            "height": int(image["size"][0]),
            "width": int(image["size"][1]),
            "K": image["intrinsics"].tolist(),
            "src_90_rotate": 0,
            "src_flagged": False,
            **files[row],
        }
        for row, image in enumerate(annotations.images)
    ]
    entries = [
        {
            "id": row + 1,
            "image_id": first_id + int(record["image"]),
            "dataset_id": 0,
            "category_id": int(record["category"]),
            "category_name": dataset.categories[int(record["category"])],
            "valid3D": True,
            "behind_camera": bool(record["unreliable"]),
            "bbox2D_tight": [-1] * 4,
            "bbox2D_proj": projected[row],
            "bbox2D_trunc": record["bounds"].tolist(),
            "center_cam": record["centre"].tolist(),
            "dimensions": record["size"][::-1].tolist(),
            "R_cam": record["rotation"].tolist(),
            "bbox3D_cam": record["corners"].tolist(),
            "visibility": float(record["visibility"]),
            "truncation": float(record["truncation"]),
            "segmentation_pts": -1,
            "lidar_pts": -1,
            "depth_error": -1,
        }
        for row, record in enumerate(objects)
    ]
    return {
        VERSION_KEY: FORMAT_VERSION,
        "info": {"id": 0, "source": "rgbd-ssl", "name": dataset.name, "split": "", "version": "", "url": ""},
        "images": images,
        "categories": [{"id": key, "name": name, "supercategory": ""} for key, name in dataset.categories.items()],
        "annotations": entries,
    }
