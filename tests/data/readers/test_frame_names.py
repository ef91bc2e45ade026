"""Which files form a frame, given names that resemble roles, timestamps or other frames."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl.data.converters.depth_estimation import _find_colour_files
from rgbd_ssl.data.readers.columns import select_columns
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.names import parse_name, parse_stem
from rgbd_ssl.data.readers.pairing import pair_by_name

NFC = "küche"
NFD = unicodedata.normalize("NFD", NFC)


def create_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def list_pairs(root):
    pairs, unpaired = pair_by_name(DirectoryIndex(root))
    return {pair.id: " ".join(pair[1:4]).strip() for pair in pairs}, unpaired


@pytest.mark.parametrize(
    ("colour", "depth", "labels"),
    [
        ("rgb/{}.png", "depth/{}.png", "labels/{}.png"),
        ("images/{}.jpg", "depth/{}_depth.png", "masks/{}_mask.png"),
        ("{}_rgb.png", "{}_depth.png", "{}_label.png"),
        ("color/{}.jpg", "depth/{}.png", "label-filt/{}.png"),
        ("color/{}.jpg", "depth_filled/{}.png", "labels_40/{}.png"),
    ],
)
@pytest.mark.parametrize(
    "frame_ids", [("1", "normal_2", "face_mask_3", "instance_3"), ("yaw-10", "yaw10", "yaw0"), ("कि_1", "का_1")]
)
def test_frame_ids_that_resemble_roles_are_paired(colour, depth, labels, frame_ids, tmp_path):
    expected = {frame_id: f"{colour} {depth} {labels}".replace("{}", frame_id) for frame_id in frame_ids}
    assert list_pairs(create_files(tmp_path, " ".join(expected.values()).split())) == (expected, [])


@pytest.mark.parametrize(
    ("expected", "unpaired"),
    [
        ({"2": "rgb/2.png depth/2.png", "normal_2": "rgb/normal_2.png depth/normal_2.png"}, ""),
        ({"normal/1": "rgb/normal/1.png depth/normal/1.png labels/normal/1.png"}, ""),
        ({"1": "rgb/1.png depth/1.png rgb/1_mask.png"}, "rgb/1_vis.png depth/1_vis.png depth/1_normal.png"),
        ({"1": "rgb/1.png depth/1.png"}, "rgb/vis/1.png depth/vis/1.png"),
        ({"scene-7": "rgb/scene-7.png depth/scene_7.png"}, ""),
        (
            {"yaw-5": "rgb/yaw-5.png depth/yaw-5.png", "yaw5": "rgb/yaw5.png depth/yaw5.png"},
            "rgb/yaw-9.png depth/yaw9.png",
        ),
        ({NFC: f"rgb/{NFC}.png depth/{NFD}.png labels/{NFD}.png"}, ""),
        ({NFD: f"{NFD}.jpg {NFC}.png"}, ""),
        ({f"{NFD}/1": f"rgb/{NFD}/1.png depth/{NFC}/1.png labels/{NFC}/1.png"}, ""),
        ({}, "rgb/take1.0003.png depth/take1.0150.png"),
        ({}, "rgb/take_1.0003.png depth/take_1.0004.png"),
        ({}, "rgb/1.0003.png rgb/1.0004.png depth/1.0005.png"),
        ({}, "rgb/20240131120000.png depth/20240131120007.png"),
        ({"0.100": "rgb/0.100.png depth/0.105.png"}, ""),
        ({"4075_3017.423": "rgb/4075_3017.423.png depth/4075_3017.424.png"}, ""),
        ({"v1.2_1700000000.100": "rgb/v1.2_1700000000.100.png depth/v1.2_1700000000.110.png"}, ""),
        ({}, "rgb/front_1700000000.100.png depth/wrist_1700000000.100.png"),
        ({}, "front_rgb.png wrist_depth.png"),
        ({}, "rgb_front/1.png depth_wrist/1.png"),
        ({"photo": "photo.jpg depth.png"}, ""),
        ({"wrist/1": "rgb_wrist/1.png depth_wrist/1.png"}, "rgb_front/1.png labels_front/1.png"),
        ({"1": "rgb/1.png depth/1.png"}, "labels/2.png"),
        ({"1": "rgb/1.png depth/1.png"}, "labels_13/1.png labels_40/1.png"),
        ({"1": "rgb/1.png depth/1.png"}, "labels/1.png labels/1.tif labels/1.npy masks/1.png"),
    ],
)
def test_files_are_paired_or_reported(expected, unpaired, tmp_path):
    create_files(tmp_path, " ".join([*expected.values(), unpaired]).split())
    assert list_pairs(tmp_path) == (expected, sorted(unpaired.split()))


@given(st.text())
def test_names_are_equal_in_both_normal_forms(text):
    assert parse_name(unicodedata.normalize("NFD", text)) == parse_name(unicodedata.normalize("NFC", text))


@given(st.lists(st.sampled_from(["rgb", "Depth", "aligned", "frame", "x", "_", "-", ".", "0", "07", "²", "é"])))
def test_parse_stem_equals_parse_name(parts):
    stem = "".join(parts)
    assert parse_stem(stem) == parse_name(stem)


def test_depth_estimation_keeps_every_colour_image(tmp_path):
    expected = {
        "rgb/1.png": "rgb/1_mask.png",
        "rgb/face_mask_3.png": "labels/face_mask_3.png",
        "rgb/normal_2.png": "",
        "rgb/yaw-10.png": "labels/yaw-10.png",
        "rgb/yaw10.png": "labels/yaw10.png",
    }
    create_files(tmp_path, [*expected, *filter(None, expected.values()), "rgb/1_vis.png"])
    assert _find_colour_files(DirectoryIndex(tmp_path)) == expected


def test_columns_belong_to_one_camera():
    front_column, wrist_column, depth = (f"observation.images.{name}" for name in ("front", "wrist", "wrist_depth"))
    assert select_columns([front_column, wrist_column, depth], "table") == (
        {"": {"colour": wrist_column, "depth": depth}},
        [front_column],
    )
    assert select_columns(["image", "raw_depth", "depth", "label_40"], "table") == (
        {"": {"colour": "image", "depth": "depth", "labels": "label_40"}},
        ["raw_depth"],
    )
    assert select_columns(["rgb", "depth_filled"], "table").by_camera[""]["depth"] == "depth_filled"
    assert select_columns([front_column, f"{front_column}_depth", wrist_column, depth], "table").by_camera == {
        "front": {"colour": front_column, "depth": f"{front_column}_depth"},
        "wrist": {"colour": wrist_column, "depth": depth},
    }
    for columns in ([front_column, depth], [front_column, wrist_column, "depth"]):
        with pytest.raises(ValueError, match="cameras with both colour and depth"):
            select_columns(columns, "table")


@pytest.mark.parametrize("prefix", ["", "out/"])
def test_predictions_are_neither_labels_nor_frames(prefix, tmp_path):
    outputs = [f"{prefix}masks/1.png", f"{prefix}overlays/1.jpg", "boxes/pictures/1.jpg", "new/labels/1.png"]
    outputs += ["new/.rgbd-ssl-output.json", "run/config.yaml", "run/state.safetensors", "run/rgb/1.png"]
    create_files(tmp_path, ["rgb/1.png", "depth/1.png", *outputs])
    (tmp_path / prefix / "masks/classes.txt").write_text("# Masks predicted by rgbd-ssl, format 1\n0 floor\n")
    (tmp_path / "boxes/predictions.json").write_text(json.dumps([{"frame": "1", "category_name": "chair"}]))
    assert list_pairs(tmp_path) == ({"1": "rgb/1.png depth/1.png"}, [])


def test_masks_with_a_user_class_list_are_labels(tmp_path):
    create_files(tmp_path, ["rgb/1.png", "depth/1.png", "masks/1.png", "masks/classes.txt", "config.yaml"])
    assert list_pairs(tmp_path) == ({"1": "rgb/1.png depth/1.png masks/1.png"}, [])


@pytest.mark.parametrize(
    ("symlinks", "frame_ids"),
    [
        ({"latest": "take1"}, ["take1/1"]),
        ({"latest/rgb": "../take1/rgb", "latest/depth": "../take1/depth"}, ["take1/1"]),
        ({"take1/color": "rgb"}, ["take1/1"]),
        ({"take2": "../external", "latest": "take2"}, ["take1/1", "take2/1"]),
        ({"train/take1": "../take1"}, ["train/take1/1"]),
        ({"fog/depth": "../take1/depth", "fog/rgb": "../../external/rgb"}, ["fog/1", "take1/1"]),
    ],
)
def test_a_symlinked_directory_is_listed_once(symlinks, frame_ids, tmp_path):
    create_files(
        tmp_path, [f"{scene}/{role}/1.png" for scene in ("data/take1", "external") for role in ("rgb", "depth")]
    )
    for link, target in symlinks.items():
        (tmp_path / "data" / link).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / link).symlink_to(target)
    pairs, unpaired = list_pairs(tmp_path / "data")
    assert (sorted(pairs), unpaired) == (frame_ids, [])


def test_symlinks_can_assign_roles(tmp_path):
    create_files(tmp_path, ["camera0/1.png", "camera1/1.png"])
    (tmp_path / "rgb").symlink_to("camera0")
    (tmp_path / "depth").symlink_to("camera1")
    assert list_pairs(tmp_path) == ({"1": "rgb/1.png depth/1.png"}, [])
