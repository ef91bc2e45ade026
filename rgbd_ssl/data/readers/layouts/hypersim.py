"""Hypersim: tone-mapped previews, and HDF5 files of distances along each ray."""

from pathlib import Path

import numpy as np

from rgbd_ssl.data.decoders.hypersim_cameras import (
    CAMERAS_FILE,
    convert_ray_lengths,
    fit_intrinsics,
    read_scene_cameras,
)
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, pair_by_stem

GEOMETRY_SUFFIX = "_geometry_hdf5"


def _get_paths_by_frame(tree: DirectoryIndex, directory: str, suffix: str) -> dict[str, str]:
    return {
        stem.removesuffix(suffix): path
        for stem, path in tree.get_paths_by_stem(directory).items()
        if stem.endswith(suffix)
    }


class HypersimDataset(FileDataset):
    layout = "Hypersim"
    layout_unit = "m"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.camera_from_uv: dict[str, np.ndarray] = {}
        """The (3, 3) matrix from normalised image coordinates to camera rays, by recording."""

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return any(directory.endswith(GEOMETRY_SUFFIX) for directory in tree.media)

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs: list[Pair] = []
        files: list[str] = []
        scene_names: dict[str, str] = {}
        for camera in (
            directory.removesuffix(GEOMETRY_SUFFIX) for directory in tree.media if directory.endswith(GEOMETRY_SUFFIX)
        ):
            previews = f"{camera}_final_preview"
            colours = _get_paths_by_frame(tree, previews, ".color") | _get_paths_by_frame(tree, previews, ".tonemap")
            depths = _get_paths_by_frame(tree, camera + GEOMETRY_SUFFIX, ".depth_meters")
            files += [*colours.values(), *depths.values()]
            scene = camera.rpartition("images/")[0].rstrip("/")
            pairs += (pair._replace(recording=scene) for pair in pair_by_stem(colours, depths, camera))
            if depths:
                scene_names[scene] = (self.root / camera).parents[1].name
        if pairs:
            directory = self.root / next(iter(tree.find_directories_with(CAMERAS_FILE)), "")
            cameras = read_scene_cameras(directory, scene_names.values())
            self.camera_from_uv = {scene: cameras[name] for scene, name in scene_names.items()}
        return pairs, find_unpaired(files, pairs)

    def read_metres(self, index: int) -> np.ndarray:
        return convert_ray_lengths(super().read_metres(index), self.camera_from_uv[self.get_recording(index)])

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        frame.intrinsics = fit_intrinsics(self.camera_from_uv[frame.recording], *frame.size)
        return frame

    def get_fingerprint(self, index: int) -> str:
        return f"{super().get_fingerprint(index)} {self.camera_from_uv[self.get_recording(index)].tolist()}"
