"""What pretraining holds out of long recordings with a few labelled frames."""

import numpy as np
import pytest
from bag_files import SIZE, write_bag
from helpers import create_tiny_encoder, save_array

from rgbd_ssl.data import subsampling
from rgbd_ssl.pretraining import PretrainSettings
from rgbd_ssl.pretraining.data import open_pretraining_data
from rgbd_ssl.training import parse_settings

FRAME_COUNT = 200


def open_data(directory, labelled_indices, *flags):
    """`labelled_indices` is by the name of the bag."""
    for bag_index, (name, indices) in enumerate(labelled_indices.items()):
        write_bag(directory / f"{name}.bag", range(bag_index * FRAME_COUNT, (bag_index + 1) * FRAME_COUNT))
        for index in indices:
            save_array(directory / f"masks/{name}__{index:06d}.png", np.eye(*SIZE, dtype=np.uint8))
    paths = [str(directory / f"{name}.bag") for name in labelled_indices]
    settings = parse_settings(PretrainSettings, ["--data.path", *paths, "--data.cache=false", *flags])
    return open_pretraining_data(settings, create_tiny_encoder())


def list_indices(frames):
    return [int(frames.get_frame_id(index)[-6:]) for index in range(len(frames))]


@pytest.mark.parametrize(
    ("labelled_indices", "expected"), [(range(0, 200, 10), range(176, 200)), (range(0, 60, 3), range(53, 95))]
)
def test_the_last_labelled_frames_are_held_out_with_their_neighbours(tmp_path, labelled_indices, expected):
    data = open_data(tmp_path, {"run": labelled_indices})
    assert list_indices(data.held_out) == list(expected)
    assert list_indices(data.train) == sorted(set(range(FRAME_COUNT)) - set(expected))
    assert list(map(list_indices, data.probe_frames)) == [list(labelled_indices[:-2]), list(labelled_indices[-2:])]


def test_subsampling_keeps_the_labelled_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(subsampling, "MIN_VIDEO_FRAMES", 4)
    monkeypatch.setattr(subsampling, "MIN_DISTINCT_FRAMES", 2)
    monkeypatch.setattr(subsampling, "COLOUR_THRESHOLD", 255)
    labelled_indices = list(range(1, 200, 10))
    data = open_data(tmp_path, {"run": labelled_indices})
    assert len(data.train) < 30
    assert list(map(list_indices, data.probe_frames)) == [labelled_indices[:-2], labelled_indices[-2:]]


def test_a_recording_with_few_labels_is_held_out_whole(tmp_path):
    data = open_data(tmp_path, {"hall": range(18), "lab": [5, 90], "yard": []}, "--data.subsample=all")
    assert len(data.held_out) == FRAME_COUNT and list_indices(data.probe_frames[1]) == [5, 90]


def test_nothing_is_held_out_on_request(tmp_path):
    data = open_data(tmp_path, {"run": range(0, 200, 10)}, "--eval.held_out=0")
    assert (len(data.train), data.probe_frames) == (FRAME_COUNT, None)
