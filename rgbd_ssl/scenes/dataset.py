"""Generated rooms as a dataset."""

import torch

from rgbd_ssl.data.annotations import Annotations, FrameBoxes, derive_annotations
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.geometry.cameras import compute_pixel_rays, create_centred_intrinsics
from rgbd_ssl.geometry.resize import fit_size_to_stride
from rgbd_ssl.scenes.rays import compute_solid_depths
from rgbd_ssl.scenes.rooms import CLASS_NAMES, Room, sample_room
from rgbd_ssl.scenes.shading import render_room

GENERATOR_VERSION = 1
"""Increment it whenever the frames of a seed change, so that caches are rebuilt."""
TILTED_FRACTION = 0.3
"""The fraction of tilted solids in scenes for detection."""
VISIBILITY_SHORT_SIDE = 48
"""The short side in pixels at which each solid's visible fraction is measured."""
DEMO_FRAME_COUNTS = (48, 12)
"""Training and validation frames of a pretraining run or a linear probe without data."""


class GeneratedDataset(FrameDataset):
    count: int
    size: tuple[int, int]
    seed: int
    variant: object
    """The other parameter that the frames depend on; part of the fingerprint."""

    def __len__(self) -> int:
        return self.count

    def get_frame_id(self, index: int) -> str:
        return f"{index:06d}"

    def get_recording(self, index: int) -> str:
        return self.get_frame_id(index)

    def get_fingerprint(self, index: int) -> str:
        return f"{GENERATOR_VERSION} {self.seed} {self.size} {self.variant} {index}"


class SceneFrames(GeneratedDataset):
    """`count` ray-cast rooms of `size` (height, width). Each solid is tilted with probability `tilted`."""

    def __init__(self, count: int, size: tuple[int, int] = (192, 256), seed: int = 0, tilted: float = 0.0) -> None:
        self.count = count
        self.size = size
        self.seed = seed
        self.tilted = tilted
        self.variant = tilted
        source = f"generated scenes ({count} at {size[1]}×{size[0]}, seed {seed})"
        self.info = DatasetInfo(source, "generated", class_names=list(CLASS_NAMES))

    def read_frame(self, index: int) -> Frame:
        room = sample_room(self.seed, index, self.tilted)
        intrinsics = create_centred_intrinsics(*self.size)
        rgb, depth, labels, instances = render_room(room, intrinsics, *self.size)
        visible_ids = instances.flatten().bincount()[1:].nonzero()[:, 0] + 1
        boxes = _get_boxes(room)[visible_ids]
        return Frame(self.get_frame_id(index), rgb, depth, self.get_recording(index), intrinsics, labels, boxes)

    def get_annotations(self) -> Annotations:
        coarse_size = fit_size_to_stride(self.size, VISIBILITY_SHORT_SIDE, 1)
        rays = compute_pixel_rays(create_centred_intrinsics(*coarse_size), *coarse_size)
        intrinsics = create_centred_intrinsics(*self.size)
        frame_boxes = []
        for index in range(self.count):
            room = sample_room(self.seed, index, self.tilted)
            depths = torch.from_numpy(compute_solid_depths(room, rays.numpy()))
            visibility = (depths == depths.amin(0)).sum(1) / depths.isfinite().sum(1).clamp(min=1)
            frame_boxes.append(FrameBoxes(self.size, intrinsics, _get_boxes(room)[1:], visibility[1:].tolist()))
        return derive_annotations("scenes", CLASS_NAMES, frame_boxes)


def generate_demo_scenes() -> tuple[FrameDataset, FrameDataset]:
    train_count, val_count = DEMO_FRAME_COUNTS
    return SceneFrames(train_count), SceneFrames(val_count, seed=1)


def _get_boxes(room: Room) -> Boxes:
    return Boxes(*map(torch.from_numpy, (room.centres, room.sizes, room.rotations, room.classes)))
