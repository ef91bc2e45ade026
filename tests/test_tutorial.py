"""The tutorial's own commands and snippet, on a generated bag and a tiny encoder."""

import json
import re
import shlex
from pathlib import Path

import av
import numpy as np
from helpers import ROOT, run_script
from PIL import Image
from plyfile import PlyData
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore

from rgbd_ssl import cli

FRAME_COUNT = 40
FRAME_RATE = 15
HEIGHT = 48
WIDTH = 64
FOCAL_LENGTH = 60
BOX_SIDE = 18
BOX_DEPTH_M = 1
TINY_RUN_FLAGS = {
    "pretrain": "--train.steps=2 --train.batch_size=4 --views.size=32 --anchor.side=48 --barlow.width=64",
    "segmentation": "--train.steps=30 --train.batch_size=4 --segmenter.width=16 --optimiser.head_lr=5e-3",
}


def get_box_corner(index):
    """The row and column of the top left pixel."""
    return 6 + index // 2, 2 + index


def render_frame(index):
    """A red box in front of a grey wall at 3 m, as colour and millimetres."""
    rgb = np.random.default_rng(index).integers(110, 140, (HEIGHT, WIDTH, 3), np.uint8)
    millimetres = np.random.default_rng(index).integers(2995, 3005, (HEIGHT, WIDTH), "<u2")
    top, left = get_box_corner(index)
    rgb[top : top + BOX_SIDE, left : left + BOX_SIDE] = (220, 30, 30)
    millimetres[top : top + BOX_SIDE, left : left + BOX_SIDE] = 1000 * BOX_DEPTH_M
    return rgb, millimetres


def write_bag(path):
    store = get_typestore(Stores.ROS1_NOETIC)

    def create_message(name, *fields):
        package, _, type_name = name.partition("/")
        return store.types[f"{package}/msg/{type_name}"](*fields)

    def create_image(header, encoding, array):
        data = array.view(np.uint8).ravel()
        return create_message("sensor_msgs/Image", header, HEIGHT, WIDTH, encoding, 0, array[0].nbytes, data)

    projection = np.array([[FOCAL_LENGTH, 0, 31.5, 0], [0, FOCAL_LENGTH, 23.5, 0], [0, 0, 1, 0]])
    calibration = "plumb_bob", np.zeros(5), projection[:, :3].ravel(), np.eye(3).ravel(), projection.ravel()
    region = create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    connections = {}
    with Writer(path) as writer:
        for index in range(FRAME_COUNT):
            time_ns = 1_700_000_000 * 10**9 + index * 10**9 // FRAME_RATE
            stamp = create_message("builtin_interfaces/Time", *divmod(time_ns, 10**9))
            header = create_message("std_msgs/Header", index, stamp, "camera_color_optical_frame")
            rgb, millimetres = render_frame(index)
            info = create_message("sensor_msgs/CameraInfo", header, HEIGHT, WIDTH, *calibration, 0, 0, region)
            for topic, message in {
                "/camera/color/camera_info": info,
                "/camera/color/image_raw": create_image(header, "rgb8", rgb),
                "/camera/aligned_depth_to_color/image_raw": create_image(header, "16UC1", millimetres),
            }.items():
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
                writer.write(connections[topic], time_ns, store.serialize_ros1(message, message.__msgtype__))


def write_labelme_files(directory):
    """Outline the red box in each image, in the files that LabelMe saves."""
    for path in directory.glob("*.png"):
        pixels = np.argwhere(np.array(Image.open(path))[..., 0] > 200)
        top, left = pixels.min(0).tolist()
        bottom, right = pixels.max(0).tolist()
        points = [[left, top], [right, top], [right, bottom], [left, bottom]]
        shape = {"label": "box", "points": points, "group_id": None, "shape_type": "polygon", "flags": {}}
        image = {"imagePath": path.name, "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        path.with_suffix(".json").write_text(json.dumps({"version": "5.5.0", "flags": {}, "shapes": [shape]} | image))


def test_the_tutorial_gives_a_labelled_point_cloud(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bag(tmp_path / "robot.bag")
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for line in (line for language, text in blocks if language == "bash" for line in text.splitlines()):
        match shlex.split(line, comments=True):
            case ["rgbd-ssl", "pretrain", *arguments]:
                cli.main(["pretrain", *arguments, f"--encoder.name={export}", *TINY_RUN_FLAGS["pretrain"].split()])
            case ["rgbd-ssl", *arguments]:
                cli.main(arguments)
            case ["python", "-m", module, *arguments]:
                run_script(module.removeprefix("rgbd_ssl."), [*arguments, *TINY_RUN_FLAGS["segmentation"].split()])
            case ["labelme", directory]:
                write_labelme_files(Path(directory))
            case ["open3d", "draw", path]:
                ply = PlyData.read(path)
            case words:
                assert words[:2] == ["pip", "install"]
    namespace = {}
    exec("".join(text for language, text in blocks if language == "python"), namespace)

    assert len(list(tmp_path.glob("labels/*.json"))) == len(list(tmp_path.glob("results/point_clouds/*/*.ply"))) == 20
    encoder_results, segmenter_results = (
        json.loads((tmp_path / f"checkpoints/{name}/results.json").read_text()) for name in ("encoder", "segmenter")
    )
    scores = segmenter_results["scores"]["both"]
    assert (
        scores["mIoU"] > 70 and scores["frame_count"] == encoder_results["context"]["probe mIoU, both"]["frames"] == 2
    )
    assert {'class 1 "box"', "intrinsics stated"} <= set(ply.comments)
    vertices = ply["vertex"].data
    top, left = get_box_corner(0)
    offsets = np.array([left - 31.5, top - 23.5]) + (BOX_SIDE - 1) / 2
    expected_centre = BOX_DEPTH_M * np.array([*offsets / FOCAL_LENGTH, 1])
    for points in (vertices[vertices["label"] == 1][["x", "y", "z"]].tolist(), namespace["points_by_class"]["box"]):
        np.testing.assert_allclose(np.median(points, axis=0), expected_centre, atol=0.1)
    with av.open(tmp_path / "results/overlay_videos/robot.mp4") as container:
        assert container.streams.video[0].average_rate == FRAME_RATE
        assert len(list(container.decode(video=0))) == FRAME_COUNT
