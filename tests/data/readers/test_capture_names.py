import numpy as np
import pytest
from helpers import create_colour, create_millimetres, save_array
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.data.inspection import inspect_dataset
from rgbd_ssl.data.readers import directory
from rgbd_ssl.data.readers.disparity import is_disparity


def write_files(root, colour=(), depth=(), labels=()):
    for paths, pixels in ((colour, create_colour()), (depth, create_millimetres()), (labels, create_colour(1)[..., 0])):
        for path in paths:
            save_array(root / path, pixels)
    return root


@pytest.mark.parametrize(
    ("colour", "depth", "labels"),
    [
        (["left_img/7.png", "right_img/7.png"], ["disparity/7.png"], ["segmask/7.png"]),
        (["left_img_7.png", "right_img_7.png"], ["depth_7.png"], ["segmask_7.png"]),
        (["7_image_color.png"], ["7_image_depth.png"], ["7_segmask.png"]),
        (["JPEGImages/7.jpg"], ["depth/7.png", "disparity/7.png"], ["SegmentationClass/7.png"]),
        (
            ["image_color/1700000000_004000000.png"],
            ["depth/1700000000_012000000.png", "depth/1700000000_040000000.png"],
            ["labels/1700000000_004000000.png"],
        ),
        (["rgb/1700000000_999000000.png"], ["depth/1700000001_4000000.png"], ["masks/1700000000_999000000.png"]),
    ],
)
def test_common_names_pair(tmp_path, colour, depth, labels):
    frames = open_dataset(write_files(tmp_path, colour, depth, labels))
    assert (len(frames), frames.get_pair(0)[1:4]) == (1, (colour[0], depth[0], labels[0]))


def test_a_counter_after_a_timestamp_is_no_fraction(tmp_path):
    colour = [f"rgb/1700000000_00000{index}.png" for index in (0, 1, 2, 3)]
    depth = [f"depth/1700000000_00000{index}.png" for index in (0, 1, 2, 4)]
    assert len(open_dataset(write_files(tmp_path, colour, depth))) == 3


def test_a_disparity_directory_must_hold_millimetres(tmp_path):
    rows = np.arange(48)[:, None].repeat(64, 1)
    floor_mm = 60_000 / (rows + 15)
    save_array(tmp_path / "left_img/0.png", create_colour(size=(48, 64)))
    save_array(tmp_path / "disparity/0.png", floor_mm.astype(np.uint16))
    assert open_dataset(tmp_path)[0].depth.max() == 4
    save_array(tmp_path / "disparity/0.png", (4e6 / floor_mm).astype(np.uint16))
    with pytest.raises(ValueError, match="seems to hold disparity"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, depth_unit="mm")) == 1


def test_real_depth_is_told_from_its_disparity(shared):
    samples = [np.array(Image.open(path)) for path in sorted(shared.glob("kitchen/*.depth.png"))[::20]]
    assert not is_disparity(samples)
    assert is_disparity([np.where(depth % 65535, 4e6 / depth.clip(100), 0).astype(np.uint16) for depth in samples])


@pytest.mark.parametrize(
    ("colour", "depth", "message"),
    [
        (["rgb/a.png"], ["depth/b.png"], "rgb/a.png and depth/b.png: they differ in name"),
        ([], ["depth/b.png"], "none is named as colour"),
        ([], [], "these files: 1 .svo"),
    ],
)
def test_estimating_depth_is_not_advised_where_it_cannot_help(tmp_path, colour, depth, message):
    (tmp_path / "take.svo").touch()
    with pytest.raises(ValueError, match=message) as error:
        open_dataset(write_files(tmp_path, colour, depth))
    assert "add-depth" not in str(error.value)


def test_images_beside_a_recording_are_not_taken_for_colour_only_data(tmp_path):
    (write_files(tmp_path, ["round1/take__000000.png"]) / "take.mkv").touch()
    with pytest.raises(ValueError, match="pass .*take.mkv itself"):
        directory.open_dataset(tmp_path, None, None)


def test_inspect_counts_every_file_by_type(tmp_path):
    write_files(tmp_path, ["rgb/0.png", "rgb/1.jpg", "rgb/2.jpg"], ["depth/0.png"])
    for name in ("a.ply", "b.PLY", "scene_gt_coco.json", "README"):
        (tmp_path / name).touch()
    report = inspect_dataset(open_dataset(tmp_path))
    assert "unpaired:      2 files (2 .jpg)" in report
    assert "unused:        4 files\n  2 .ply\n  1 .json\n  1 without suffix" in report
