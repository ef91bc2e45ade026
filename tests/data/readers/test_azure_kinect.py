"""Azure Kinect recordings, and random access to video frames."""

import json
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from rgbd_ssl import open_dataset
from rgbd_ssl.data.decoders.video import VideoStream
from rgbd_ssl.errors import InputError


def create_camera_entry(location, sensor_size, x):
    return {
        "Location": f"CALIBRATION_CameraLocation{location}",
        "Intrinsics": {"ModelParameters": [0.5, 0.5, 0.5, 0.5 * sensor_size[1] / sensor_size[0], *[0] * 10]},
        "Rt": {"Rotation": np.eye(3).ravel().tolist(), "Translation": [x, 0, 0]},
        "SensorHeight": sensor_size[0],
        "SensorWidth": sensor_size[1],
    }


def write_kinect_recording(path, frame_count):
    """The first colour image is missing, as in recordings of the device."""
    cameras = [create_camera_entry("D0", (1024, 1024), 0), create_camera_entry("PV0", (3072, 4096), -0.05)]
    with av.open(str(path), "w") as container:
        streams = {}
        for title, codec, pixel_format, size in (
            ("COLOR", "mjpeg", "yuvj422p", (90, 160)),
            ("DEPTH", "ffv1", "gray16le", (288, 320)),
        ):
            stream = container.add_stream(codec, rate=30, height=size[0], width=size[1], pix_fmt=pixel_format)
            stream.metadata["title"] = title
            streams[title] = stream
        calibration = json.dumps({"CalibrationInformation": {"Cameras": cameras}}).encode()
        container.add_attachment("calibration.json", "application/octet-stream", calibration)
        for index in range(frame_count):
            depth = np.zeros((288, 320), np.uint16)
            depth[134:198, 128:192] = 1000 + index
            images = {"COLOR": (np.full((90, 160, 3), 20 * index, np.uint8), "rgb24"), "DEPTH": (depth, "gray16le")}
            for title in streams if index else ["DEPTH"]:
                frame = av.VideoFrame.from_ndarray(*images[title])
                frame.pts = index
                container.mux(streams[title].encode(frame))
    return path


def test_kinect_recording_is_paired_and_registered(tmp_path):
    frames = open_dataset(write_kinect_recording(tmp_path / "take.mkv", 6))
    assert [round(float(frame.depth.max()) * 1000) for frame in frames] == list(range(1001, 1006))
    assert [round(frame.rgb.float().mean().item() / 20) for frame in frames] == list(range(1, 6))
    assert "dropped 0 of 5 images of COLOR and 1 of 6 of DEPTH" in frames.info.notes[0]
    assert frames[0].intrinsics[:2].tolist() == [[80, 0, 79.5], [0, 80, 44.5]]
    # The square is centred on the depth camera's axis, and 0.05 m at 1 m is 4 pixels.
    np.testing.assert_allclose(frames[0].depth[0].nonzero().float().mean(0), [44.5, 75.5], atol=0.1)


def test_truncated_kinect_recording_gives_its_whole_frames(tmp_path):
    path = write_kinect_recording(tmp_path / "take.mkv", 12)
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux(video=1)][7]
    path.write_bytes(path.read_bytes()[: position + 20])
    frames = open_dataset(tmp_path)
    assert [round(float(frame.depth.max()) * 1000) for frame in frames] == list(range(1001, 1007))
    assert "is truncated. Reading its 6 whole frames" in frames.info.notes[-1]


def test_recorded_kinect_file_has_its_expected_values(shared):
    expected = json.loads((shared / "captures/expected.json").read_text())["azure_kinect_mkv"]["expected"]
    frames = open_dataset(shared / "captures/azure_kinect_mkv")
    stored = frames.recordings[0].read_stored_depth(0)
    assert np.median(stored[stored > 0]) / 1000 == expected["median_m"]
    intrinsics = list(expected["colour_intrinsics"].values())
    np.testing.assert_allclose(frames[0].intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]], intrinsics, atol=1e-3)


def write_video(path):
    """Returns the frames of a sequential decode."""
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream("mpeg4", rate=30, height=32, width=48, options={"g": "9", "bf": "2"})
        for index in range(60):
            pixels = np.roll(np.indices((32, 48, 3), np.uint8).sum(0, np.uint8) * 3, index, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_random_access_equals_sequential_decoding(tmp_path, suffix):
    expected = write_video(tmp_path / f"colour{suffix}")
    video = pickle.loads(pickle.dumps(VideoStream(tmp_path / f"colour{suffix}")))
    assert (len(video), video.is_truncated) == (len(expected), False)
    indices = np.random.default_rng(0).permutation(len(video))
    with ThreadPoolExecutor(3) as pool:
        for index, rgb in zip(indices, pool.map(video.read_rgb, indices), strict=True):
            np.testing.assert_array_equal(rgb.permute(1, 2, 0), expected[index])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_uses_its_own_decoder(tmp_path):
    expected = write_video(tmp_path / "colour.mp4")
    video = VideoStream(tmp_path / "colour.mp4")
    video.read_rgb(0)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(video.read_rgb(40).permute(1, 2, 0), expected[40]))
    )
    process.start()
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(video.read_rgb(5).permute(1, 2, 0), expected[5])


def test_playlist_named_like_a_video_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mkv")
    (tmp_path / "list.mkv").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(InputError, match="Cannot open the video"):
        VideoStream(tmp_path / "list.mkv")
