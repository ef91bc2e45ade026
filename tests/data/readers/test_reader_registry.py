"""The precedence of readers, and the interface of a reader module."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
from helpers import create_colour, create_millimetres, save_array

from rgbd_ssl import open_dataset
from rgbd_ssl.data.readers import registry
from rgbd_ssl.errors import InputError

INTRINSICS = [[9, 0, 4], [0, 9, 3], [0, 0, 1]]


@pytest.fixture
def root(tmp_path):
    save_array(tmp_path / "rgb/0.png", create_colour())
    save_array(tmp_path / "depth/0.png", create_millimetres())
    return tmp_path


def test_index_files_are_used_in_order_of_precedence(root):
    (root / "frames.csv").write_text("rgb,depth\nrgb/0.png,depth/0.png")
    with h5py.File(root / "nyu_depth_v2_labeled.mat", "w") as file:
        file["depths"] = np.ones((1, 8, 6), np.float32)
        file["images"] = np.ones((1, 3, 8, 6), np.uint8)
    box = {"category": "mug", "center": [0, 0, 1.5], "size": [1, 1, 1], "R": np.eye(3).tolist()}
    frame = {"rgb": "rgb/0.png", "depth": "depth/0.png", "K": INTRINSICS, "boxes": [box]}
    (root / "boxes.json").write_text(json.dumps({"frames": [frame]}))
    image = {"id": 0, "file_path": "rgb/0.png", "depth_path": "depth/0.png", "height": 6, "width": 8, "K": INTRINSICS}
    (root / "a_train.json").write_text(json.dumps({"images": [image], "categories": [], "annotations": []}))
    expected_layouts = {
        "frames.csv": "manifest",
        "nyu_depth_v2_labeled.mat": "NYUv2",
        "boxes.json": "box list",
        "a_train.json": "Omni3D",
    }
    for name, expected in expected_layouts.items():
        assert open_dataset(root).info.layout == open_dataset(root / name).info.layout == expected
        (root / name).unlink()
    assert open_dataset(root).info.layout == "folders"


def test_directory_layouts_list_each_directory_once(root, monkeypatch):
    scandir = os.scandir
    listed_paths = []

    def record_scandir(path):
        listed_paths.append(str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", record_scandir)
    open_dataset(root)
    assert listed_paths.count(str(root / "rgb")) == 1


def test_registered_reader_receives_path_split_and_unit(root, tmp_path, monkeypatch):
    path = tmp_path / "take.xyz"
    path.touch()
    with pytest.raises(InputError, match="take.xyz is not a dataset"):
        open_dataset(path)
    frames = open_dataset(root)
    open_frames = mock.Mock(return_value=frames)
    reader = SimpleNamespace(can_read=lambda path: path.suffix == ".xyz", open_dataset=open_frames)
    monkeypatch.setattr(registry, "READERS", (*registry.READERS, reader))
    assert open_dataset(path, "val", "mm") is frames
    open_frames.assert_called_once_with(path, "val", "mm")


@pytest.mark.parametrize("name", ["missing", "missing.csv", "missing.json", "missing.mat", "missing.parquet"])
def test_no_reader_accepts_a_missing_path(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} does not exist. Check the path"):
        open_dataset(tmp_path / name)
