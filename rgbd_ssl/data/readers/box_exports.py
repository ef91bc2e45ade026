"""3D boxes from point cloud labelling tools, moved into the camera frame."""

import posixpath
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from rgbd_ssl.data.annotations import Annotations, FrameBoxes, derive_annotations
from rgbd_ssl.data.decoders.exports.cloud_boxes import (
    LABEL_CLOUD,
    LABEL_CLOUD_CONFIG,
    CloudBox,
    detect_tool,
    read_cloud_boxes,
    read_extrinsic,
    read_label_cloud_format,
)
from rgbd_ssl.data.decoders.units import subsample_indices
from rgbd_ssl.data.frame import Frame, FrameDataset, Subset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.data.readers.box_agreement import verify_depth_unit
from rgbd_ssl.data.readers.directory_index import get_stem, iter_ancestors, join_path
from rgbd_ssl.data.readers.export_names import FrameMatcher
from rgbd_ssl.data.readers.export_search import ExportSearch
from rgbd_ssl.data.readers.labelled_dataset import ExportReport
from rgbd_ssl.data.readers.layouts.box_list import parse_boxes, parse_category
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.files import contains_words
from rgbd_ssl.geometry.boxes import Boxes, project_bounds

CLOUD_AXES = {
    "x right, y down, z forward": np.eye(3),
    "x right, y up, z backward": np.diag([1.0, -1, -1]),
    "x forward, y left, z up": np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]),
    "x right, y forward, z up": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
}
"""The rotation from the cloud to the camera under the conventions of OpenCV, OpenGL, ROS and SUN RGB-D."""
CALIBRATION_DIRECTORIES = ("calib/camera", "calib/image", "calib")
MIN_FILL_FRACTION = 0.05
MIN_FILL_RATIO = 3
"""How many times better the best axes must fit than the next."""
SURFACE_MARGIN_M = 0.02


class BoxDataset(Subset):
    """All of `frames`. Those whose indices are in `boxes` are annotated."""

    def __init__(self, frames: FrameDataset, boxes: dict[int, Boxes], class_names: list[str]) -> None:
        super().__init__(frames, range(len(frames)))
        self.boxes = boxes
        has_labels = any(map(frames.has_labels, range(len(frames))))
        names = frames.info.class_names if has_labels else class_names
        self.info = replace(frames.info, class_names=names, box_class_names=class_names)

    def has_boxes(self) -> bool:
        return True

    def is_annotated(self, index: int) -> bool:
        return index in self.boxes

    def read_frame(self, index: int) -> Frame:
        return replace(self.frames.read_frame(index), boxes=self.boxes.get(index))

    def get_fingerprint(self, index: int) -> str:
        boxes = self.boxes.get(index)
        fields = "" if boxes is None else repr([tensor.tolist() for tensor in vars(boxes).values()])
        return self.frames.get_fingerprint(index) + fields

    def get_annotations(self) -> Annotations:
        def read_frame_boxes(offset: int) -> FrameBoxes:
            frame = self.frames.read_frame(indices[offset])
            return FrameBoxes(frame.size, frame.resolve_intrinsics(), self.boxes[indices[offset]])

        indices = sorted(self.boxes)
        frame_boxes = [FrameBoxes((1, 1), torch.eye(3), self.boxes[indices[0]][:0])] * len(self)
        for index, result in zip(indices, read_in_parallel(read_frame_boxes, len(indices)), strict=True):
            if not isinstance(result, UnreadableFileError):
                frame_boxes[index] = result
        return derive_annotations("boxes", self.info.box_class_names, frame_boxes)


def attach_boxes(frames: FrameDataset, matcher: FrameMatcher, report: ExportReport) -> BoxDataset | None:
    """`frames` with their boxes, or None if no label file is named after any of them."""
    search = matcher.search
    matches: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    cloud_boxes: dict[str, list[CloudBox]] = {}
    paths_by_index: dict[int, str] = {}
    for (directory, tool), paths in _find_label_files(search).items():
        indices = [matcher.find_frame(path, [get_stem(posixpath.basename(path))]) for path in paths]
        is_related = [
            report.record_matches(path, [[path]], [index]) for path, index in zip(paths, indices, strict=True)
        ]
        if not any(is_related):
            continue
        report.used_paths.add(join_path(directory, LABEL_CLOUD_CONFIG))
        boxes_by_file = read_cloud_boxes([search.root / path for path in paths], tool)
        for path, index in zip(paths, indices, strict=True):
            cloud_boxes[path] = boxes_by_file[search.root / path]
            if index is not None:
                require(
                    paths_by_index.setdefault(index, path) == path,
                    f"In {search.root}, both {paths_by_index[index]} and {path} hold the 3D boxes of frame "
                    f"{frames.get_frame_id(index)}. Move one of them out of that directory.",
                )
                matches[directory, tool][index] = path
    if not matches:
        return None
    class_names = sorted(
        {parse_category(box.class_name, search.root / path) for path, boxes in cloud_boxes.items() for box in boxes}
    )
    boxes: dict[int, Boxes] = {}
    for (directory, tool), frame_paths in matches.items():
        candidates = {
            name: {
                index: _convert_boxes(cloud_boxes[path], extrinsic, class_names, str(search.root / path))
                for index, path in frame_paths.items()
            }
            for name, extrinsic in (_read_extrinsics(search, directory, report) or CLOUD_AXES).items()
        }
        name = next(iter(candidates))
        if len(candidates) > 1:
            description = f"{tool} boxes in {search.root / directory}"
            name = _select_by_depth(frames, candidates, description)
            report.notes.append(f"The {description} are assumed to use {name}, which fits the depth.")
        boxes |= candidates[name]
    dataset = BoxDataset(frames, boxes, class_names)
    verify_depth_unit(dataset, [index for index in sorted(boxes) if len(boxes[index])])
    return dataset


def _find_label_files(search: ExportSearch) -> dict[tuple[str, str], list[str]]:
    """Paths by directory and tool. A file without boxes is left out, since viewing a frame may save one."""
    paths = defaultdict(list)
    for path in search.find_files(".json", detect_tool):
        paths[posixpath.dirname(path), detect_tool(search.root / path) or ""].append(path)
    for directory, names in search.file_names.items():
        if LABEL_CLOUD_CONFIG in names and str(read_label_cloud_format(search.root / directory)).startswith("kitti"):
            text_paths = (join_path(directory, name) for name in names if name.endswith(".txt"))
            paths[directory, LABEL_CLOUD] = [path for path in text_paths if (search.root / path).stat().st_size]
    return {key: tool_paths for key, tool_paths in paths.items() if tool_paths}


def _read_extrinsics(search: ExportSearch, label_directory: str, report: ExportReport) -> dict[str, np.ndarray]:
    """Each camera's (4, 4) transform from the cloud, by path, in the nearest calibration directory."""
    for parent in iter_ancestors(label_directory):
        for directory in (join_path(parent, name) for name in CALIBRATION_DIRECTORIES):
            paths = [join_path(directory, name) for name in search.file_names.get(directory, ())]
            paths = [path for path in paths if contains_words(search.root / path, '"extrinsic"')]
            if paths:
                report.used_paths.update(paths)
                return {path: read_extrinsic(search.root / path) for path in paths}
    return {}


def _convert_boxes(boxes: list[CloudBox], extrinsic: np.ndarray, class_names: list[str], location: str) -> Boxes:
    """Also reorders each box's axes so that y is the one that points down in the cloud, as the detector expects."""
    rotation = extrinsic[:3, :3]
    translation = extrinsic[:3, 3] if extrinsic.shape[1] == 4 else 0
    vertical_axis = int(np.abs(rotation[1]).argmax())
    forward = np.eye(3)[int(vertical_axis == 0)]
    down = np.eye(3)[vertical_axis] * np.sign(rotation[1, vertical_axis])
    axes = np.stack([forward, down, np.cross(forward, down)], axis=1)
    entries = [
        {
            "category": box.class_name,
            "center": (rotation @ box.centre + translation).tolist(),
            "size": (box.size @ np.abs(axes)).tolist(),
            "R": (rotation @ box.rotation @ axes).tolist(),
        }
        for box in boxes
    ]
    return parse_boxes(entries, class_names, location)


def _select_by_depth(frames: FrameDataset, candidates: dict[str, dict[int, Boxes]], description: str) -> str:
    """The name of the only candidate whose boxes contain the depth that they cover in the image."""
    indices = list(next(iter(candidates.values())))
    fractions: defaultdict[str, list[float]] = defaultdict(list)
    for offset in subsample_indices(len(indices)):
        with suppress(UnreadableFileError):
            frame = frames.read_frame(indices[offset])
            for name, boxes in candidates.items():
                fractions[name] += _measure_fill_fractions(frame, boxes[indices[offset]])
    scores = {name: float(np.mean(fractions[name] or 0)) for name in candidates}
    best, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    require(
        scores[best] >= max(MIN_FILL_FRACTION, MIN_FILL_RATIO * scores[second]),
        f"The {description} are in an unknown coordinate frame: the depth fills {scores[best]:.0%} of them with "
        f"{best}, and {scores[second]:.0%} with {second}. Check the depth unit and the intrinsics, or state the "
        'cloud\'s row-major 4×4 transform to the camera as "extrinsic" in calib/camera/NAME.json.',
    )
    return best


def _measure_fill_fractions(frame: Frame, boxes: Boxes) -> list[float]:
    """For each box, the fraction of the valid depth within its projected bounds that lies inside it."""
    intrinsics = frame.resolve_intrinsics()
    rows, columns = torch.nonzero(frame.depth[0, ::2, ::2], as_tuple=True)
    pixels = torch.stack([2 * columns, 2 * rows, torch.ones_like(rows)], dim=1).float()
    points = pixels @ intrinsics.inverse().T * frame.depth[0, 2 * rows, 2 * columns, None]
    fractions = []
    for index, bounds in enumerate(project_bounds(boxes.corners(), intrinsics)):
        is_covered = ((pixels[:, :2] >= bounds[:2]) & (pixels[:, :2] <= bounds[2:])).all(1)
        offsets = (points[is_covered] - boxes.centres[index]) @ boxes.rotations[index]
        is_inside = (offsets.abs() <= boxes.sizes[index] / 2 + SURFACE_MARGIN_M).all(1)
        fractions.append(float(is_inside.sum()) / max(1, len(is_inside)))
    return fractions
