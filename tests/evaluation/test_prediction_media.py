"""Overlay videos and point clouds, read back with OpenCV, PyAV and plyfile."""

import json
import sys
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
import torch
from helpers import create_colour, create_millimetres, create_tiny_encoder, create_tiny_segmenter, save_array
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from plyfile import PlyData
from scipy.spatial import Delaunay

import rgbd_ssl
from rgbd_ssl.cli import main
from rgbd_ssl.data.frame import Frame, Subset
from rgbd_ssl.detection.box_prediction import BoxPrediction
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detections, Detector
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.evaluation.prediction_media import MAX_OPEN_VIDEOS, MediaSettings, plan_videos
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.segmentation import InferenceSettings
from rgbd_ssl.segmentation.masks import predict_masks
from rgbd_ssl.visualisation.point_clouds import backproject_frame

SIZE = (48, 64)
INTRINSICS = (50.0, 55.0, 30.0, 25.0)


class RecordedFrames(Subset):
    """One frame repeated at 25 Hz, with the given recording names."""

    def __init__(self, recordings, unreadable_indices=()):
        super().__init__(SceneFrames(1, SIZE), [0] * len(recordings))
        self.recordings = recordings
        self.unreadable_indices = unreadable_indices

    def get_frame_id(self, index):
        return f"{index:03d}"

    def get_recording(self, index):
        return self.recordings[index]

    def get_timestamp(self, index):
        return 1.7e9 + self.recordings[:index].count(self.recordings[index]) / 25

    def read_frame(self, index):
        if index in self.unreadable_indices:
            raise UnreadableFileError(f"Frame {index} is damaged.")
        return replace(super().read_frame(index), id=self.get_frame_id(index))


def read_video(path):
    """The (N, H, W, 3) RGB frames and the frame rate."""
    capture = cv2.VideoCapture(str(path))
    images = []
    while (image := capture.read()[1]) is not None:
        images.append(image[..., ::-1])
    return np.array(images, int), capture.get(cv2.CAP_PROP_FPS)


def read_columns(vertices, *names):
    return np.stack([vertices[name] for name in names], axis=1)


def create_detector():
    options = {"side": 48, "width": 16, "hidden": 16, "proposals": 5}
    config = DetectorConfig(**options, class_names=list(CLASS_NAMES), category_ids=list(range(len(CLASS_NAMES))))
    return Detector(create_tiny_encoder(), config).eval()


@pytest.fixture(scope="module")
def segmenter():
    torch.manual_seed(0)
    segmenter = create_tiny_segmenter()
    segmenter.config.label_values = [2 * index + 1 for index in range(len(CLASS_NAMES))]
    return segmenter


@pytest.fixture(scope="module")
def arrays():
    """(H, W, 3) uint8 colour, and (H, W) uint16 millimetres with holes."""
    frame = SceneFrames(1, SIZE)[0]
    millimetres = (1000 * frame.depth[0]).round().numpy().astype(np.uint16)
    millimetres[:5] = 0
    millimetres[10, 10] = 65535
    return frame.rgb.permute(1, 2, 0).contiguous().numpy(), millimetres


@pytest.fixture
def run_predict(segmenter, arrays, tmp_path):
    """Predict on three frames into tmp_path/output."""
    for index in range(3):
        save_array(tmp_path / f"data/rgb/{index}.png", np.roll(arrays[0], 9 * index, axis=1))
        save_array(tmp_path / f"data/depth/{index}.png", arrays[1])

    def run_command(*flags, model=segmenter):
        model_directory = model.save_pretrained(tmp_path / model.kind)
        main(["predict", str(model_directory), str(tmp_path / "data"), f"--output={tmp_path}/output", *flags])
        return tmp_path / "output"

    return run_command


def test_predict_writes_clouds_and_a_video_that_match_its_masks(run_predict, arrays):
    output = run_predict("--intrinsics=50,55,30,25")
    rgb, millimetres = arrays
    ply = PlyData.read(output / "point_clouds/0.ply")
    vertices = ply["vertex"]
    rows, columns = np.nonzero((millimetres > 0) & (millimetres < 65535))
    z = millimetres[rows, columns] / 1000
    expected_points = np.stack([(columns - 30) * z / 50, (rows - 25) * z / 55, z], axis=1)
    np.testing.assert_allclose(read_columns(vertices, *"xyz"), expected_points, atol=1e-5)
    mask = Image.open(output / "masks/0.png")
    assert len(np.unique(mask)) > 1
    assert np.array_equal(vertices["label"], np.array(mask)[rows, columns])
    channels = ("red", "green", "blue")
    assert np.array_equal(read_columns(vertices, *channels), np.array(mask.convert("RGB"))[rows, columns])
    assert np.array_equal(read_columns(vertices, *(f"camera_{name}" for name in channels)), rgb[rows, columns])
    assert {f'class 3 "{CLASS_NAMES[1]}"', "intrinsics stated", "depth_unit assumed"} <= set(ply.comments)

    images, frame_rate = read_video(output / "overlay_videos/frames.mp4")
    assert images.shape == (3, *SIZE, 3) and frame_rate == 10
    overlays = np.array([Image.open(output / f"overlays/{index}.jpg") for index in range(3)])
    errors = np.abs(images[:, None] - overlays).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == [0, 1, 2] and errors.diagonal().max() < 15


def test_limits_select_frames_evenly_and_replace_previous_output(run_predict, capsys):
    output = run_predict("--point-clouds=2", "--video-frames=2")
    assert sorted(path.name for path in output.glob("point_clouds/*")) == ["0.ply", "2.ply"]
    assert len(read_video(output / "overlay_videos/frames.mp4")[0]) == 2
    assert "intrinsics assumed" in PlyData.read(output / "point_clouds/0.ply").comments
    printed = capsys.readouterr().out
    assert "time-lapse" in printed and "intrinsics are assumed" in printed
    run_predict("--pictures=0")
    assert [path.name for path in output.glob("[!.]*")] == ["masks"]
    run_predict("--pictures=0", "--point-clouds=1", "--inputs=colour", "--intrinsics=50,55,30,25")
    assert sorted(path.name for path in output.glob("[!.]*")) == ["masks", "point_clouds"]


def test_a_missing_video_extra_is_one_line(run_predict, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    output = run_predict()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "overlay video" in line)
    assert "pip install" in line and "[video]" in line
    assert sorted(path.name for path in output.glob("[!.]*")) == ["masks", "overlays", "point_clouds"]


def test_a_detector_writes_what_the_live_call_returns(run_predict, arrays):
    detector = create_detector()
    output = run_predict("--intrinsics=50,55,30,25", "--depth-unit=mm", "--min-score=0", model=detector)
    prediction = rgbd_ssl.predict_frame(detector, *arrays, INTRINSICS, depth_unit="mm", min_score=0)
    entries = [entry for entry in json.loads((output / "predictions.json").read_text()) if entry["frame"] == "0"]
    assert prediction.scores.tolist() == pytest.approx([entry["score"] for entry in entries], abs=1e-4)
    vertices = PlyData.read(output / "point_clouds/0.ply")["vertex"]
    instances = vertices["instance"]
    assert (instances >= 0).any() and (instances == prediction.create_point_cloud().instances).mean() > 0.99
    actual_names = [CLASS_NAMES[label] for label in vertices["label"][instances >= 0]]
    assert actual_names == [entries[index]["category_name"] for index in instances[instances >= 0]]
    assert read_video(output / "overlay_videos/frames.mp4")[0].shape == (3, *SIZE, 3)


def test_points_take_the_first_box_whose_hull_contains_them():
    frame = SceneFrames(1, SIZE)[0]
    boxes = frame.boxes[[*range(len(frame.boxes))] * 2]
    boxes.sizes = boxes.sizes * torch.linspace(1.1, 2, len(boxes))[:, None]
    scores = torch.linspace(1, 0.4, len(boxes))
    detections = Detections(boxes, scores, torch.zeros(len(boxes), 4))
    cloud = BoxPrediction(frame, "both", detections, list(CLASS_NAMES), 0.5).create_point_cloud()
    is_inside = np.array(
        [Delaunay(corners).find_simplex(cloud.points) >= 0 for corners in boxes[scores >= 0.5].corners()]
    )
    expected = np.where(is_inside.any(0), is_inside.argmax(0), -1)
    assert is_inside.sum(0).max() > 1 and np.array_equal(cloud.instances, expected)
    assert np.array_equal(cloud.labels, np.where(expected < 0, -1, boxes.classes.numpy()[expected]))
    assert np.array_equal(cloud.colours[expected < 0], cloud.camera_colours[expected < 0])


def test_each_recording_gets_a_video_at_its_own_rate(segmenter, tmp_path):
    frames = RecordedFrames(["left", "../right"] * 3 + ["single"], unreadable_indices={5})
    predict_masks(segmenter, frames, tmp_path, "depth", InferenceSettings(), 0, MediaSettings(100, 0))
    videos = {path.name: read_video(path) for path in (tmp_path / "overlay_videos").rglob("*.*")}
    actual = {name: (len(images), frame_rate) for name, (images, frame_rate) in videos.items()}
    assert actual == {"left.mp4": (3, 25), "right.mp4": (2, 25)}


@given(st.lists(st.integers(0, 20).map(str), min_size=1, max_size=120), st.integers(1, 150))
def test_video_plans_keep_within_their_limits(recordings, max_frame_count):
    plans = plan_videos(RecordedFrames(recordings), max_frame_count)
    assert sum(len(plan.indices) for plan in plans) <= max_frame_count
    assert all({recordings[index] for index in plan.indices} == {plan.recording} for plan in plans)
    for index in range(len(recordings)):
        assert sum(plan.indices[0] <= index <= plan.indices[-1] for plan in plans) <= MAX_OPEN_VIDEOS


def test_only_interleaved_recordings_are_limited():
    recordings = [str(index) for index in range(MAX_OPEN_VIDEOS + 4)] * 2
    assert len(plan_videos(RecordedFrames(recordings), 100)) == MAX_OPEN_VIDEOS
    assert len(plan_videos(RecordedFrames(sorted(recordings)), 100)) == MAX_OPEN_VIDEOS + 4


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 2000), st.floats(10, 900), st.floats(-20, 60))
def test_points_project_to_their_pixels(height, width, max_point_count, focal_length, centre):
    intrinsics = torch.tensor([[focal_length, 0, centre], [0, 1.1 * focal_length, centre / 2], [0, 0, 1]])
    frame = Frame("", torch.zeros(3, height, width).byte(), 0.5 + torch.rand(1, height, width), intrinsics=intrinsics)
    cloud = backproject_frame(frame, {}, max_point_count)
    assert len(cloud) == height * width or 0 < len(cloud) <= max_point_count < height * width
    projected = cv2.projectPoints(cloud.points, np.zeros(3), np.zeros(3), intrinsics.numpy(), None)[0]
    np.testing.assert_allclose(projected.reshape(-1, 2)[:, ::-1], cloud.pixels, atol=1e-3)
    assert np.array_equal(cloud.points[:, 2], frame.depth[0].numpy()[*cloud.pixels.T])


def test_any_class_name_fits_a_ply_header(tmp_path):
    names = {0: "Tür\nend_header", 1: "🙂" * 500}
    backproject_frame(SceneFrames(1, SIZE)[0], names).save_ply(tmp_path / "cloud.ply")
    comments = [line for line in PlyData.read(tmp_path / "cloud.ply").comments if line.startswith("class ")]
    assert json.loads(comments[0].split(maxsplit=2)[2]) == names[0] and len(comments[1]) < 1000


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_a_video_keeps_its_colours_at_odd_and_changing_sizes(codec, tmp_path, monkeypatch):
    if codec == "mpeg4":
        monkeypatch.setattr(av, "codecs_available", set())
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    with pytest.raises(KeyboardInterrupt), rgbd_ssl.VideoWriter(tmp_path / "live.mp4", 30000 / 1001) as video:
        for colour, size in zip(colours, [(63, 47), (63, 47), (20, 30)], strict=True):
            video.write_image(Image.new("RGB", size, colour))
        raise KeyboardInterrupt
    images, frame_rate = read_video(tmp_path / "live.mp4")
    assert images.shape == (3, 48, 64, 3) and frame_rate == pytest.approx(29.97, abs=0.01)
    assert np.abs(images[:, 24, 32] - colours).max() < 10 and images[2, 24, 2].max() < 20
    with av.open(tmp_path / "live.mp4") as container:
        assert container.streams.video[0].codec_context.name == codec


def test_a_video_has_a_bounded_size_and_a_failure_leaves_no_file(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(30, 192, 256, 3), dtype=np.uint8)
    with rgbd_ssl.VideoWriter(tmp_path / "noise.mp4") as video:
        for image in noise:
            video.write_image(Image.fromarray(image))
    assert (tmp_path / "noise.mp4").stat().st_size < noise.nbytes / 40
    with pytest.raises(RuntimeError), rgbd_ssl.VideoWriter(tmp_path / "failed.mp4") as video:
        video.write_image(Image.fromarray(noise[0]))
        raise RuntimeError
    assert [path.name for path in tmp_path.iterdir()] == ["noise.mp4"]


def test_the_live_call_writes_what_predict_writes(run_predict, segmenter, arrays, tmp_path):
    output = run_predict("--intrinsics=50,55,30,25", "--video-frames=0")
    prediction = rgbd_ssl.predict_frame(segmenter, *arrays, INTRINSICS, depth_unit="mm")
    assert np.array_equal(prediction.labels, Image.open(output / "masks/0.png"))
    assert prediction.draw_overlay().size == SIZE[::-1] and prediction.draw_overlay(24).size == (32, 24)
    prediction.create_point_cloud().save_ply(tmp_path / "live.ply")
    actual, expected = (PlyData.read(path)["vertex"] for path in (tmp_path / "live.ply", output / "point_clouds/0.ply"))
    assert np.array_equal(actual.data, expected.data)


def test_every_array_layout_gives_the_same_frame(segmenter, arrays, tmp_path):
    rgb, millimetres = arrays
    metres = np.where(millimetres % 65535, millimetres / np.float32(1000), np.nan)
    matrix = np.array([[50, 0, 30], [0, 55, 25], [0, 0, 1]])
    np.savetxt(tmp_path / "intrinsics.txt", matrix)
    read_only = np.frombuffer(rgb.tobytes(), np.uint8).reshape(rgb.shape)
    float_tensor = (torch.from_numpy(rgb).permute(2, 0, 1) / 255).requires_grad_()
    for arguments, options in (
        ((read_only, millimetres.astype(">u2"), matrix), {"depth_unit": "mm"}),
        ((rgb[..., ::-1], millimetres[..., None], matrix.ravel()), {"depth_unit": 1000, "channel_order": "bgr"}),
        ((float_tensor, torch.from_numpy(metres)[None], torch.from_numpy(matrix)), {"depth_unit": "m"}),
        ((Image.fromarray(rgb), torch.from_numpy(millimetres), tmp_path / "intrinsics.txt"), {"depth_unit": "mm"}),
        ((rgb.transpose(2, 0, 1), metres.repeat(2, 0).repeat(2, 1), INTRINSICS), {"depth_unit": "m"}),
    ):
        frame = rgbd_ssl.predict_frame(segmenter, *arguments, **options).frame
        assert np.array_equal(frame.rgb.permute(1, 2, 0), rgb) and not np.shares_memory(frame.rgb.numpy(), rgb)
        assert np.allclose(frame.depth[0], np.nan_to_num(metres)) and np.array_equal(frame.intrinsics, matrix)


def test_a_calibration_file_registers_live_depth(segmenter, tmp_path):
    camera = {"width": 64, "height": 48, "fx": 50, "fy": 50, "ppx": 31.5, "ppy": 23.5}
    extrinsics = {"rotation": np.eye(3).ravel().tolist(), "translation": [0.08, 0, 0]}
    path = tmp_path / "camera.json"
    path.write_text(json.dumps({"color_intrinsics": camera, "depth_intrinsics": camera, "depth_to_color": extrinsics}))
    millimetres = np.zeros(SIZE, np.uint16)
    millimetres[10:30, 20:40] = 1000
    frame = rgbd_ssl.predict_frame(segmenter, create_colour(size=SIZE), millimetres, path, depth_unit="mm").frame
    disparity = 4  # fx × baseline / depth
    assert np.allclose(frame.depth[0], np.roll(millimetres, disparity, axis=1) / 1000)


def test_the_live_call_takes_one_modality(segmenter, arrays):
    rgb, millimetres = arrays
    colour_only = rgbd_ssl.predict_frame(segmenter, rgb)
    expected = segmenter(torch.from_numpy(rgb).permute(2, 0, 1)[None]).argmax(1)[0]
    assert (colour_only.class_indices == expected).float().mean() > 0.99 and not len(colour_only.create_point_cloud())
    depth_only = rgbd_ssl.predict_frame(segmenter, depth=millimetres, depth_unit="mm")
    expected = segmenter(None, depth_only.frame.depth[None]).argmax(1)[0]
    assert (depth_only.class_indices == expected).float().mean() > 0.99
    with pytest.raises(InputError, match="depth alone, got depth=None"):
        rgbd_ssl.predict_frame(create_tiny_segmenter(inputs="depth"), rgb)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"depth_unit": None}, "needs a unit"),
        ({"depth_unit": "m"}, "implausible median of 1500 m"),
        ({"depth_unit": 0.001}, "1 / depth_scale"),
        ({"depth": np.full(SIZE, 1.5)}, "implausible median of 0.0015 m"),
        ({"depth": create_millimetres(size=(64, 48))}, "aspect ratios"),
        ({"depth": np.ones((*SIZE, 3))}, r"depth must have the shape \(H, W\)"),
        ({"rgb": np.zeros((*SIZE, 4), np.uint8)}, r"got \(48, 64, 4\)"),
        ({"rgb": np.zeros((3, 64, 3), np.uint8)}, "could be either"),
        ({"rgb": np.full((*SIZE, 3), 200.0)}, r"float in \[0, 1\]"),
        ({"rgb": "frame.png"}, "numeric array"),
        ({"rgb": None, "depth": None}, "both None"),
        ({"intrinsics": (1, 2, 3)}, "does not hold intrinsics"),
        ({"intrinsics": (525, 525, 319.5, 239.5)}, "do not fit"),
        ({"channel_order": "yuv"}, "channel_order"),
        ({"model": "checkpoints/segmenter"}, "load_segmenter"),
    ],
)
def test_the_live_call_rejects_bad_input(overrides, message, segmenter):
    arguments = {"rgb": create_colour(size=SIZE), "depth": create_millimetres(size=SIZE), "depth_unit": "mm"}
    with pytest.raises(InputError, match=message):
        rgbd_ssl.predict_frame(**{"model": segmenter} | arguments | overrides)
