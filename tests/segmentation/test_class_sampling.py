from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl.augment.corruptions import CorruptionSettings
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.classes import Classes
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.scenes.sets import generate_scene_set
from rgbd_ssl.segmentation.class_sampling import ClassSampler
from rgbd_ssl.segmentation.views import SegmentationViews, SegmentationViewSettings

CLASSES = Classes(["common", "rare", "very rare", "noise"], [0, 1, 2, 3], 255)
SIZE = (60, 90)


class LabelFrames(FrameDataset):
    """A None among `label_maps` is an unreadable frame."""

    info = generate_scene_set("midway", counts=(1, 1))[0].info

    def __init__(self, label_maps):
        self.label_maps = label_maps

    def __len__(self):
        return len(self.label_maps)

    def get_frame_id(self, index):
        return str(index)

    get_fingerprint = get_frame_id

    def read_frame(self, index):
        if self.label_maps[index] is None:
            raise UnreadableFileError(f"Cannot read frame {index}.")
        frame = Frame(str(index), torch.zeros(3, *SIZE, dtype=torch.uint8), torch.ones(1, *SIZE), "")
        return replace(frame, labels=self.label_maps[index])


def test_classes_are_sampled_uniformly_unless_they_are_in_few_frames():
    labels = torch.zeros(40, *SIZE, dtype=torch.uint8)
    labels[:8, :5, :5] = 1
    labels[8:12, 20:25, 70:75] = 2
    labels[:, -1, -1] = 3
    sampler = ClassSampler(LabelFrames([*labels, None]), CLASSES)
    generator = np.random.default_rng(0)
    samples = [sampler.sample_pixel(generator) for _ in range(1000)]
    counts = np.bincount([int(frame.labels[pixel]) for frame, pixel in samples], minlength=4)
    assert counts / 1000 == pytest.approx([8 / 20, 8 / 20, 4 / 20, 0], abs=0.04)


def crop_labels(labels, seed):
    corruptions = CorruptionSettings(background=0, occlusion=0)
    settings = SegmentationViewSettings((16, 16), (1, 1), class_sampling=1, hazards=corruptions)
    frames = LabelFrames([labels])
    views = SegmentationViews(settings, DropoutMix(), SIZE[0], CLASSES, frames)
    return views.crop_views([frames[0]], [np.random.default_rng(seed)])["labels"]


@given(row=st.integers(0, 55), column=st.integers(0, 85), seed=st.integers(0, 999))
def test_crop_contains_the_sampled_class(row, column, seed):
    labels = torch.full(SIZE, 255, dtype=torch.uint8)
    labels[row : row + 5, column : column + 5] = 1
    assert (crop_labels(labels, seed) == 1).sum() >= 16


def test_frames_without_a_large_enough_class_are_cropped_at_random():
    assert crop_labels(torch.full(SIZE, 255, dtype=torch.uint8), 0).unique().tolist() == [-1]
