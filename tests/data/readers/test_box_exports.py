import json

import numpy as np
import pytest
from helpers import create_colour, create_millimetres, save_array
from scipy.spatial.transform import Rotation

from rgbd_ssl import open_dataset
from rgbd_ssl.data.converters.packing import pack_dataset
from rgbd_ssl.geometry.boxes import CORNER_SIGNS

SIZE = (48, 64)
CENTRE = np.array([0.0, 0.0, 2.0])
BOX_SIZE = np.array([0.9, 0.7, 0.8])
ANGLES = np.array([0.1, 0.2, 0.4])
CLOUD_TO_CAMERA = {
    "optical": np.eye(3),
    "OpenGL": np.diag([1.0, -1, -1]),
    "ROS": np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]),
}


@pytest.fixture
def root(tmp_path):
    """Two frames of a wall with an object at `CENTRE`."""
    depth = create_millimetres(4000, SIZE)
    depth[14:34, 22:42] = 1900
    for index in range(2):
        save_array(tmp_path / f"rgb/{index}.png", create_colour(size=SIZE))
        save_array(tmp_path / f"depth/{index}.png", depth)
    (tmp_path / "intrinsics.txt").write_text("50 50 32 24")
    (tmp_path / "label").mkdir()
    return tmp_path


def name_axes(values, names="xyz"):
    return dict(zip(names, np.asarray(values).tolist(), strict=True))


def compute_corners(centre, rotation):
    return centre + rotation.apply(np.array(CORNER_SIGNS) * BOX_SIZE / 2)


def write_label_cloud(root, centre, angles):
    box = {"centroid": name_axes(centre), "dimensions": name_axes(BOX_SIZE, ("length", "width", "height"))}
    objects = [box | {"name": "cart", "rotations": name_axes(angles)}]
    (root / "label/1.json").write_text(json.dumps({"filename": "1.ply", "objects": objects}))


def assert_corners(frames, expected):
    actual = frames[1].boxes.corners()[0].numpy()
    assert np.linalg.norm(actual[:, None] - expected, axis=2).min(0).max() < 1e-5
    assert frames[1].boxes.rotations[0, 1, 1] > 0.8


@pytest.mark.parametrize("convention", CLOUD_TO_CAMERA)
def test_label_cloud_axes_are_found_from_the_depth(root, convention):
    to_camera = CLOUD_TO_CAMERA[convention]
    write_label_cloud(root, CENTRE @ to_camera, np.degrees(ANGLES))
    frames = open_dataset(root)
    assert_corners(frames, compute_corners(CENTRE @ to_camera, Rotation.from_euler("xyz", ANGLES)) @ to_camera.T)
    assert (frames[0].boxes, frames.info.class_names, frames.info.unused_files) == (None, ["cart"], {})
    assert "assumed" in frames.info.notes[0]
    assert frames.get_annotations().objects["image"].tolist() == [1]
    assert frames[::-1].has_boxes() and frames[:].has_boxes()
    assert [frame.id for frame in frames.select_annotated()] == ["1"]


def test_label_cloud_radians_vertices_and_kitti(root):
    write_label_cloud(root, CENTRE, ANGLES)
    with pytest.raises(ValueError, match="either degrees or radians"):
        open_dataset(root)
    (root / "label/_classes.json").write_text('{"format": "centroid_rel"}')
    corners = compute_corners(CENTRE, Rotation.from_euler("xyz", ANGLES))
    assert_corners(open_dataset(root), corners)
    objects = [{"name": "cart", "vertices": corners[[0, 3, 2, 1, 4, 7, 6, 5]].tolist()}]
    (root / "label/1.json").write_text(json.dumps({"filename": "1.ply", "objects": objects}))
    assert_corners(open_dataset(root), corners)
    (root / "label/1.json").unlink()
    (root / "label/_classes.json").write_text('{"format": "kitti_untransformed"}')
    (root / "label/1.txt").write_text("cart 0 0 0 0 0 0 0 0.8 0.7 0.9 0 0 2 0.4\n")
    assert_corners(open_dataset(root), compute_corners(CENTRE, Rotation.from_euler("z", 0.4)))


def test_sustech_boxes_need_their_extrinsic_in_another_frame(root):
    extrinsic = np.eye(4)
    extrinsic[:3] = np.c_[CLOUD_TO_CAMERA["ROS"], [5, 1, -3]]
    centre = (np.linalg.inv(extrinsic) @ [*CENTRE, 1])[:3]
    pose = {"position": name_axes(centre), "scale": name_axes(BOX_SIZE), "rotation": name_axes(ANGLES)}
    (root / "label/1.json").write_text(json.dumps([{"obj_id": "1", "obj_type": "Car", "psr": pose}]))
    with pytest.raises(ValueError, match="SUSTechPOINTS boxes.*unknown coordinate frame"):
        open_dataset(root)
    (root / "calib/camera").mkdir(parents=True)
    (root / "calib/camera/front.json").write_text(json.dumps({"extrinsic": extrinsic.ravel().tolist()}))
    corners = compute_corners(centre, Rotation.from_euler("XYZ", ANGLES))
    frames = open_dataset(root)
    assert_corners(frames, corners @ extrinsic[:3, :3].T + extrinsic[:3, 3])
    assert frames.info.notes == []


def test_a_packed_frame_without_a_box_file_stays_unannotated(root, tmp_path_factory):
    write_label_cloud(root, CENTRE, np.degrees(ANGLES))
    output_directory = tmp_path_factory.mktemp("packed")
    pack_dataset(root, output_directory, None, None)
    frames = open_dataset(output_directory)
    assert frames[0].boxes is None and [frame.id for frame in frames.select_annotated()] == ["1"]
    assert frames.get_annotations().objects["image"].tolist() == [1]
    assert_corners(frames, compute_corners(CENTRE, Rotation.from_euler("xyz", ANGLES)))


def test_bop_visible_masks_are_labels(tmp_path):
    scene = tmp_path / "test/000001"
    for index in range(2):
        save_array(scene / f"rgb/{index:06d}.png", create_colour())
        save_array(scene / f"depth/{index:06d}.png", create_millimetres())
    camera = {"cam_K": [8, 0, 4, 0, 8, 3, 0, 0, 1], "depth_scale": 1}
    (scene / "scene_camera.json").write_text(json.dumps({"0": camera, "1": camera}))
    poses = [{"obj_id": object_id} for object_id in (8, 5, 8)]
    (scene / "scene_gt.json").write_text(json.dumps({"0": poses, "1": poses}))
    for column in range(3):
        mask = np.zeros((6, 8), np.uint8)
        mask[:, column] = 255
        path = save_array(scene / f"mask_visib/000000_{column:06d}.png", mask)
    frames = open_dataset(tmp_path)
    names = [frames.info.class_names[index] for index in frames[0].labels[0, :4]]
    assert names == ["obj_000008", "obj_000005", "obj_000008", "background"]
    assert (frames[1].labels, frames.has_labels(1), frames.info.unused_files) == (None, False, {})
    fingerprint = frames.get_fingerprint(0)
    save_array(path, mask.repeat(2, 0).repeat(2, 1))
    assert frames.get_fingerprint(0) != fingerprint
