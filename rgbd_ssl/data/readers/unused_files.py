"""Counting the files below a dataset that no frame uses."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Set

from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path

_METADATA_PATH = re.compile(
    r"(?:^|/)(?:"
    r"(?:classes|labelmap|rgb|depth|_info|calib_cam_to_cam|intrinsics?_color)\.txt"
    r"|(?:\w+_)?(?:train|training|val|valid|validation|dev|test|testing)\.txt"
    r"|(?:splits|ImageSets|intrinsics)/[^/]+\.txt"
    r"|(?:rgbd-ssl|scenes|models_info|scene_camera\w*|scene_gt(?!_coco)\w*)\.json"
    r"|allsplit\.mat|metadata_camera_parameters\.csv"
    r")$",
    re.IGNORECASE,
)
"""Files that the layouts, the splits and the class list read."""


def count_unused_files(tree: DirectoryIndex, used_paths: Set[str]) -> dict[str, int]:
    """File counts by suffix, in descending order. `used_paths` are relative to the tree's root."""
    unused = [path for path in tree.iter_paths() if path not in used_paths]
    for directory, names in tree.others.items():
        paths = (join_path(directory, name) for name in names)
        unused += (path for path in paths if path not in used_paths and not _METADATA_PATH.search(path))
    return count_by_type(unused)


def count_by_type(paths: Iterable[str]) -> dict[str, int]:
    return _sort_counts(Counter(os.path.splitext(path)[1].lower() or "without suffix" for path in paths))


def subtract_used_files(counts: dict[str, int], used_paths: Iterable[str]) -> dict[str, int]:
    """Update the result of `count_unused_files` for files that are used after all."""
    used_counts = count_by_type(path for path in used_paths if not _METADATA_PATH.search(path))
    return _sort_counts(Counter(counts) - Counter(used_counts))


def _sort_counts(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
