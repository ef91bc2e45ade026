import numpy as np
import pytest
import torch
from helpers import create_colour, create_millimetres, save_array

from rgbd_ssl import open_dataset


def write_pairs(root, *pairs):
    """Pair n has the colour value 40 n and the depth n metres, so that a mismatched pair is detectable."""
    for index, (rgb, depth) in enumerate(pairs, start=1):
        if rgb:
            save_array(root / rgb, create_colour(40 * index))
        if depth:
            save_array(root / depth, create_millimetres(1000 * index))
    return root


def read_pair_indices(frames):
    """The n of each frame, after asserting that its colour and depth agree on it."""
    colour_indices = [round(float(frame.rgb[0, 0, 0]) / 40) for frame in frames]
    depth_indices = [round(float(frame.depth[0, 0, 0])) for frame in frames]
    assert colour_indices == depth_indices
    return colour_indices


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [
        ("rgb/{}.png", "depth/{}.png"),
        ("Color/{}.JPG", "DEPTHS/{}.PNG"),
        ("images/000{}.jpg", "depth_maps/{}.png"),
        ("images/IMG_{}.jpg", "depth/IMG_{}.png"),
        ("rgb/rgb_{}.png", "depth/rgb_{}.png"),
        ("rgb/{}.png", "depth_filled/{}.png"),
        ("color/{}.png", "aligned_depth_to_color/{}.png"),
        ("room {}/rgb/0.png", "room {}/depth/0.png"),
        ("rgb/küche{}/0.png", "depth/küche{}/0.png"),
        ("depth_study/rgb/{}.png", "depth_study/depth/{}.png"),
        ("frame-{}.color.jpg", "frame-{}.depth.png"),
        ("rgb_{}.png", "depth_{}.png"),
        ("normal light/{}_rgb.png", "normal light/{}_depth.png"),
        ("depth/{}_rgb.png", "depth/{}_depth.png"),
        ("frame00{}.jpg", "depth00{}.png"),
        ("{}.jpg", "{}_depth.png"),
        ("{}.jpg", "{}.png"),
        ("rgb/170000000{}.100.png", "depth/170000000{}.112.png"),
        ("rgb/170000000{}100000000.png", "depth/170000000{}095000000.png"),
    ],
)
def test_missing_file_does_not_shift_pairs(tmp_path, rgb, depth):
    pairs = [(rgb.format(index), depth.format(index)) for index in range(1, 6)]
    write_pairs(tmp_path, pairs[0], (pairs[1][0], None), pairs[2], (None, pairs[3][1]), pairs[4])
    (tmp_path / ".DS_Store").write_text("x")
    (tmp_path / pairs[0][0]).with_name("._1.png").write_text("x")
    frames = open_dataset(tmp_path)
    assert read_pair_indices(frames) == [1, 3, 5]
    assert frames.info.unpaired == sorted([pairs[1][0], pairs[3][1]])


def test_each_camera_is_a_separate_recording(tmp_path):
    write_pairs(tmp_path, ("a/rgb_left/1.png", "a/depth_left/1.png"), ("a/rgb_right/1.png", "a/depth_right/1.png"))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    frames = open_dataset(tmp_path)
    assert read_pair_indices(frames) == [1, 2]
    assert [frame.recording for frame in frames] == ["a/left", "a/right"]


def test_auxiliary_images_are_reported_as_unpaired(tmp_path):
    write_pairs(tmp_path, ("rgb/1.png", "depth/1.png"), ("rgb/2.png", "depth/2.png"))
    colour_coded = create_colour(0) + np.array([1, 2, 3], np.uint8)
    for name in ("masks/1.png", "segmentation/1.png", "masks/2.png", "labels/2.png", "depth_vis/1.png"):
        save_array(tmp_path / name, colour_coded * ("labels" in name))
    frames = open_dataset(tmp_path)
    assert read_pair_indices(frames) == [1, 2]
    assert frames.info.unpaired == ["depth_vis/1.png", "masks/1.png", "masks/2.png", "segmentation/1.png"]
    assert frames[0].labels is None and frames[1].labels.unique().tolist() == [0x1010203]


def test_unmatched_ambiguous_and_missing_inputs_raise(tmp_path):
    with pytest.raises(ValueError, match="no colour and depth pairs.*2 files have no partner"):
        open_dataset(write_pairs(tmp_path / "a", ("rgb/1.png", "depth/2.png")))
    with pytest.raises(ValueError, match="could be one frame's depth"):
        open_dataset(write_pairs(tmp_path / "b", ("rgb/1.png", "depth/1.png"), (None, "depth/1.tif")))
    with pytest.raises(ValueError, match="does not exist"):
        open_dataset(tmp_path / "missing")


def test_smaller_depth_is_aligned_only_at_the_same_aspect(tmp_path):
    depth = create_millimetres(size=(3, 4))
    depth[0, 0] = 0
    for name, stored in (("1", depth), ("2", create_millimetres(size=(4, 4)))):
        save_array(tmp_path / f"rgb/{name}.png", create_colour())
        save_array(tmp_path / f"depth/{name}.png", stored)
    frames = open_dataset(tmp_path)
    assert frames[0].depth.unique().tolist() == [0, 1.5] and (frames[0].depth == 0).sum() == 4
    with pytest.raises(ValueError, match="2.png is 4×4.*aspect"):
        frames[1]


@pytest.mark.parametrize(
    "text",
    [
        "0003\n0001\n",
        "\ufeff0003\r\n\r\n# note\r\n0001  \r\n0001",
        "3\n1",
        '"0003",\n"0001",',
        "rgb\\0003.png\tdepth\\0003.png\n./rgb/0001.png depth/0001.png",
    ],
)
def test_split_list_accepts_format_variants(tmp_path, text):
    write_pairs(tmp_path, *((f"rgb/000{index}.png", f"depth/000{index}.png") for index in (1, 2, 3)))
    (tmp_path / "train.txt").write_bytes(text.encode())
    assert read_pair_indices(open_dataset(tmp_path, "train")) == [3, 1]


def test_splits_by_directory_and_by_recording(tmp_path):
    write_pairs(
        tmp_path, *((f"{scene}/rgb/0.png", f"{scene}/depth/0.png") for scene in ("train/a", "train/b", "test/c"))
    )
    (tmp_path / "some.txt").write_text("b\ntest/c")
    (tmp_path / "stale.txt").write_text("b\nd")
    assert read_pair_indices(open_dataset(tmp_path, "train")) == [1, 2]
    assert read_pair_indices(open_dataset(tmp_path, "some")) == [2, 3]
    with pytest.raises(ValueError, match="stale.txt, line 2"):
        open_dataset(tmp_path, "stale")
    with pytest.raises(ValueError, match="Did you mean train"):
        open_dataset(tmp_path, "trian")


@pytest.mark.parametrize(
    "text",
    [
        "rgb,depth,split,fx,fy,cx,cy\nx/a.png,y/z.png,train,9.5,9,4,3\nx/b.png,y/c.png,val,9.5,9,4,3",
        "\ufeffFrames\r\n\r\nDepth Path;Color;Split;fx;fy;cx;cy\r\ny\\z.png; x\\a.png;Train.;9,5;9;4;3\r\n;;;;;;\r\n",
    ],
)
def test_manifest_accepts_spreadsheet_exports(tmp_path, text):
    write_pairs(tmp_path, ("x/a.png", "y/z.png"), ("x/b.png", "y/c.png"))
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    frames = open_dataset(tmp_path / "pairs.csv", "train")
    assert read_pair_indices(frames) == [1]
    assert torch.equal(frames[0].intrinsics, torch.tensor([[9.5, 0, 4], [0, 9, 3], [0, 0, 1]]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a.png,b.png", "header row"), (b"rgb,depth\na.png,", "line 2"), ("rgb,depth".encode("utf-16"), "UTF-8")],
)
def test_invalid_manifest_error_names_the_cause(tmp_path, content, cause):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        open_dataset(tmp_path / "pairs.csv")


def test_real_directories(shared):
    kitchen = open_dataset(shared / "kitchen")
    val = open_dataset(shared / "nyuv2", "val")
    assert (len(kitchen), len(val), kitchen[1].id, val[0].id) == (40, 157, "frame-000025", "0009")
    assert kitchen[0].intrinsics[0, 0] == 585 and kitchen[-1].depth.max() < 10
    assert (val.info.ignore_label, val.info.class_names[1], val[0].labels.shape) == (0, "wall", (480, 640))
    assert open_dataset(shared / "formats/arkit_iphone")[0].depth.shape == (1, 1440, 1920)
