"""Omni3D's indoor sets with depth, built from the SUN RGB-D, Hypersim and ARKitScenes downloads."""

import json
import os
import posixpath
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.depth import align_to_colour, read_depth
from rgbd_ssl.data.decoders.hypersim_cameras import convert_ray_lengths, read_scene_cameras
from rgbd_ssl.data.decoders.omni3d import FORMAT_VERSION, INDOOR_DATASETS, VERSION_KEY, translate_field_errors
from rgbd_ssl.data.decoders.units import SENSOR_HOLE
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.files import read_json, write_atomically, write_text

OUTPUT_DIRECTORY = "Omni3D_RGBD"
UNMATCHED_FILE = "unmatched.txt"
DEPTH_DIRECTORY = "depth_v2"
"""Renamed whenever the conversion changes, so that resuming never reuses the files of an earlier one."""
OBSOLETE_DEPTH_DIRECTORY = "depth"
ARKIT_TIME_OFFSETS_MS = (0, -1, 1)

Entry = dict[str, Any]


def build_omni3d_depth(root: Path, arkit: Path | None = None, hypersim: Path | None = None) -> Path:
    """Write `root`/Omni3D_RGBD: the annotation files with a depth path for each image, and that depth."""
    root = root.parent if root.name == "Omni3D" else root
    sources = [path for name in INDOOR_DATASETS for path in sorted((root / "Omni3D").glob(f"{name}_*.json"))]
    require(sources, f"{root / 'Omni3D'} has no SUNRGBD, Hypersim or ARKitScenes JSON. Pass the datasets directory.")
    hypersim = hypersim or root / "hypersim"
    locators: dict[str, Callable[[Entry], str]] = {
        "SUNRGBD": partial(_locate_sun_depth, root),
        "Hypersim": partial(_convert_hypersim_depth, root, hypersim, cache(partial(_read_camera, hypersim))),
        "ARKitScenes": partial(_convert_arkit_depth, root, arkit or root / "3dod"),
    }
    output_directory = root / OUTPUT_DIRECTORY
    unmatched: list[str] = []
    for source in sources:
        with translate_field_errors(source, "one of Omni3D's own annotation files"):
            content = read_json(source)
            name = source.stem.partition("_")[0]
            errors = _add_depth(content["images"], locators[name], "sun" if name == "SUNRGBD" else "mm")
        image_count = len(content["images"])
        logger.info(f"{source.name}: {image_count - len(errors)} of {image_count} images have depth.")
        unmatched += errors
        write_text(output_directory / source.name, json.dumps({VERSION_KEY: FORMAT_VERSION, "images": []} | content))
    write_text(output_directory / UNMATCHED_FILE, "".join(f"{line}\n" for line in unmatched))
    if unmatched:
        report_path = output_directory / UNMATCHED_FILE
        logger.info(f"{len(unmatched)} images are kept without depth; {report_path} lists the errors. The first:")
        logger.info(unmatched[0])
    obsolete_directory = output_directory / OBSOLETE_DEPTH_DIRECTORY
    if obsolete_directory.is_dir():
        logger.info(f"{obsolete_directory} is from an earlier conversion and is not reused. Delete it.")
    return output_directory


def _add_depth(entries: list[Entry], locate_depth: Callable[[Entry], str], unit: str) -> list[str]:
    """Set each entry's `depth_path` and `depth_scale`. Return one error line per entry without depth."""
    errors = []
    results = read_in_parallel(lambda row: locate_depth(entries[row]), len(entries))
    for entry, result in zip(entries, results, strict=True):
        entry["depth_path"] = None if isinstance(result, UnreadableFileError) else result
        entry["depth_scale"] = unit
        if isinstance(result, UnreadableFileError):
            errors.append(f"{entry['file_path']}\t{result}")
    return errors


def _locate_sun_depth(root: Path, entry: Entry) -> str:
    """SUN RGB-D's depth file needs no conversion."""
    directory = posixpath.join(posixpath.dirname(posixpath.dirname(posixpath.normpath(entry["file_path"]))), "depth")
    files = sorted((root / directory).glob("[!.]*.png"))
    if len(files) != 1:
        raise UnreadableFileError(f"{root / directory} holds {len(files)} PNG files, expected 1.")
    return f"{directory}/{files[0].name}"


def _read_camera(source_directory: Path, scene_name: str) -> np.ndarray:
    return read_scene_cameras(source_directory, [scene_name])[scene_name]


def _convert_hypersim_depth(
    root: Path, source_directory: Path, get_camera: Callable[[str], np.ndarray], entry: Entry
) -> str:
    def read_metres() -> torch.Tensor:
        colour_path = posixpath.normpath(entry["file_path"]).partition("/")[2]
        geometry_path = colour_path.replace("_final_preview", "_geometry_hdf5")
        path = source_directory / geometry_path.replace("tonemap.jpg", "depth_meters.hdf5")
        ray_lengths = read_depth(path, "m").numpy()
        return torch.from_numpy(convert_ray_lengths(ray_lengths, get_camera(path.parents[2].name)))

    return _write_depth(root, entry, read_metres)


def _convert_arkit_depth(root: Path, source_directory: Path, entry: Entry) -> str:
    def read_metres() -> torch.Tensor:
        match = re.search(r"(\w+)/(\w+)/(\d+\.\d+)_\d+\.jpg$", posixpath.normpath(entry["file_path"]))
        if not match:
            raise UnreadableFileError(f"file_path must end in TIMESTAMP_INDEX.jpg, got {entry['file_path']}.")
        split, video, timestamp = match.groups()
        directory = source_directory / split / video / f"{video}_frames" / "lowres_depth"
        paths = (
            directory / f"{video}_{float(timestamp) + offset_ms / 1000:.3f}.png" for offset_ms in ARKIT_TIME_OFFSETS_MS
        )
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise UnreadableFileError(f"{directory} has no depth within a millisecond of {timestamp}.")
        # src_90_rotate and rot90 are both counter-clockwise. ARKitScenes' sky_direction is wrong for some videos.
        return read_depth(path, "mm").rot90(int(entry["src_90_rotate"]))

    return _write_depth(root, entry, read_metres)


def _write_depth(root: Path, entry: Entry, read_metres: Callable[[], torch.Tensor]) -> str:
    """Write upright uint16 millimetres at the sensor's resolution, and return the path relative to `root`.

    Files are written atomically, so an existing one is complete and is reused.
    """
    stem = os.path.splitext(posixpath.normpath(f"/{entry['file_path']}"))[0]
    name = f"{OUTPUT_DIRECTORY}/{DEPTH_DIRECTORY}{stem}.png"
    if not (root / name).is_file():
        depth = read_metres().contiguous()
        align_to_colour(depth, (entry["height"], entry["width"]), "Its depth")
        millimetres = (depth * 1000).round().numpy()
        with write_atomically(root / name) as temporary_path:
            stored = np.where(millimetres < SENSOR_HOLE, millimetres, 0).astype(np.uint16)
            Image.fromarray(stored).save(temporary_path, compress_level=1)
    return name
