"""Files beside or above a dataset apply only if they belong to it."""

import json

import pytest
from bag_files import SIZE, write_bag
from helpers import create_colour, create_millimetres, save_array

from rgbd_ssl import open_dataset, read_depth
from rgbd_ssl.data.converters.extraction import extract_images

CAMERA = {"fx": 50, "fy": 50, "cx": 15.5, "cy": 11.5}
LABELME = {
    "shapes": [{"label": "cup", "points": [[4, 2], [12, 2], [12, 10]]}],
    "imagePath": "image.png",
    "imageHeight": SIZE[0],
    "imageWidth": SIZE[1],
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_frame(root):
    save_array(root / "rgb/0.png", create_colour(size=SIZE))
    save_array(root / "depth/0.png", create_millimetres(1500, SIZE))
    return root


def list_labelled(frames):
    return [index for index in range(len(frames)) if frames.has_labels(index)]


@pytest.mark.parametrize("directory", ["ros_camera_info", "calibration", "camera", "intrinsics", "../calib"])
def test_a_sibling_directory_does_not_calibrate(tmp_path, directory):
    root = write_frame(tmp_path / "all/kitchen")
    write_json(root.parent / directory / "camera.json", CAMERA | {"depth_scale": 5000})
    frames = open_dataset(root)
    assert (frames[0].intrinsics, frames[0].depth.max(), frames.info.notes) == (None, 1.5, [])


def test_the_parent_of_a_split_or_of_the_depth_is_part_of_the_dataset(tmp_path):
    write_json(tmp_path / "calib/camera.json", CAMERA | {"depth_scale": 500})
    frame = open_dataset(write_frame(tmp_path / "train"))[0]
    assert frame.intrinsics[0, 0] == 50
    assert frame.depth.max() == read_depth(tmp_path / "train/depth/0.png").max() == 3


def test_a_file_above_applies_unless_it_names_another_dataset(tmp_path):
    write_json(tmp_path / "hall_camera.json", CAMERA)
    assert open_dataset(write_frame(tmp_path / "kitchen"))[0].intrinsics is None
    assert open_dataset(write_frame(tmp_path / "hall"))[0].intrinsics[0, 0] == 50


@pytest.mark.parametrize("change", [{"fx": -1}, {"width": 32, "height": 18}])
def test_an_unusable_file_outside_the_dataset_is_only_a_warning(tmp_path, change):
    write_json(tmp_path / "camera.json", CAMERA | change)
    for path in (write_frame(tmp_path / "kitchen"), write_bag(tmp_path / "run.bag", range(2))):
        frames = open_dataset(path)
        (note,) = frames.info.notes
        assert frames[0].intrinsics is None and "not used" in note and "camera.json" in note


@pytest.mark.parametrize(
    "path", ["labelme_json/cup.json", "holiday/000000000001.json", "holiday/0a1b2c3d__000001.json"]
)
def test_an_unrelated_export_is_neither_attached_nor_reported(tmp_path, path):
    write_json(tmp_path / path, LABELME)
    frames = open_dataset(write_bag(tmp_path / "run.bag", range(2)))
    assert (list_labelled(frames), frames.info.notes) == ([], [])


@pytest.mark.parametrize(
    ("directory", "expected", "message"),
    [("labels_v2", [1], "assumed to label"), ("kitchen_labels", [], "move it into")],
)
def test_a_bare_frame_index_never_attaches_silently(tmp_path, directory, expected, message):
    write_json(tmp_path / directory / "000001.json", LABELME)
    frames = open_dataset(write_bag(tmp_path / "run.bag", range(2)))
    assert list_labelled(frames) == expected and message in frames.info.notes[0]


@pytest.mark.parametrize("path", ["run_2_labels/000001.json", "labels/run_2__000001.json"])
def test_the_longest_recording_name_takes_the_export(tmp_path, path):
    write_json(tmp_path / path, LABELME)
    paths = [write_bag(tmp_path / name, range(2)) for name in ("run.bag", "run_2.bag")]
    assert [(list_labelled(frames), frames.info.notes) for frames in map(open_dataset, paths)] == [([], []), ([1], [])]


def test_recordings_with_equal_frame_ids_keep_their_extracted_frames(tmp_path):
    roots = [write_bag(tmp_path / name / "robot.bag", range(2)).parent for name in ("day.1", "day.2")]
    (image_path,) = extract_images(open_dataset(roots[0]), tmp_path / "labels", 1)
    write_json(image_path.with_suffix(".json"), LABELME)
    assert [list_labelled(open_dataset(root)) for root in roots] == [[0], []]
    write_json(tmp_path / "labels/robot__000001.json", LABELME)
    assert [list_labelled(open_dataset(root)) for root in roots] == [[0], []]


def test_a_zipped_export_beside_a_recording_is_reported(tmp_path):
    for name in ("holiday.zip", "job_7_annotations.zip"):
        (tmp_path / name).touch()
    (note,) = open_dataset(write_bag(tmp_path / "run.bag", range(2))).info.notes
    assert "job_7_annotations.zip" in note and "unpack it" in note
