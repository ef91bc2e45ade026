"""ROS 1, ROS 2 and RealSense bags."""

import json
import pickle
import shutil
import struct

import numpy as np
import pytest
from bag_files import (
    COLOUR_TOPIC,
    DEPTH_TOPIC,
    PERIOD_NS,
    SIZE,
    START_NS,
    create_bag,
    create_depth,
    create_rgb,
    encode_png,
    get_depth_index,
    write_bag,
)
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl import open_dataset
from rgbd_ssl.data.decoders.ros_images import decode_image_message
from rgbd_ssl.data.readers.bags import storage as storage_module
from rgbd_ssl.data.readers.bags import synchronisation
from rgbd_ssl.data.readers.bags.bag import Bag
from rgbd_ssl.data.readers.timestamps import match_streams
from rgbd_ssl.errors import InputError

OPTICAL_ROTATION = (-0.5, 0.5, -0.5, 0.5)


def check_frames(frames, indices):
    assert [get_depth_index(frame) for frame in frames] == list(indices)
    for frame, index in zip(frames, indices, strict=True):
        np.testing.assert_array_equal(frame.rgb.permute(1, 2, 0), create_rgb(index, frame.size))


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        *[("bag", compression) for compression in (None, "LZ4", "BZ2")],
        *[("mcap", compression) for compression in (None, "STORAGE", "MESSAGE", "FILE")],
        *[("db3", compression) for compression in (None, "MESSAGE", "FILE")],
    ],
)
def test_every_storage_gives_the_written_frames(tmp_path, storage, compression):
    path = write_bag(tmp_path / ("run.bag" if storage == "bag" else "run"), range(12), storage, compression)
    frames = open_dataset(path)
    check_frames(pickle.loads(pickle.dumps(frames)), range(12))
    assert frames[3].id == "run/000003"
    assert frames.get_timestamp(3) == pytest.approx((START_NS + 3 * PERIOD_NS) / 1e9, abs=1e-6)
    assert (frames.info.depth_unit, frames.info.unit_source) == ("mm", "stated")
    assert (frames.info.notes, frames.info.unused_files) == ([], {})


@pytest.mark.parametrize("is_estimated", [False, True])
def test_pairs_follow_header_stamps_and_drops_are_reported(tmp_path, monkeypatch, is_estimated):
    monkeypatch.setattr(synchronisation, "MAX_SCANNED_BYTES", 0 if is_estimated else 10**9)
    monkeypatch.setattr(synchronisation, "LATENCY_SAMPLE_COUNT", 3)
    with create_bag(tmp_path / "run.bag", compression="LZ4") as bag:
        for index in range(40):
            stamp_ns = START_NS + index * PERIOD_NS
            latency_ns = (4 if 25 <= index < 30 else 3) * PERIOD_NS - index * 1000
            if index != 5:
                bag.write_image(COLOUR_TOPIC, stamp_ns, create_rgb(index))
            if index not in (6, 12):
                bag.write_image(DEPTH_TOPIC, stamp_ns + 10**6, create_depth(index), log_ns=stamp_ns + latency_ns)
    frames = open_dataset(tmp_path / "run.bag")
    assert frames.recordings[0].has_estimated_times == is_estimated
    indices = [index for index in range(40) if index not in (5, 6, 12)]
    check_frames(frames, indices)
    assert f"dropped 2 of 39 images of {COLOUR_TOPIC} and 1 of 38" in frames.info.notes[0]


@given(st.sets(st.integers(0, 60), min_size=1), st.sets(st.integers(0, 60)), st.floats(-0.005, 0.005))
def test_streams_match_exactly_their_common_frames(colour_drops, depth_drops, offset_s):
    colour_frames, depth_frames = (np.setdiff1d(np.arange(200), list(drops)) for drops in (colour_drops, depth_drops))
    matches = match_streams(colour_frames / 30, depth_frames / 30 + offset_s)
    expected = np.intersect1d(colour_frames, depth_frames).tolist()
    assert colour_frames[matches.colour].tolist() == depth_frames[matches.depth].tolist() == expected


def test_unset_header_stamps_fall_back_to_log_times(tmp_path):
    with create_bag(tmp_path / "run.bag") as bag:
        for index in range(3):
            bag.write_image(COLOUR_TOPIC, 0, create_rgb(index), log_ns=START_NS + index * PERIOD_NS)
            bag.write_image(DEPTH_TOPIC, 0, create_depth(index), log_ns=START_NS + index * PERIOD_NS)
    frames = open_dataset(tmp_path / "run.bag")
    check_frames(frames, range(3))
    assert "paired by log time" in frames.info.notes[0]


@pytest.mark.parametrize(
    ("storage", "compression"), [("bag", None), ("bag", "LZ4"), ("mcap", None), ("mcap", "STORAGE"), ("db3", None)]
)
def test_truncated_bag_gives_its_whole_frames(tmp_path, storage, compression):
    write_bag(tmp_path / "run.bag", range(20), storage, compression, size=(96, 128))
    content = next(path for path in tmp_path.rglob(f"*.{storage}") if path.is_file()).read_bytes()
    for fraction in (0.53, 0.8):
        path = tmp_path / f"cut{fraction}.{storage}"
        path.write_bytes(content[: int(len(content) * fraction)])
        frames = open_dataset(path)
        # A compressed block holds several frames, and cannot be decoded in part.
        assert 0 <= int(20 * fraction) - len(frames) <= (3 if compression else 1)
        check_frames(frames, range(len(frames)))
        assert f"is truncated. Reading the bag's {len(frames)} whole frames" in frames.info.notes[-1]


def test_bag_of_a_killed_recorder_keeps_its_open_chunk(tmp_path):
    content = bytearray(write_bag(tmp_path / "run.bag", range(3)).read_bytes())
    del content[content.index(b"op=\x04") - 8 :]
    for field, size in ((b"index_pos=", 8), (b"size=", 8)):  # The chunk's data length follows its last field.
        position = content.index(field) + len(field)
        content[position : position + size] = bytes(size)
    (tmp_path / "run.bag.active").write_bytes(content)
    check_frames(open_dataset(tmp_path / "run.bag.active"), range(3))


def test_opening_reads_the_index_and_one_image_per_topic(tmp_path, monkeypatch):
    path = write_bag(tmp_path / "run.bag", range(30), size=(96, 128))
    read_sizes = []
    read_exactly = storage_module.read_exactly
    monkeypatch.setattr(
        storage_module, "read_exactly", lambda stream, size: read_sizes.append(size) or read_exactly(stream, size)
    )
    assert len(open_dataset(path)) == 30
    assert sum(read_sizes) < path.stat().st_size / 3


@pytest.mark.parametrize("source", ["/tf_static", "/tf", "realsense"])
def test_depth_is_registered_with_the_recorded_calibration(tmp_path, source):
    depth = np.zeros(SIZE, np.uint16)
    depth[10:14, 14:18] = 10_000 if source == "realsense" else 1000
    with create_bag(tmp_path / "run.bag") as bag:
        if source == "realsense":
            streams = ["/device_0/sensor_1/Color_0", "/device_0/sensor_0/Depth_0"]
            unit = bag.create_message("std_msgs/Float32", 0.0001)
            bag.write_message("/device_0/sensor_0/option/Depth Units/value", 1, unit)
            for stream, focal_length, x in zip(streams, (40, 20), (0.1, 0), strict=True):
                bag.write_camera_info(f"{stream}/info/camera_info", focal_length, "")
                bag.write_message(f"{stream}/tf/0", 1, bag.create_transform((x, 0, 0)))
            for stream, pixels, encoding in zip(streams, (create_rgb(0), depth), ("rgb8", "mono16"), strict=True):
                bag.write_image(f"{stream}/image/data", START_NS, pixels, encoding, "0", suffix=struct.pack("<f", 1e-4))
        else:
            bag.write_camera_info("/camera/color/camera_info", 40, "colour_optical")
            bag.write_camera_info("/camera/depth/camera_info", 15, "depth_optical", rectified_focal_length=20)
            bag.write_transform(source, "link", "colour", (0, 0.1, 0))
            bag.write_transform("/tf_static", "colour", "colour_optical", (0, 0, 0), OPTICAL_ROTATION)
            bag.write_transform("/tf_static", "link", "depth_optical", (0, 0, 0), OPTICAL_ROTATION)
            bag.write_image(COLOUR_TOPIC, START_NS, create_rgb(0), frame_id="colour_optical")
            bag.write_image("/camera/depth/image_rect_raw", START_NS, depth, frame_id="depth_optical")
    frame = open_dataset(tmp_path / "run.bag")[0]
    # The colour camera is 0.1 m to the left at twice the focal length: the square doubles and moves 4 pixels right.
    np.testing.assert_allclose(frame.depth[0, 8:16, 16:24], 1, atol=1e-5)
    assert frame.depth.count_nonzero() == frame.depth[0, 7:17, 15:25].count_nonzero()
    assert frame.intrinsics[0].tolist() == [40, 0, 15.5]


def test_cameras_become_recordings_and_can_be_selected(tmp_path):
    with create_bag(tmp_path / "run", "mcap") as bag:
        for camera, indices in {"front": range(3), "wrist": range(10, 12)}.items():
            topics = (f"/{camera}/color/image_raw", f"/{camera}/aligned_depth_to_color/image_raw")
            bag.write_frames(indices, *topics, frame_id=camera)
            for index in indices:
                stamp_ns = START_NS + index * PERIOD_NS
                bag.write_image(f"/{camera}/depth/image_rect_raw", stamp_ns, create_depth(99), frame_id="depth")
                bag.write_image(f"/{camera}/infra1/image_rect_raw", stamp_ns, create_rgb(0)[..., 0], "mono8", "depth")
    frames = open_dataset(tmp_path)
    check_frames(frames, [0, 1, 2, 10, 11])
    assert [frame.recording for frame in frames] == ["run/front"] * 3 + ["run/wrist"] * 2
    assert "and not /front/depth/image_rect_raw" in frames.info.notes[0]
    assert [frame.id for frame in open_dataset(tmp_path, cameras="wrist")] == ["run/wrist/000000", "run/wrist/000001"]
    infrared = open_dataset(tmp_path, cameras=["/wrist/infra1/image_rect_raw", "/wrist/depth/image_rect_raw"])
    assert [get_depth_index(frame) for frame in infrared] == [99, 99]
    with pytest.raises(InputError, match=r"no camera or topic 'back'.*/front/color/image_raw"):
        open_dataset(tmp_path, cameras="back")


def test_ambiguous_colour_topics_name_the_option(tmp_path):
    with create_bag(tmp_path / "run.bag") as bag:
        bag.write_frames([0], "/stereo/left/image", "/stereo/depth")
        bag.write_image("/stereo/right/image", START_NS, create_rgb(1))
    with pytest.raises(InputError, match="/stereo/left/image, /stereo/right/image.*--cameras"):
        open_dataset(tmp_path / "run.bag")
    check_frames(open_dataset(tmp_path / "run.bag", cameras="left"), [0])


def test_compressed_topics_and_float_depth(tmp_path):
    with create_bag(tmp_path / "run", "db3") as bag:
        bag.write_compressed(f"{COLOUR_TOPIC}/compressed", START_NS, encode_png(create_rgb(7)[..., ::-1]), "png")
        bag.write_image(DEPTH_TOPIC, START_NS, create_depth(7).astype(np.float32) / 1000, "32FC1")
        bag.write_camera_info("/camera/color/camera_info", 30)
    frames = open_dataset(tmp_path / "run/run.db3")
    check_frames(frames, [7])
    assert (frames.info.depth_unit, frames[0].intrinsics[0, 0]) == ("m", 30)


def test_directory_of_bags_has_splits_and_skips_other_bags(tmp_path):
    write_bag(tmp_path / "train/a.bag", range(2))
    write_bag(tmp_path / "val/b", range(2, 5), "db3")
    with create_bag(tmp_path / "train/depth_only.bag") as bag:
        bag.write_image(DEPTH_TOPIC, START_NS, create_depth(0))
    (tmp_path / "train/damaged.mcap").write_text("not a bag")
    frames = open_dataset(tmp_path)
    check_frames(frames, range(5))
    assert frames.info.unused_files == {".bag": 1, ".mcap": 1}
    assert [note.startswith("Skipped a file.") for note in frames.info.notes] == [True, True]
    check_frames(open_dataset(tmp_path, "val"), range(2, 5))
    check_frames(open_dataset(tmp_path, cameras="a"), range(2))
    with pytest.raises(InputError, match="has depth but no colour topic") as error:
        open_dataset(tmp_path / "train/depth_only.bag")
    assert "add-depth" not in str(error.value)


def test_split_files_of_one_bag_are_one_recording(tmp_path):
    (tmp_path / "run").mkdir()
    for part, indices in ((2, range(2)), (10, range(2, 4))):
        shutil.copy(
            write_bag(tmp_path / f"p{part}", indices, "mcap") / f"p{part}.mcap", tmp_path / f"run/run_{part}.mcap"
        )
    frames = open_dataset(tmp_path / "run")
    check_frames(frames, range(4))
    assert {frame.recording for frame in frames} == {"run"}


def test_recorded_bags_have_their_expected_values(shared):
    root = shared / "captures"
    expected = json.loads((root / "expected.json").read_text())
    frames = open_dataset(root / "realsense_bag")
    assert (len(frames), frames.info.layout, frames.info.depth_unit) == (1, "RealSense bag", "mm")
    intrinsics = list(expected["realsense_bag"]["expected"]["colour_intrinsics"].values())
    np.testing.assert_allclose(frames[0].intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]], intrinsics, atol=1e-3)
    for path in (root / "ros1_bags").glob("*.bag"):
        (topic,) = (topic for name, topic in Bag([path]).topics.items() if "/depth/" in name)
        depth = decode_image_message(topic.read_message(0))
        assert np.median(depth[depth > 0]) / 1000 == expected["ros1_bags"]["expected"]["median_m"]
        with pytest.raises(InputError, match=r"ms apart|no colour topic"):
            open_dataset(path)
