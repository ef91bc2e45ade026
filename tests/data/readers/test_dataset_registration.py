import json

import numpy as np
import pytest
import torch
from helpers import save_array
from rigs import (
    COLOUR_MATRIX,
    DEPTH_MATRIX,
    DEPTH_TO_COLOUR,
    SIZE,
    compute_agreement,
    render_view,
    write_rig_calibration,
    write_rig_frames,
)

from rgbd_ssl import cli, open_dataset
from rgbd_ssl.data.cache import cache_dataset
from rgbd_ssl.data.live_frames import create_frame
from rgbd_ssl.data.readers.prediction import open_for_prediction
from rgbd_ssl.training.datasets import DataSettings


def test_unregistered_depth_stops_with_cause_and_remedy(tmp_path):
    root = write_rig_frames(tmp_path / "data", 2)
    with pytest.raises(
        ValueError, match=r"not registered .* scaling depth by 1\.[56].*--intrinsics.*--assume-registered"
    ):
        open_dataset(root)
    path = write_rig_calibration(tmp_path / "rig.json")
    assert compute_agreement(open_dataset(root, intrinsics=path)[1].depth, seed=1) > 0.9
    assert compute_agreement(DataSettings(str(root), intrinsics=str(path)).open_split(root, None)[0].depth) > 0.9
    stored = DataSettings(str(root), intrinsics=str(path), assume_registered=True).open_split(root, None)[0].depth
    assert compute_agreement(stored) < 0.5
    (root / "rgbd-ssl.json").write_text('{"assume_registered": true}')
    assert torch.equal(open_dataset(root)[0].depth, stored)


def test_one_unregistered_recording_among_registered_ones_stops(tmp_path):
    write_rig_frames(tmp_path / "a", 4, COLOUR_MATRIX, None)
    write_rig_frames(tmp_path / "b", 4)
    with pytest.raises(ValueError, match="such as b/"):
        open_dataset(tmp_path)


def test_slightly_shifted_and_sparse_depth_pass(tmp_path):
    shifted = COLOUR_MATRIX + [[0, 0, 5], [0, 0, 3], [0, 0, 0]]
    assert open_dataset(write_rig_frames(tmp_path, 2, shifted, None)).info.notes == []
    depth_m = render_view(COLOUR_MATRIX)[1] * (np.random.default_rng(0).random(SIZE) < 0.05)
    save_array(tmp_path / "depth/0.png", (depth_m * 1000).astype(np.uint16))
    assert open_dataset(tmp_path, depth_unit="mm").info.notes == []


def test_aligned_depth_beside_the_raw_calibration_is_not_registered_again(tmp_path):
    write_rig_calibration(write_rig_frames(tmp_path, 1, COLOUR_MATRIX, None) / "rig.json")
    frames = open_dataset(tmp_path)
    assert compute_agreement(frames[0].depth) == 1 and "already" in frames.info.notes[0]


def test_the_direction_of_unnamed_extrinsics_follows_the_edges(tmp_path):
    write_rig_calibration(write_rig_frames(tmp_path) / "rig.json", extrinsics=np.linalg.inv(DEPTH_TO_COLOUR))
    frames = open_dataset(tmp_path)
    assert compute_agreement(frames[0].depth) > 0.9 and "assumed to map colour to depth" in frames.info.notes[0]


def test_every_consumer_gets_the_registered_frame(tmp_path):
    root = write_rig_frames(tmp_path / "data", depth_size=(130, 160))
    labels = np.arange(160, dtype=np.uint8)[None].repeat(120, 0)
    save_array(root / "labels/0.png", labels)
    path = write_rig_calibration(tmp_path / "rig.json")
    frames = open_dataset(root, intrinsics=path)
    expected = frames[0]
    colour, depth_m = render_view(COLOUR_MATRIX)[0], render_view(DEPTH_MATRIX, DEPTH_TO_COLOUR, (130, 160))[1]
    assert compute_agreement(expected.depth) > 0.9
    assert np.array_equal(expected.labels, labels) and np.array_equal(expected.rgb.permute(1, 2, 0), colour)
    cli.main(["pack", str(root), str(tmp_path / "packed"), f"--intrinsics={path}"])
    depth_mm = (depth_m * 1000).round().astype(np.uint16)
    np.savez(tmp_path / "frame.npz", rgb=colour, depth=depth_mm[:120])
    for actual in (
        open_dataset(tmp_path / "packed")[0],
        cache_dataset(frames, 512, tmp_path / "cache")[0],
        open_for_prediction(str(root / "rgb/0.png"), root / "depth/0.png", "both", None, None, intrinsics=path)[0],
        create_frame(colour, depth_mm, path, "mm", "rgb"),
        open_dataset(tmp_path / "frame.npz", depth_unit="mm")[0],
    ):
        torch.testing.assert_close((actual.depth, actual.intrinsics), (expected.depth, expected.intrinsics))
    write_rig_calibration(path, depth_to_color=np.eye(4))
    assert open_dataset(root, intrinsics=path).get_fingerprint(0) != frames.get_fingerprint(0)


def test_real_captures(shared, tmp_path):
    captures = json.loads((shared / "captures/expected.json").read_text())
    for name in ("ros_camera_info_yaml", "open3d_recorder", "replica_niceslam", "realsense_json_unaligned"):
        expected = captures[name]["expected"]
        frame = open_dataset(shared / "captures" / name)[0]
        actual_intrinsics = frame.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()
        assert actual_intrinsics == pytest.approx(list(expected["colour_intrinsics"].values()), abs=1e-3)
        low, high = expected.get("registered_median_range_m", [expected["median_m"]] * 2)
        assert low - 1e-3 < frame.depth[frame.depth > 0].median() < high + 1e-3
    for name in ("color.png", "depth.png"):
        (tmp_path / name).symlink_to(shared / "captures/realsense_json_unaligned" / name)
    with pytest.raises(ValueError, match=r"about [89]\d pixels apart"):
        open_dataset(tmp_path)
    assert open_dataset(shared / "kitchen").info.notes == []
