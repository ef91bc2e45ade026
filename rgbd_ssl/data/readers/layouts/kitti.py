"""KITTI depth: annotated drives paired with raw drives, and the depth_selection directories."""

import posixpath
import re

from torch import Tensor

from rgbd_ssl.data.decoders.calibration import parse_intrinsics, read_intrinsics
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, pair_by_stem
from rgbd_ssl.files import read_text

_DRIVE_DEPTH = re.compile(r"(.*?)/?proj_depth/(groundtruth|velodyne_raw)/(image_0[23])")
_DRIVE_COLOUR = re.compile(r"(.*?)/?(image_0[23])/data")
_SELECTION_DEPTHS = ("groundtruth_depth", "velodyne_raw")


def _find_selections(tree: DirectoryIndex) -> list[str]:
    parents = (posixpath.dirname(directory) for directory in tree.media if posixpath.basename(directory) == "image")
    return [
        selection
        for selection in parents
        if any(join_path(selection, name) in tree.media for name in _SELECTION_DEPTHS)
    ]


class KittiDataset(FileDataset):
    """Uses the accumulated ground truth where it exists, and otherwise the single scan."""

    layout = "KITTI"
    layout_unit = 256.0

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return any(map(_DRIVE_DEPTH.fullmatch, tree.media)) or bool(_find_selections(tree))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        colour_by_drive: dict[tuple[str, str], str] = {}
        depth_by_drive: dict[tuple[str, str], tuple[str, str]] = {}
        for directory in sorted(tree.media):
            if match := _DRIVE_COLOUR.fullmatch(directory):
                colour_by_drive[posixpath.basename(match[1]), match[2]] = directory
            elif match := _DRIVE_DEPTH.fullmatch(directory):
                depth_by_drive.setdefault((posixpath.basename(match[1]), match[3]), (match[1], directory))
        pairs: list[Pair] = []
        files: list[str] = []
        for (name, camera), (drive, directory) in depth_by_drive.items():
            depths = tree.get_paths_by_stem(directory)
            colours = tree.get_paths_by_stem(colour_by_drive[name, camera]) if (name, camera) in colour_by_drive else {}
            files += depths.values()
            drive_pairs = pair_by_stem(colours, depths, join_path(drive, camera))
            pairs += (pair._replace(recording=drive) for pair in drive_pairs)
        for selection in _find_selections(tree):
            depth_name = next(name for name in _SELECTION_DEPTHS if join_path(selection, name) in tree.media)
            depths = {
                stem.replace(depth_name, "image"): path
                for stem, path in tree.get_paths_by_stem(join_path(selection, depth_name)).items()
            }
            files += depths.values()
            for pair in pair_by_stem(tree.get_paths_by_stem(join_path(selection, "image")), depths, selection):
                drive, separator, _ = pair.id.partition("_sync_")
                pairs.append(pair._replace(recording=drive if separator else selection))
        for date_directory in tree.find_directories_with("calib_cam_to_cam.txt"):
            path = self.root / date_directory / "calib_cam_to_cam.txt"
            for camera_id, matrix in re.findall(r"P_rect_(0[23]):(.*)", read_text(path)):
                colour_directories = (
                    directory
                    for (_, camera), directory in colour_by_drive.items()
                    if camera[-2:] == camera_id and directory.startswith(date_directory)
                )
                self.cameras.intrinsics |= dict.fromkeys(colour_directories, parse_intrinsics(matrix, path))
        return pairs, find_unpaired(files, pairs)

    def get_intrinsics(self, pair: Pair) -> Tensor | None:
        colour = self.root / pair.colour
        intrinsics_path = colour.parent.parent / "intrinsics" / f"{colour.stem}.txt"
        return read_intrinsics(intrinsics_path) if intrinsics_path.is_file() else super().get_intrinsics(pair)
