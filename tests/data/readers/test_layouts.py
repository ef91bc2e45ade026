import json
import shutil
from contextlib import suppress

import h5py
import numpy as np
import pytest
from helpers import create_colour, create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import colormaps
from PIL import Image
from scipy.io import savemat

from rgbd_ssl import open_dataset
from rgbd_ssl.data.converters.omni3d_depth import build_omni3d_depth
from rgbd_ssl.data.decoders.hypersim_cameras import read_scene_cameras
from rgbd_ssl.errors import InputError

CAMERA_HEADER = "scene_name," + ",".join(f"M_cam_from_uv_{i}{j}" for i in range(3) for j in range(3))
DEFAULT_CAMERA = [[0.57735, 0, 0], [0, 0.43301, 0], [0, 0, -1]]
SHIFTED_CAMERA = [[1, 0, 0.25], [0, 0.75, 0.25], [0, 0, -1]]
TILTED_CAMERA = [[0.592, 0, -0.036], [0, 0.443, 0.354], [0, 0.032, -1.026]]


def get_median_depth(frame):
    return float(frame.depth[frame.depth > 0].median())


def copy_file(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def write_hypersim_cameras(root, matrix):
    row = ",".join(["ai_001_001", *map(str, np.ravel(matrix))])
    (root / "metadata_camera_parameters.csv").write_text(f"{CAMERA_HEADER}\n{row}\n")


def write_hypersim_plane(root, matrix):
    """Write a plane at z = 3 m, 32×24 pixels, with the rays of Hypersim's own notebook."""
    u, v = np.meshgrid(np.linspace(-1 + 1 / 32, 1 - 1 / 32, 32), np.linspace(-1 + 1 / 24, 1 - 1 / 24, 24)[::-1])
    rays = np.dstack([u, v, np.ones_like(u)]) @ np.transpose(matrix)
    images = root / "ai_001_001/images"
    save_array(images / "scene_cam_00_final_preview/frame.0000.tonemap.jpg", create_colour(size=(24, 32)))
    (images / "scene_cam_00_geometry_hdf5").mkdir()
    with h5py.File(images / "scene_cam_00_geometry_hdf5/frame.0000.depth_meters.hdf5", "w") as file:
        file["dataset"] = np.linalg.norm(rays * -3 / rays[..., 2:], axis=2).astype(np.float32)


def write_omni3d_image(root, name, file_path, size, **fields):
    image = {"id": 0, "file_path": file_path, "height": size[0], "width": size[1]}
    image |= {"K": [[28, 0, size[1] / 2], [0, 28, size[0] / 2], [0, 0, 1]], **fields}
    (root / "Omni3D").mkdir()
    (root / "Omni3D" / f"{name}_train.json").write_text(
        json.dumps({"images": [image], "categories": [], "annotations": []})
    )
    save_array(root / file_path, create_colour(size=size))


def test_tum_pairs_by_time(tmp_path):
    for time in ("1.00", "1.03", "2.00"):
        save_array(tmp_path / f"rgb/{time}.png", create_colour(size=(480, 640)))
    for time, stored in (("1.025", 10000), ("2.5", 5000)):
        save_array(tmp_path / f"depth/{time}.png", create_millimetres(stored, (480, 640)))
    for modality in ("rgb", "depth"):
        lines = [f"{path.stem} {modality}/{path.name}" for path in (tmp_path / modality).iterdir()]
        (tmp_path / f"{modality}.txt").write_text("\n".join(["# freiburg3", *lines]))
    frames = open_dataset(tmp_path)
    assert [(frame.id, get_median_depth(frame)) for frame in frames] == [("1.03", 2.0)]
    assert len(frames.info.unpaired) == 3 and frames[0].intrinsics[0, 0] == pytest.approx(535.4)


def test_kitti_pairs_drives_and_selections(tmp_path):
    drive = "2011_09_26_drive_0001_sync"
    save_array(tmp_path / f"raw/2011_09_26/{drive}/image_02/data/0000000005.png", create_colour())
    (tmp_path / "raw/2011_09_26/calib_cam_to_cam.txt").write_text("P_rect_02: 7.2e+02 0 4 44 0 720 3 0.2 0 0 1 0.002")
    save_array(tmp_path / f"train/{drive}/proj_depth/groundtruth/image_02/0000000005.png", create_millimetres(2560))
    save_array(tmp_path / f"train/{drive}/proj_depth/velodyne_raw/image_02/0000000005.png", create_millimetres(256))
    selection = tmp_path / "depth_selection/val_selection_cropped"
    save_array(selection / f"image/{drive}_image_0000000009_image_03.png", create_colour())
    save_array(
        selection / f"groundtruth_depth/{drive}_groundtruth_depth_0000000009_image_03.png", create_millimetres(5120)
    )
    (selection / "intrinsics").mkdir()
    (selection / f"intrinsics/{drive}_image_0000000009_image_03.txt").write_text("700 0 4 0 700 3 0 0 1")
    assert [(get_median_depth(frame), frame.intrinsics[0, 0]) for frame in open_dataset(tmp_path)] == [
        (20, 700),
        (10, 720),
    ]
    assert [get_median_depth(frame) for frame in open_dataset(tmp_path, "train")] == [10]


def test_bop_scales_each_image(tmp_path):
    scene = tmp_path / "train_pbr/000001"
    camera = [9, 0, 4, 0, 9, 3, 0, 0, 1]
    for image_id in (0, 1):
        save_array(scene / f"rgb/{image_id:06d}.jpg", create_colour())
        save_array(scene / f"depth/{image_id:06d}.png", create_millimetres(10000))
    cameras = {"0": {"cam_K": camera, "depth_scale": 0.1}, "1": {"cam_K": camera, "depth_scale": 0.25}}
    (scene / "scene_camera.json").write_text(json.dumps(cameras))
    assert [get_median_depth(frame) for frame in open_dataset(tmp_path, "train_pbr")] == [1, 2.5]


def test_bop_with_several_cameras(tmp_path):
    scene = tmp_path / "val/000001"
    pose = {"obj_id": 1, "cam_R_m2c": [1, 0, 0, 0, 1, 0, 0, 0, 1]}
    for name, modality, scale, width in (("cam1", "rgb", 0.1, 8), ("photoneo", "gray", 0.2, 16)):
        save_array(scene / f"{modality}_{name}/000000.png", create_colour(size=(6, width)))
        save_array(scene / f"depth_{name}/000000.png", create_millimetres(10000, (6, width)))
        camera = {"cam_K": [width, 0, width / 2, 0, width, 3, 0, 0, 1], "depth_scale": scale}
        (scene / f"scene_camera_{name}.json").write_text(json.dumps({"0": camera}))
        (scene / f"scene_gt_{name}.json").write_text(json.dumps({"0": [pose | {"cam_t_m2c": [0, 0, 10000 * scale]}]}))
        (scene / f"scene_gt_info_{name}.json").write_text(json.dumps({"0": [{"visib_fract": scale}]}))
    (tmp_path / "models").mkdir()
    extents = {f"{part}_{axis}": value for part, value in (("min", -50), ("size", 100)) for axis in "xyz"}
    (tmp_path / "models/models_info.json").write_text(json.dumps({"1": extents}))
    frames = open_dataset(tmp_path)
    actual = [
        (get_median_depth(frame), frame.intrinsics[0, 0], frame.boxes.centres[0, 2], frame.recording)
        for frame in frames
    ]
    assert actual == [(1, 8, 1, "val/000001"), (2, 16, 2, "val/000001")]
    assert frames.get_annotations().images["size"].tolist() == [[6, 8], [6, 16]]
    assert frames.get_annotations().objects["visibility"].tolist() == [0.1, 0.2]
    (scene / "scene_gt_cam1.json").unlink()
    with pytest.raises(InputError, match="scene_gt_cam1.json does not exist"):
        open_dataset(tmp_path).get_annotations()


def test_sun_with_its_official_split(tmp_path):
    for name in ("kv1/b3do/img_1", "kv2/data/img_2"):
        save_array(tmp_path / f"SUNRGBD/{name}/image/a.jpg", create_colour())
        save_array(tmp_path / f"SUNRGBD/{name}/depth/b_abs.png", create_millimetres(2000 << 3))
        save_array(tmp_path / f"SUNRGBD/{name}/depth_bfx/b_abs.png", create_millimetres(1))
    listed = np.array(["/n/fs/sun3d/data/SUNRGBD/kv2/data/img_2/"], dtype=object)
    savemat(tmp_path / "allsplit.mat", {"alltrain": listed})
    assert [get_median_depth(frame) for frame in open_dataset(tmp_path)] == [2, 2]
    assert [frame.id for frame in open_dataset(tmp_path / "SUNRGBD", "train")] == ["kv2/data/img_2"]
    assert [frame.id for frame in open_dataset(tmp_path / "SUNRGBD", "Training")] == ["kv2/data/img_2"]


def test_hypersim_converts_ray_lengths_to_planar_depth(tmp_path):
    rows, columns = np.mgrid[:768, :1024]
    lengths = 3 * np.sqrt((columns + 0.5 - 512) ** 2 + (rows + 0.5 - 384) ** 2 + 886.81**2) / 886.81
    lengths[0, 0] = np.nan
    images = tmp_path / "ai_001_001/images"
    save_array(images / "scene_cam_00_final_preview/frame.0000.tonemap.jpg", create_colour(size=(768, 1024)))
    (images / "scene_cam_00_geometry_hdf5").mkdir()
    with h5py.File(images / "scene_cam_00_geometry_hdf5/frame.0000.depth_meters.hdf5", "w") as file:
        file["dataset"] = lengths.astype(np.float16)
    write_hypersim_cameras(tmp_path, DEFAULT_CAMERA)
    frame = open_dataset(tmp_path)[0]
    assert frame.depth[0, 0, 0] == 0 and frame.recording == "ai_001_001"
    np.testing.assert_allclose(frame.depth.flatten()[1:], 3, atol=2e-3)


@pytest.mark.parametrize("matrix", [SHIFTED_CAMERA, TILTED_CAMERA])
def test_hypersim_uses_each_scenes_camera(tmp_path, matrix):
    root = tmp_path / "hypersim"
    write_hypersim_plane(root, matrix)
    file_path = "hypersim/ai_001_001/images/scene_cam_00_final_preview/frame.0000.tonemap.jpg"
    write_omni3d_image(tmp_path, "Hypersim", file_path, (24, 32))
    # A file in the obsolete depth directory must not be reused.
    save_array((tmp_path / "Omni3D_RGBD/depth" / file_path).with_suffix(".png"), create_millimetres(size=(24, 32)))
    for load_directory, directory in ((open_dataset, root), (build_omni3d_depth, tmp_path)):
        with pytest.raises(InputError, match="Download metadata_camera_parameters.csv"):
            load_directory(directory)
    write_hypersim_cameras(root, matrix)
    for directory in (root, root / "ai_001_001", build_omni3d_depth(tmp_path)):
        np.testing.assert_allclose(open_dataset(directory)[0].depth, 3, atol=1e-4)


def test_hypersim_intrinsics_follow_the_lens_shift(tmp_path):
    write_hypersim_plane(tmp_path, SHIFTED_CAMERA)
    write_hypersim_cameras(tmp_path, SHIFTED_CAMERA)
    frames = open_dataset(tmp_path)
    # The camera looks right and up by 0.25 of its 16-pixel focal length.
    np.testing.assert_allclose(frames[0].intrinsics, [[16, 0, 11.5], [0, 16, 15.5], [0, 0, 1]], atol=1e-4)
    write_hypersim_cameras(tmp_path, DEFAULT_CAMERA)
    assert open_dataset(tmp_path).get_fingerprint(0) != frames.get_fingerprint(0)


@given(cells=st.lists(st.sampled_from(["1", "-1", "0", "nan", "", "x", '"', "\r", "\0"]), max_size=10))
def test_damaged_hypersim_cameras_raise_input_error(tmp_path_factory, cells):
    root = tmp_path_factory.mktemp("cameras")
    (root / "metadata_camera_parameters.csv").write_text(f"{CAMERA_HEADER}\n" + ",".join(["a", *cells]))
    with suppress(InputError):
        assert np.isfinite(read_scene_cameras(root, ["a"])["a"]).all()


@pytest.mark.parametrize("quarter_turns", range(4))
def test_arkit_depth_is_rotated_by_src_90_rotate(tmp_path, quarter_turns):
    stored = np.arange(1000, 1048, dtype=np.uint16).reshape(6, 8)
    save_array(tmp_path / "3dod/Training/7/7_frames/lowres_depth/7_1.500.png", stored)
    (tmp_path / "3dod/metadata.csv").write_text("video_id,sky_direction\n7,Down\n")
    expected = np.array(
        Image.fromarray(stored).rotate(90 * quarter_turns, expand=True)
    )  # Pillow rotates counter-clockwise.
    file_path = "ARKitScenes/Training/7/1.500_00000001.jpg"
    write_omni3d_image(tmp_path, "ARKitScenes", file_path, expected.shape, src_90_rotate=quarter_turns)
    np.testing.assert_allclose(open_dataset(build_omni3d_depth(tmp_path))[0].depth[0], expected / 1000, rtol=1e-6)


@pytest.mark.parametrize(
    ("directories", "expected"), [(["label-filt"], 1163), (["label"], 7), (["label", "label-filt"], 1163)]
)
@pytest.mark.parametrize(
    "names", [("color/12.jpg", "depth/12.png"), ("frame-000012.color.jpg", "frame-000012.depth.png")]
)
def test_scannet_labels_are_paired(tmp_path, names, directories, expected):
    scene = tmp_path / "scene0000_00"
    save_array(scene / names[0], create_colour())
    save_array(scene / names[1], create_millimetres())
    (scene / "_info.txt").write_text("m_versionNumber = 4")
    for name in directories:
        save_array(scene / name / "12.png", np.full((6, 8), 7 if name == "label" else 1163, np.uint16))
    (frame,) = open_dataset(tmp_path)
    assert frame.labels.unique().tolist() == [expected]


@pytest.mark.parametrize(("size", "focal"), [((968, 1296), 1170), ((480, 640), 1170 * 640 / 1296)])
def test_scannet_intrinsics_follow_the_exported_size(tmp_path, size, focal):
    save_array(tmp_path / "scene0000_00/color/0.jpg", create_colour(size=size))
    save_array(tmp_path / "scene0000_00/depth/0.png", create_millimetres(size=(480, 640)))
    (tmp_path / "scene0000_00/intrinsic").mkdir()
    (tmp_path / "scene0000_00/intrinsic/intrinsic_color.txt").write_text("1170 0 647 0\n0 1170 483 0\n0 0 1 0\n0 0 0 1")
    frame = open_dataset(tmp_path)[0]
    assert (frame.depth.shape[1:], get_median_depth(frame)) == (size, 1.5)
    assert frame.intrinsics[0, 0] == pytest.approx(focal)


def test_dformer_depth_is_relative_linear_and_without_holes(tmp_path):
    ramp = np.linspace(0, 1, 48).reshape(6, 8)
    save_array(tmp_path / "RGB/0.jpg", create_colour())
    save_array(tmp_path / "Depth/0.png", colormaps["Greys_r"](ramp, bytes=True))
    save_array(tmp_path / "Label/0.png", np.ones((6, 8), np.uint8))
    (tmp_path / "test.txt").write_text("RGB/0.jpg Label/0.png")
    frames = open_dataset(tmp_path, "test")
    assert (frames[0].depth_kind, frames.info.ignore_label) == ("relative", 0)
    np.testing.assert_allclose(frames[0].depth[0], 1 + 3 * ramp, atol=0.05)


def test_cmx_takes_depth_from_hha_disparity(tmp_path):
    hha = create_colour(200)
    hha[:, 4:, 0] = 50
    save_array(tmp_path / "RGB/0.jpg", create_colour())
    save_array(tmp_path / "HHA/0.png", hha)
    save_array(tmp_path / "Label/0.png", np.ones((6, 8), np.uint8))
    frame = open_dataset(tmp_path)[0]
    assert frame.depth_kind == "relative" and frame.depth[0, 0, -1] / frame.depth[0, 0, 0] == pytest.approx(4)


def test_nyu_mat_with_splits_and_class_mapping(tmp_path):
    depths = np.random.default_rng(0).uniform(1, 5, (3, 6, 8)).astype(np.float32)
    images = np.random.default_rng(1).integers(0, 255, (3, 3, 6, 8), np.uint8)
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["depths"] = depths.swapaxes(-1, -2)
        file["images"] = images.swapaxes(-1, -2)
        file["labels"] = np.full((3, 8, 6), 3, np.uint16)
        file["#refs#/a"] = np.array([[ord(letter)] for letter in "den"], np.uint16)
        file.create_dataset("scenes", data=[[file["#refs#/a"].ref] * 3], dtype=h5py.ref_dtype)
    savemat(tmp_path / "splits.mat", {"trainNdxs": [[1], [2]], "testNdxs": [[3]]})
    savemat(tmp_path / "classMapping40.mat", {"mapClass": np.array([[40, 40, 7]], np.uint8)})
    (frame,) = open_dataset(tmp_path, "test")
    assert (frame.id, frame.recording, frame.labels.unique().tolist()) == ("0003", "den", [7])
    np.testing.assert_array_equal(frame.depth[0], depths[2])
    np.testing.assert_array_equal(frame.rgb, images[2])
    assert [frame.id for frame in open_dataset(tmp_path, "Training")] == ["0001", "0002"]
    assert [open_dataset(tmp_path, None, unit).info.unit_source for unit in (None, "m")] == ["stated", "specified"]


def test_real_files_in_their_layouts(shared, tmp_path):
    formats = shared / "formats"
    assert [get_median_depth(frame) for frame in open_dataset(formats / "tum_fr1_rpy")] == pytest.approx(
        [1.2204, 1.2978, 0.779]
    )
    assert open_dataset(shared / "boxes/bop_lmo", "test")[0].intrinsics[0, 0] == pytest.approx(572.4114)
    copy_file(formats / "sunrgbd_raw_kv2/0000144.jpg", tmp_path / "SUNRGBD/kv2/a/image/0000144.jpg")
    copy_file(formats / "sunrgbd_raw_kv2/0000144.png", tmp_path / "SUNRGBD/kv2/a/depth/0000144.png")
    assert get_median_depth(open_dataset(tmp_path / "SUNRGBD")[0]) == pytest.approx(2.397)
    copy_file(formats / "kitti/rgb/0000000005.png", tmp_path / "kitti/image/0000000005.png")
    copy_file(formats / "kitti/depth/0000000005.png", tmp_path / "kitti/velodyne_raw/0000000005.png")
    assert get_median_depth(open_dataset(tmp_path / "kitti")[0]) == pytest.approx(13.8438, abs=0.01)
