"""nerfstudio's transforms.json and Replica."""

import json

import numpy as np
import pytest
from capture_helpers import create_depth_mm, create_rgb, identify_frames, repeat_indices
from helpers import save_array

from rgbd_ssl import open_dataset
from rgbd_ssl.errors import InputError

CAMERA = {"fl_x": 50, "fl_y": 51, "cx": 32, "cy": 24, "w": 64, "h": 48}


def write_transforms(root, name="transforms.json", **fields):
    """Only the JSON file shows which depth file belongs to which image."""
    entries = []
    for index in range(3):
        save_array(root / f"images/frame_{index}.png", create_rgb(index))
        save_array(root / f"depths/frame_{2 - index}.png", create_depth_mm(index))
        save_array(root / f"masks/frame_{index}.png", np.zeros((48, 64), np.uint8))
        paths = {"file_path": f"./images/frame_{index}.png", "mask_path": f"masks/frame_{index}.png"}
        entries.append(paths | {"depth_file_path": f"depths/frame_{2 - index}.png"})
    entries[1]["fl_x"] = 70
    (root / name).write_text(json.dumps(CAMERA | {"frames": entries} | fields))


def test_nerfstudio_states_pairs_splits_and_intrinsics(tmp_path):
    write_transforms(tmp_path, k1=0.01, val_filenames=["images/frame_1.png"])
    for frames in map(open_dataset, (tmp_path, tmp_path / "transforms.json")):
        assert identify_frames(frames) == repeat_indices(range(3))
        assert [frame.intrinsics[0].tolist() for frame in frames] == [[50, 0, 32], [70, 0, 32], [50, 0, 32]]
        assert frames[0].labels is None and frames.info.unit_source == "stated"
    assert identify_frames(open_dataset(tmp_path, "val")) == [(1, 1)]
    assert identify_frames(open_dataset(tmp_path, "train")) == [(0, 0), (2, 2)]


def test_instant_ngp_scenes_state_a_scale_and_a_field_of_view(tmp_path):
    entry = {"file_path": "images/frame_0", "depth_path": "depths/frame_2.png"}
    write_transforms(tmp_path / "hall", "transforms_test.json")
    content = {"camera_angle_x": np.pi / 2, "integer_depth_scale": 0.002, "frames": [entry]}
    (tmp_path / "hall/transforms_test.json").write_text(json.dumps(content))
    (frame,) = open_dataset(tmp_path, "test")
    assert (frame.recording, frame.depth.max()) == ("hall", 2)
    np.testing.assert_allclose(frame.intrinsics, [[32, 0, 31.5], [0, 32, 23.5], [0, 0, 1]], atol=1e-4)


def test_nerfstudio_without_depth_paths_pairs_by_name_and_follows_downscaling(tmp_path):
    write_transforms(tmp_path, frames=[{"file_path": "images/frame_1.png"}], w=128, h=96, cx=63.5)
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == [(1, 1)]
    assert frames[0].intrinsics[0].tolist() == [25, 0, 31.5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frames": [{"file_path": 3}]}, "transforms.json"),
        ({"fl_y": -1}, "transforms.json"),
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR"),
    ],
)
def test_invalid_transforms_are_rejected(tmp_path, fields, message):
    write_transforms(tmp_path, **fields)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_replica_of_nice_slam_needs_no_camera_file(tmp_path):
    save_array(tmp_path / "room0/results/frame000000.jpg", np.zeros((680, 1200, 3), np.uint8))
    save_array(tmp_path / "room0/results/depth000000.png", np.full((680, 1200), 13107, np.uint16))
    for frames in map(open_dataset, (tmp_path, tmp_path / "room0/results")):
        assert frames[0].depth.unique().tolist() == [2]
        assert frames[0].intrinsics.tolist() == [[600, 0, 599.5], [0, 600, 339.5], [0, 0, 1]]
    (tmp_path / "intrinsics.txt").write_text("700 700 600 340")
    (tmp_path / "depth_scale.txt").write_text("13107")
    frame = open_dataset(tmp_path)[0]
    assert (frame.intrinsics[0, 0], frame.depth.max()) == (700, 1)


def test_other_data_in_the_nice_slam_layout_gets_no_replica_values(tmp_path):
    save_array(tmp_path / "results/frame000000.jpg", create_rgb(0))
    save_array(tmp_path / "results/depth000000.png", create_depth_mm(0))
    frames = open_dataset(tmp_path)
    assert frames[0].intrinsics is None and (frames.info.depth_unit, frames.info.unit_source) == ("mm", "assumed")


def test_replica_of_semantic_nerf(tmp_path):
    sequence = tmp_path / "room_0/Sequence_1"
    for index in (2, 10):
        save_array(sequence / f"rgb/rgb_{index}.png", create_rgb(index))
        save_array(sequence / f"depth/depth_{index}.png", create_depth_mm(index))
        save_array(sequence / f"semantic_class/semantic_class_{index}.png", np.full((48, 64), index, np.uint16))
        save_array(sequence / f"semantic_class/vis_sem_class_{index}.png", create_rgb(0))
        save_array(sequence / f"semantic_instance/semantic_instance_{index}.png", np.ones((48, 64), np.uint16))
    (sequence / "traj_w_c.txt").touch()
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices([2, 10])
    assert frames[1].labels.unique().tolist() == [10] and frames.info.ignore_label == 0
    assert frames[0].intrinsics.tolist() == [[32, 0, 31.5], [0, 32, 23.5], [0, 0, 1]]


@pytest.mark.parametrize("directory", ["", "office0", "office0/results"])
def test_real_replica_frames(shared, directory):
    frames = open_dataset(shared / "captures/replica_niceslam" / directory)
    depth = frames[0].depth
    assert len(frames) == 3 and float(depth[depth > 0].median()) == pytest.approx(1.9864, abs=1e-3)
    assert frames[0].intrinsics.tolist() == [[600, 0, 599.5], [0, 600, 339.5], [0, 0, 1]]
