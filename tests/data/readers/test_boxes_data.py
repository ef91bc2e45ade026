import json
import shutil

import numpy as np
import pytest
import torch
from helpers import create_colour, create_millimetres, save_array
from PIL import Image

from rgbd_ssl import cli, open_dataset, read_depth
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES
from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.scenes import SceneFrames

BOX = {"category": "mug", "center": [0, 0, 2], "size": [1, 1, 2], "R": np.eye(3).tolist()}


def write_box_list(directory, boxes=(BOX,), **frame_fields):
    save_array(directory / "a.png", create_colour(size=(60, 80)))
    save_array(directory / "b.png", create_millimetres(size=(60, 80)))
    frame = {"rgb": "a.png", "depth": "b.png", "boxes": boxes}
    (directory / "boxes.json").write_text(json.dumps({"K": [40, 40, 39.5, 29.5], "frames": [frame | frame_fields]}))
    return directory


def find_points_inside(frame, margin):
    """(box_count, H * W) mask, true where a backprojected pixel is within `margin` metres of the box."""
    points = backproject_depth(frame.depth[None], frame.intrinsics[None])[0].flatten(1).T
    local = (points - frame.boxes.centres[:, None]) @ frame.boxes.rotations
    return (local.abs() <= frame.boxes.sizes[:, None] / 2 + margin).all(2)


def test_2d_boxes_and_truncation_are_derived(tmp_path):
    translated_boxes = [BOX | {"center": [x, 0, z]} for x, z in ((0, 2), (1.5, 2), (0, 0.5), (50, 2))]
    objects = open_dataset(write_box_list(tmp_path, translated_boxes)).get_annotations().objects
    assert objects["bounds"][0].tolist() == [19.5, 9.5, 59.5, 49.5]
    left = 39.5 + 40 / 3
    assert objects["truncation"][:2] == pytest.approx([0, 1 - (79 - left) / (119.5 - left)])
    assert objects["unreliable"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"size": [100, 200, 300]}, "in metres"),
        ({"R": np.diag([1, 1, -1]).tolist()}, "no rotation"),
        ({"center": [1, 2]}, "frame 1 has a wrong value"),
        ({"category": None}, "category null"),
        ({"category": " "}, "Give every box a category"),
    ],
)
def test_invalid_box_error_names_the_field(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(write_box_list(tmp_path, [BOX | overrides]))


def test_category_whitespace_is_normalised(tmp_path):
    boxes = [BOX | {"category": name} for name in ("tea cup", "tea\u00a0cup", " tea  cup\u200b")]
    assert open_dataset(write_box_list(tmp_path, boxes)).info.class_names == ["tea cup"]


def test_boxes_verify_or_contradict_the_depth_unit(tmp_path):
    box = BOX | {"center": [0, 0, 1.7], "size": [0.4, 0.4, 0.4]}
    assert open_dataset(write_box_list(tmp_path, [box])).info.unit_source == "verified"
    assert open_dataset(write_box_list(tmp_path, [box], depth_scale=1000)).info.unit_source == "stated"
    assert open_dataset(write_box_list(tmp_path, []) / "boxes.json").info.unit_source == "assumed"
    with pytest.raises(ValueError, match="1/5000 m is about 0.1. times the distance of the 3D boxes"):
        open_dataset(write_box_list(tmp_path, [box], depth_scale=5000))
    with pytest.raises(ValueError, match="mm is about [45].* times the distance of the 3D boxes"):
        open_dataset(write_box_list(tmp_path, [box | {"center": [0, 0, 0.32], "size": [0.1, 0.1, 0.1]}]))


def write_omni3d_split(json_directory, root, split, cameras=([40, 39.5, 29.5],)):
    """One 80×60 image under `root` per (focal length, cx, cy) in `cameras`."""
    images = []
    for index, (focal_length, cx, cy) in enumerate(cameras):
        image = {"id": index + 100 * len(split), "height": 60, "width": 80, "depth_scale": "mm"}
        image["K"] = [[focal_length, 0, cx], [0, focal_length, cy], [0, 0, 1]]
        image["file_path"] = f"küche/{split}{index}.jpg"
        image["depth_path"] = f"./küche/{split}{index}.png"
        save_array(root / image["file_path"], create_colour(size=(60, 80)))
        save_array(root / image["depth_path"], create_millimetres(size=(60, 80)))
        images.append(image)
    json_directory.mkdir(exist_ok=True)
    path = json_directory / f"rooms_{split}.json"
    path.write_text(json.dumps({"images": images, "categories": [], "annotations": []}))
    return path


def test_omni3d_counts_files_that_no_split_uses(tmp_path):
    json_path = write_omni3d_split(tmp_path, tmp_path, "train")
    write_omni3d_split(tmp_path, tmp_path, "val")
    save_array(tmp_path / "küche/unlisted.jpg", create_colour())
    (tmp_path / "take.bag").touch()
    for frames in (open_dataset(tmp_path), open_dataset(tmp_path, "val"), open_dataset(json_path)):
        assert frames.info.unused_files == {".bag": 1, ".jpg": 1}


def test_omni3d_does_not_list_a_shared_root(tmp_path):
    json_path = write_omni3d_split(tmp_path / "Omni3D", tmp_path, "train")
    save_array(tmp_path / "other_dataset/0.jpg", create_colour())
    assert open_dataset(json_path).info.unused_files == {}


@pytest.mark.parametrize(("camera", "remedy"), [([525, 319.5, 239.5], "639×479"), ([0.8, 0.5, 0.5], "normalised")])
def test_omni3d_rejects_intrinsics_of_another_resolution(tmp_path, camera, remedy):
    write_omni3d_split(tmp_path, tmp_path, "train", [[40, 39.5, 29.5]] * 3 + [camera])
    with pytest.raises(ValueError, match=f"train3.jpg .* do not fit images of 80×60.*{remedy}"):
        open_dataset(tmp_path)


def test_omni3d_accepts_the_principal_points_of_crops(tmp_path):
    write_omni3d_split(tmp_path, tmp_path, "train", [[525, 320 - offset, 240 - offset] for offset in (0, 20, 40)])
    assert [float(frame.intrinsics[0, 2]) for frame in open_dataset(tmp_path)] == [320, 300, 280]


def test_bop_poses_equal_the_published_boxes(shared):
    bop = open_dataset(shared / "boxes/bop_lmo/test")
    published = open_dataset(shared / "boxes/bop_lmo/boxes.json")
    assert torch.allclose(bop[0].boxes.corners(), published[0].boxes.corners(), atol=5e-4)
    annotations = bop.get_annotations()
    assert bop.info.class_names[0] == "obj_000001"
    assert annotations.find_ignored(TRAINING_IGNORE_RULES).tolist()[:2] == [True, False]
    silhouette_margins = (annotations.objects["bounds"][1] - [376, 226, 436, 317]) * [-1, -1, 1, 1]
    assert 0 < silhouette_margins.min() < silhouette_margins.max() < 45


@pytest.mark.parametrize("name", ["tum_cabinet", "sunrgbd", "nocs_real275", "bop_lmo"])
def test_real_boxes_contain_measured_points(shared, name):
    assert find_points_inside(open_dataset(shared / "boxes" / name)[0], 0).sum(1).min() > 50


def test_exported_scenes_open_as_omni3d(tmp_path, capsys):
    cli.main(["scenes", str(tmp_path / "s"), "--count=4", "--size", "60", "80"])
    frames = open_dataset(tmp_path / "s/Omni3D", "train")
    generated = SceneFrames(4, (60, 80), 0, 0.3)
    assert len(open_dataset(tmp_path / "s/Omni3D", "train+val")) == 5 and len(open_dataset(tmp_path / "s", "val")) == 1
    assert len(open_dataset(tmp_path / "s/Omni3D", "Training+validation")) == 5
    for column in frames.get_annotations().objects.dtype.names:
        assert np.allclose(frames.get_annotations().objects[column], generated.get_annotations().objects[column])
    for frame, expected in zip(frames, generated, strict=True):
        assert find_points_inside(frame, 2e-3).any(0)[expected.labels.flatten() > 2].all()
    upright = torch.cat([frame.boxes.rotations[:, 1, 1] for frame in frames])
    assert upright.min() < 0.9 < upright.median()
    cli.main(["inspect", str(tmp_path / "s/Omni3D/scenes_val.json"), f"--output={tmp_path}/sheet.png"])
    assert f"3D boxes:      {len(open_dataset(tmp_path / 's/Omni3D', 'val')[0].boxes)}" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="other scenes"):
        cli.main(["scenes", str(tmp_path / "s"), "--count=5"])


def test_omni3d_depth_converts_real_source_files(shared, tmp_path, capsys):
    formats = shared / "formats"
    hypersim = "hypersim/ai/images/scene_cam_00"
    arkit = "3dod/Training/7/7_frames/lowres_depth"
    copies = {
        "SUNRGBD/kv2/x/image/1.jpg": "sunrgbd_raw_kv2/0000144.jpg",
        "SUNRGBD/kv2/x/depth/other.png": "sunrgbd_raw_kv2/0000144.png",
        f"{hypersim}_geometry_hdf5/frame.0000.depth_meters.hdf5": "hypersim_hdf5/frame.0000.depth_meters.hdf5",
        f"{arkit}/7_1532.579.png": "arkit_iphone/arkit_depth.png",
    }
    for target, source in copies.items():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(formats / source, tmp_path / target)
    header = ",".join(f"M_cam_from_uv_{i}{j}" for i in range(3) for j in range(3))
    cameras = f"scene_name,{header}\nai,0.57735,0,0,0,0.43301,0,0,0,-1\n"
    (tmp_path / "hypersim/metadata_camera_parameters.csv").write_text(cameras)
    images = {
        "SUNRGBD": [("SUNRGBD/kv2/x//image/1.jpg", 530, 730)],
        "Hypersim": [(f"{hypersim}_final_preview/frame.0000.tonemap.jpg", 768, 1024)],
        "ARKitScenes": [(f"ARKitScenes/Training/7/{time}_00004419.jpg", 256, 192) for time in ("1532.580", "1600.000")],
    }
    (tmp_path / "Omni3D").mkdir()
    camera = [[886.81, 0, 512], [0, 886.81, 384], [0, 0, 1]]
    ids = iter(range(9))
    for name, dataset_images in images.items():
        entries = [
            {"id": next(ids), "file_path": path, "height": height, "width": width, "K": camera}
            for path, height, width in dataset_images
        ]
        content = {"info": {"name": name}, "images": entries, "categories": [], "annotations": []}
        for entry in entries:
            entry["src_90_rotate"] = 3 if name == "ARKitScenes" else 0
        (tmp_path / "Omni3D" / f"{name}_train.json").write_text(json.dumps(content))
        if name != "SUNRGBD":
            for path, *size in dataset_images:
                save_array(tmp_path / path, create_colour(size=size))
    with pytest.raises(ValueError, match="omni3d-depth"):
        open_dataset(tmp_path / "Omni3D/SUNRGBD_train.json")

    cli.main(["omni3d-depth", str(tmp_path)])
    assert "1 images are kept without depth" in capsys.readouterr().out
    assert "1600.000" in (tmp_path / "Omni3D_RGBD/unmatched.txt").read_text()
    arkit_frame, unmatched_frame, sun_frame, hypersim_frame = open_dataset(tmp_path / "Omni3D_RGBD", "train")
    clockwise = Image.open(formats / "arkit_iphone/arkit_depth.png").transpose(Image.Transpose.ROTATE_270)
    assert np.allclose(arkit_frame.depth[0], np.array(clockwise) / 1000) and not unmatched_frame.depth.any()
    assert float(sun_frame.depth[sun_frame.depth > 0].median()) == pytest.approx(2.397, abs=1e-3)
    lengths = read_depth(formats / "hypersim_hdf5/frame.0000.depth_meters.hdf5")
    assert float(hypersim_frame.depth[0, 0, 0]) == pytest.approx(
        float(lengths[0, 0]) * 886.81 / np.linalg.norm([511.5, 383.5, 886.81]), abs=1e-3
    )

    (tmp_path / arkit / "7_1532.579.png").rename(tmp_path / arkit / "7_1600.001.png")
    cli.main(["omni3d-depth", str(tmp_path)])
    assert all(frame.depth.any() for frame in open_dataset(tmp_path / "Omni3D_RGBD"))
