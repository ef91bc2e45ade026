"""Pairing of colour and depth files by name or timestamp, never by sort order."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.names import is_disparity_name, match_camera, strip_colour_affix
from rgbd_ssl.data.readers.roles import MediaFile, classify_files, group_directories
from rgbd_ssl.data.readers.timestamps import match_mutual_nearest, parse_timestamps
from rgbd_ssl.errors import InputError

MAX_TIME_GAP_S = 0.02

FilesByKey = dict[str, MediaFile]
"""Files by the key of their frame."""


class NoPairsError(InputError):
    """A directory contains no colour image with a matching depth file."""


class Pair(NamedTuple):
    """The files of one frame, relative to the dataset's root. `labels` is empty if the frame has none."""

    id: str
    colour: str
    depth: str
    labels: str = ""
    recording: str = ""


def pair_by_name(tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
    """Return the pairs and the unpaired files."""
    pairs: list[Pair] = []
    unpaired: list[str] = []
    for directories in group_directories(tree):
        files = classify_files(tree, directories)
        candidates = _exclude_disparity(files)
        colours, depths, labels = (group_by_camera(candidates, role, tree) for role in ("colour", "depth", "labels"))
        first_index = len(pairs)
        for camera in sorted(colours, key=len, reverse=True):
            camera_depths = depths.get(match_camera(camera, colours, depths), {})
            camera_labels = labels.get(match_camera(camera, colours, labels), {})
            for colour, depth in _match_files(colours[camera], camera_depths):
                group = colour.directory.group
                recording = join_path(group, camera) if camera and len(colours) > 1 else group
                label = camera_labels.get(colour.key) or camera_labels.get(depth.key)
                frame_id = join_path(recording, strip_colour_affix(colour.stem))
                pairs.append(Pair(frame_id, colour.path, depth.path, label.path if label else "", recording))
        unpaired += find_unpaired([file.path for file in files], pairs[first_index:])
    return pairs, sorted(unpaired)


def pair_by_stem(colours: dict[str, str], depths: dict[str, str], recording: str) -> list[Pair]:
    """`colours` and `depths` map file stems to paths."""
    common_stems = [stem for stem in colours if stem in depths]
    return [Pair(join_path(recording, stem), colours[stem], depths[stem], "", recording) for stem in common_stems]


def group_by_camera(files: list[MediaFile], role: str, tree: DirectoryIndex) -> dict[str, FilesByKey]:
    """The files of `role` by camera and frame. Of several candidates, the one with the highest priority is kept."""
    by_camera: dict[str, FilesByKey] = {}
    ties: dict[tuple[str, str], MediaFile] = {}
    for file in files:
        if file.role != role:
            continue
        by_key = by_camera.setdefault(file.directory.remainder, {})
        existing = by_key.setdefault(file.key, file)
        if file.priority > existing.priority:
            by_key[file.key] = file
            ties.pop((file.directory.remainder, file.key), None)
        elif existing is not file and file.priority == existing.priority:
            ties[file.directory.remainder, file.key] = file
    for (camera, key), file in ties.items():
        existing = by_camera[camera].pop(key)
        if role != "labels":  # Pretraining needs no labels, so ambiguous ones are only reported as unpaired.
            raise InputError(
                f"In {tree.root}, both {existing.path} and {file.path} could be one frame's {role}. "
                "Move one of them out of the dataset, or list the pairs in a CSV file with the columns rgb and depth."
            )
    return by_camera


def match_times(colours: Mapping[str, float], depths: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """Yield the keys of mutual nearest neighbours in time (seconds) that are at most `MAX_TIME_GAP_S` apart."""
    colour_keys = list(colours)
    depth_keys = list(depths)
    indices = match_mutual_nearest(np.array(list(colours.values())), np.array(list(depths.values())))
    for colour_index, depth_index in zip(*indices, strict=True):
        if abs(colours[colour_keys[colour_index]] - depths[depth_keys[depth_index]]) <= MAX_TIME_GAP_S:
            yield colour_keys[colour_index], depth_keys[depth_index]


def find_unpaired(paths: Iterable[str], pairs: Iterable[Pair]) -> list[str]:
    return sorted(set(paths).difference(path for pair in pairs for path in (pair.colour, pair.depth, pair.labels)))


def _exclude_disparity(files: list[MediaFile]) -> list[MediaFile]:
    """Files named disparity are a scene's depth only if it has no other."""
    if all(is_disparity_name(file.path) for file in files if file.role == "depth"):
        return files
    return [file for file in files if file.role != "depth" or not is_disparity_name(file.path)]


def _match_files(colours: FilesByKey, depths: FilesByKey) -> Iterator[tuple[MediaFile, MediaFile]]:
    """Yield (colour, depth), and remove the matched files from both arguments."""
    is_single_frame = len(colours) == len(depths) == 1
    all_keys = (list(colours), list(depths))
    for key in [key for key in colours if key in depths]:
        yield colours.pop(key), depths.pop(key)
    for key in [key for key in colours if "left" in key]:
        depth_key = " ".join(word for word in key.split() if word != "left")
        if depth_key in depths:
            yield colours.pop(key), depths.pop(depth_key)
    if is_single_frame and colours and not re.search(r"\d", "".join([*colours, *depths])):
        (colour_key,) = colours
        if match_camera(colour_key, colours, depths) in depths:
            yield colours.popitem()[1], depths.popitem()[1]
    if not colours or not depths:
        return
    # All names show whether the numbers are times or a counter.
    colour_times, depth_times = (
        {camera: {key: times[key] for key in times if key in files} for camera, times in parse_timestamps(keys).items()}
        for keys, files in zip(all_keys, (colours, depths), strict=True)
    )
    for camera, times in colour_times.items():
        for key, depth_key in match_times(times, depth_times.get(camera, {})):
            yield colours.pop(key), depths.pop(depth_key)
