"""Replica, as iMAP and NICE-SLAM render it (`results/`) and as Semantic-NeRF does (`traj_w_c.txt`)."""

import posixpath
import re

import numpy as np
import torch

from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.frame import Frame, UnitSource
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.geometry.calibration import Size, has_same_aspect

NICE_SLAM_SIZE = (680, 1200)
NICE_SLAM_UNITS_PER_METRE = 6553.5
TRAJECTORY_FILE = "traj_w_c.txt"
_NICE_SLAM_DEPTH = re.compile(r"depth[0-9]{6}\.png")
_SEMANTIC_NERF_COLOUR = re.compile(r"(?P<sequence>(?:.*/)?)rgb/rgb_(?P<number>[0-9]+)\.png")


class ReplicaDataset(FileDataset):
    """A calibration file takes precedence over the renderer's camera, whose horizontal field of view is 90°."""

    layout = "Replica"

    def is_rendered_size(self, size: Size) -> bool:
        return True

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        height, width = frame.size
        if frame.intrinsics is None and self.is_rendered_size(frame.size):
            focal = width / 2
            frame.intrinsics = torch.tensor([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        return frame


class NiceSlamDataset(ReplicaDataset):
    """People also store their own captures in this layout, so Replica's values apply only at its aspect ratio."""

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        directories = (name for name in tree.media if (posixpath.basename(name) or tree.root.name) == "results")
        return any(
            _NICE_SLAM_DEPTH.fullmatch(name) and f"frame{get_stem(name)[-6:]}.jpg" in tree.media[directory]
            for directory in directories
            for name in [min(tree.media[directory], default="")]
        )

    def is_rendered_size(self, size: Size) -> bool:
        return has_same_aspect(size, NICE_SLAM_SIZE)

    def infer_unit(self, samples: list[np.ndarray]) -> tuple[DepthUnit, UnitSource]:
        if all(stored.dtype.kind != "f" and self.is_rendered_size(stored.shape) for stored in samples):
            return NICE_SLAM_UNITS_PER_METRE, "stated"
        return super().infer_unit(samples)


class SemanticNerfDataset(ReplicaDataset):
    ignore_label = 0

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        directories = (join_path(sequence, "rgb") for sequence in tree.find_directories_with(TRAJECTORY_FILE))
        paths = (join_path(directory, name) for directory in directories for name in tree.media.get(directory, ()))
        return any(map(_SEMANTIC_NERF_COLOUR.fullmatch, paths))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs, unpaired = super().find_pairs(tree)
        paths = set(tree.iter_paths())
        for index, pair in enumerate(pairs):
            if match := _SEMANTIC_NERF_COLOUR.fullmatch(pair.colour):
                labels = f"{match['sequence']}semantic_class/semantic_class_{match['number']}.png"
                pairs[index] = pair._replace(labels=labels if labels in paths else pair.labels)
        label_paths = {pair.labels for pair in pairs}
        return pairs, [path for path in unpaired if path not in label_paths]

    def infer_unit(self, samples: list[np.ndarray]) -> tuple[DepthUnit, UnitSource]:
        if all(stored.dtype.kind != "f" for stored in samples):
            return "mm", "stated"
        return super().infer_unit(samples)
