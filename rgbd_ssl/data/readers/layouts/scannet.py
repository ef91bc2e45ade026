"""ScanNet, as its Python and C++ readers export it, and its 25k-frame subset."""

import posixpath
import re
from functools import cache, partial

from rgbd_ssl.data.decoders.calibration import parse_intrinsics, read_intrinsics
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.files import read_text
from rgbd_ssl.geometry.cameras import crop_intrinsics

CAMERA_FILES = ("intrinsic_color.txt", "intrinsics_color.txt")
INFO_FILE = "_info.txt"
SENSOR_SIZES = ((968, 1296), (480, 640))
LABEL_DIRECTORIES = ("label-filt", "label")
"""From `*_2d-label-filt.zip` and `*_2d-label.zip`, in order of preference."""


def _get_frame_index(path: str) -> str:
    """Equal for `frame-000012.color.jpg`, `000012.jpg` and `12.png`."""
    return "".join(re.findall(r"[0-9]+", posixpath.basename(path))[-1:]).lstrip("0")


def _list_labels(tree: DirectoryIndex, colour_directory: str) -> dict[str, str]:
    """A scene's label files by frame number. Its colour files are in the scene's directory or one level below."""
    scenes = (colour_directory, posixpath.dirname(colour_directory))
    candidates = (tree.get_paths_by_stem(join_path(scene, name)) for scene in scenes for name in LABEL_DIRECTORIES)
    return {_get_frame_index(path): path for path in next(filter(None, candidates), {}).values()}


class ScanNetDataset(FileDataset):
    layout = "ScanNet"
    layout_unit = "mm"
    ignore_label = 0

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return any(tree.find_directories_with(name) for name in (*CAMERA_FILES, INFO_FILE))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs, unpaired = super().find_pairs(tree)
        list_labels = cache(partial(_list_labels, tree))
        for index, pair in enumerate(pairs):
            if labels := list_labels(posixpath.dirname(pair.colour)):
                pairs[index] = pair._replace(labels=labels.get(_get_frame_index(pair.colour), ""))
        label_paths = {pair.labels for pair in pairs}
        return pairs, [path for path in unpaired if path not in label_paths]

    def find_cameras(self, tree: DirectoryIndex) -> None:
        for name in CAMERA_FILES:
            for directory in tree.find_directories_with(name):
                scene = posixpath.dirname(directory) if posixpath.basename(directory) == "intrinsic" else directory
                self.cameras.intrinsics[scene] = read_intrinsics(self.root / directory / name)
        for directory in tree.find_directories_with(INFO_FILE):
            path = self.root / directory / INFO_FILE
            for matrix in re.findall(r"m_calibrationColorIntrinsic *=(.*)", read_text(path)):
                self.cameras.intrinsics[directory] = parse_intrinsics(matrix, path)

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        if frame.intrinsics is not None:
            # Exports often downscale the images but keep the intrinsics of the sensor's resolution.
            centre_x = float(frame.intrinsics[0, 2])
            size = min((frame.size, *SENSOR_SIZES), key=lambda size: round(abs(size[1] / 2 / centre_x - 1) * 5))
            frame.intrinsics = crop_intrinsics(frame.intrinsics, (0, 0, *size), frame.size)
        return frame
