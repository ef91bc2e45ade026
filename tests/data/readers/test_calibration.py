import json

import cv2
import numpy as np
import pytest
import yaml
from helpers import create_colour, create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st
from rigs import (
    COLOUR_MATRIX,
    DEPTH_MATRIX,
    DEPTH_TO_COLOUR,
    SIZE,
    compute_agreement,
    write_rig_frames,
)

from rgbd_ssl import open_dataset
from rgbd_ssl.data.decoders.calibration_files import read_calibration_file
from rgbd_ssl.errors import InputError
from rgbd_ssl.geometry.registration import Calibration, Camera

DISTORTION = (0.02, -0.01, 0.001, 0.002)
MATRICES = {"color": COLOUR_MATRIX, "depth": DEPTH_MATRIX}
ROTATION = DEPTH_TO_COLOUR[:3, :3]
TRANSLATION = DEPTH_TO_COLOUR[:3, 3]
BODY_TO_COLOUR = np.array([[0, -1, 0, 0.3], [0, 0, -1, 0.1], [1, 0, 0, 0.2], [0, 0, 0, 1.0]])


def list_values(role):
    return MATRICES[role][[0, 1, 0, 1], [0, 1, 2, 2]].tolist()


def create_matrix_node(matrix):
    return {"rows": len(matrix), "cols": len(matrix[0]), "data": np.ravel(matrix).tolist()}


def create_realsense():
    cameras = {
        f"{role}_intrinsics": dict(zip(("fx", "fy", "ppx", "ppy"), list_values(role), strict=True))
        | {"width": 160, "height": 120, "model": "distortion.brown_conrady", "coeffs": [*DISTORTION, 0]}
        for role in MATRICES
    }
    extrinsics = {"rotation": ROTATION.T.ravel().tolist(), "translation": TRANSLATION.tolist()}
    return {"camera_params.json": json.dumps(cameras | {"extrinsics": extrinsics})}


def create_realsense_listing():
    text = "Intrinsic Parameters:\n"
    for role, scale in (("depth", 2), ("depth", 1), ("color", 1), ("color", 4)):
        fx, fy, cx, cy = np.multiply(list_values(role), scale)
        text += (
            f' Intrinsic of "{role.title()}" / {160 * scale}x{120 * scale} / {{Z16}}\n  Width: \t{160 * scale}\n'
            f"  Height: \t{120 * scale}\n  PPX: \t{cx}\n  PPY: \t{cy}\n  Fx: \t{fx}\n  Fy: \t{fy}\n"
            "  Distortion: \tBrown Conrady\n  Coeffs: \t0.02 \t-0.01 \t0.001 \t0.002 \t0 \n  FOV (deg): \t55 x 42\n\n"
        )
    for names, transform in (('"Color"\t To\t "Depth"', np.eye(4)), ('"Depth"\t To\t "Color"', DEPTH_TO_COLOUR)):
        rows = "\n".join("  ".join(map(str, row)) for row in transform[:3, :3])
        translation = "  ".join(map(str, transform[:3, 3]))
        text += f"Extrinsic from {names} :\n Rotation Matrix:\n{rows}\n\n Translation Vector: {translation}\n\n"
    return {"calibration.txt": text}


def create_ros(is_message):
    files = {}
    for role, matrix in MATRICES.items():
        document = {
            "image_width": 160,
            "image_height": 120,
            "camera_name": "camera",
            "camera_matrix": create_matrix_node(matrix),
            "distortion_coefficients": create_matrix_node([[*DISTORTION, 0]]),
            "rectification_matrix": create_matrix_node(np.eye(3)),
        }
        if is_message:
            document = {"header": {"frame_id": f"camera_{role}_optical_frame"}, "width": 160, "height": 120}
            document |= {"k": matrix.ravel().tolist(), "d": list(DISTORTION), "r": np.eye(3).ravel().tolist()}
            document["roi"] = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0}
        files[f"calib/{role}.yaml"] = yaml.safe_dump(document | {"distortion_model": "plumb_bob"}) + "---\n"
    extrinsics = {"rotation": ROTATION.T.ravel().tolist(), "translation": TRANSLATION.tolist()}
    return files | {"calib/depth_to_color.yaml": yaml.safe_dump(extrinsics)}


def create_opencv(suffix):
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    storage.write("image_width", 160)
    storage.write("image_height", 120)
    for role, name in (("color", "rgb"), ("depth", "depth")):
        storage.write(f"{name}CameraMatrix", MATRICES[role])
        storage.write(f"{name}DistCoeffs", np.array([DISTORTION]))
    storage.write("R", ROTATION.copy())
    storage.write("T", 1000 * TRANSLATION[:, None])
    text = storage.releaseAndGetString()
    return {f"stereo{suffix}": "%YAML:1.0\n" + text.partition("\n")[2] if suffix == ".yml" else text}


def create_kalibr():
    cameras = [
        {"camera_model": "pinhole", "intrinsics": list_values(role), "resolution": [160, 120], "rostopic": topic}
        | {"distortion_model": "radtan", "distortion_coeffs": list(DISTORTION)}
        for role, topic in (("color", "/camera/color/image_raw"), ("depth", "/camera/infra1/image_raw"))
    ]
    cameras[1]["T_cn_cnm1"] = np.linalg.inv(DEPTH_TO_COLOUR).tolist()
    return {"camchain.yaml": yaml.safe_dump({"cam0": cameras[0], "cam1": cameras[1]})}


def create_euroc():
    poses = {"color": np.linalg.inv(BODY_TO_COLOUR), "depth": np.linalg.inv(BODY_TO_COLOUR) @ DEPTH_TO_COLOUR}
    return {
        f"{directory}/sensor.yaml": yaml.safe_dump(
            {"sensor_type": "camera", "T_BS": create_matrix_node(poses[role]), "resolution": [160, 120]}
            | {"camera_model": "pinhole", "intrinsics": list_values(role), "distortion_model": "radial-tangential"}
            | {"distortion_coefficients": list(DISTORTION)}
        )
        for role, directory in (("color", "rgb"), ("depth", "depth"))
    }


def create_plain():
    names = ("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2")
    document = {"width": 160, "height": 120}
    for role, suffix in (("color", "rgb"), ("depth", "d")):
        document |= {
            f"{name}_{suffix}": value for name, value in zip(names, [*list_values(role), *DISTORTION], strict=True)
        }
    return {"config.yaml": yaml.safe_dump(document | {"T_depth_color": np.linalg.inv(DEPTH_TO_COLOUR).tolist()})}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def write_flat_frames(root, count=1):
    for index in range(count):
        save_array(root / f"rgb/{index:03d}.png", create_colour(size=(48, 64)))
        save_array(root / f"depth/{index:03d}.png", create_millimetres(size=(48, 64)))
    return root


def create_camera(fx, **others):
    return {"fx": fx, "fy": fx, "cx": 31.5, "cy": 23.5} | others


def list_focal_lengths(frames):
    return [None if frame.intrinsics is None else frame.intrinsics[0, 0].item() for frame in frames]


@pytest.mark.parametrize(
    "create_files",
    [
        create_realsense,
        create_realsense_listing,
        lambda: create_ros(is_message=True),
        lambda: create_ros(is_message=False),
        lambda: create_opencv(".yml"),
        lambda: create_opencv(".yaml"),
        lambda: create_opencv(".xml"),
        lambda: create_opencv(".json"),
        create_kalibr,
        create_euroc,
        create_plain,
    ],
)
def test_every_format_gives_the_same_rig(tmp_path, create_files):
    frames = open_dataset(write_files(write_rig_frames(tmp_path), create_files()))
    actual = frames.frame_calibration.resolve_calibration(frames.read_raw_frame(0))
    expected = Calibration(Camera(COLOUR_MATRIX, SIZE, DISTORTION), Camera(DEPTH_MATRIX, SIZE, DISTORTION))
    assert (actual.colour, actual.depth) == (expected.colour, expected.depth)
    np.testing.assert_allclose(actual.depth_to_colour, DEPTH_TO_COLOUR, atol=1e-9)
    assert compute_agreement(frames[0].depth) > 0.9 and frames.info.unused_files == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("camera_intrinsic.json", '{"width": 64, "height": 48, "intrinsic_matrix": [50,0,0,0,51,0,31,23,1]}'),
        ("camera.json", '{"camera": {"w": 128, "h": 96, "fx": 100, "fy": 102, "cx": 62.5, "cy": 46.5}}'),
        ("meta.json", '{"cam_K": [[50,0,31],[0,51,23],[0,0,1]], "R": [1,0,0,0,1,0,0,0,1], "t": [1,2,3]}'),
        ("slam.yaml", "%YAML:1.0\nCamera.fx: 50.0\nCamera.fy: 51.0\nCamera.cx: 31\nCamera.cy: 23\nCamera.RGB: 1\n"),
        ("intrinsics.txt", "fx = 50\nfy = 51\ncx = 31\ncy = 23\n"),
        ("calib.ini", "[color]\nfx=5e1\nfy=51\ncx=31\ncy=23\n"),
        ("calib.toml", "focal_length = [50, 51]\nprincipal_point = [31, 23]\nsize = [48, 64]"),
        ("a_Color_metadata.csv", "Type,Color\nResolution x,64\nResolution y,48\nFx,50\nFy,51\nPPx,31\nPPy,23\n"),
        ("intrinsic/intrinsic_rgb.txt", "50 0 31 0\n0 51 23 0\n0 0 1 0\n0 0 0 1"),
    ],
)
def test_a_single_camera_is_found_or_passed(tmp_path, name, text):
    root = write_flat_frames(tmp_path / "a/b/data")
    specified = open_dataset(root, intrinsics=write_files(tmp_path / "elsewhere", {name: text}) / name)
    for frames in (specified, open_dataset(write_files(root, {name: text}))):
        assert frames[0].intrinsics.tolist() == [[50, 0, 31], [0, 51, 23], [0, 0, 1]]


@pytest.mark.parametrize("count", [2, 12])
@pytest.mark.parametrize("form", ["intrinsics/{}.json", "rgb/frame_{}_camera.json", "by_id", "list"])
def test_calibration_per_frame(tmp_path, form, count):
    cameras = {f"{index:03d}": create_camera(50 + index) for index in range(count)}
    if form == "by_id":
        files = {"cameras.json": cameras}
    elif form == "list":
        rows = [camera | {"file_path": f"rgb/{name}.png"} for name, camera in reversed(cameras.items())]
        files = {"cameras.json": {"frames": rows}}
    else:
        files = {form.format(name): camera for name, camera in cameras.items()}
    write_files(write_flat_frames(tmp_path, count + 1), {name: json.dumps(value) for name, value in files.items()})
    frames = open_dataset(tmp_path)
    assert list_focal_lengths(frames) == [*range(50, 50 + count), None] and frames.info.unused_files == {}


def test_the_nearest_file_applies_and_names_select_cameras(tmp_path):
    for name in ("hall", "left", "right"):
        write_flat_frames(tmp_path / name)
    cameras = {"left": create_camera(50), "right": create_camera(60)}
    write_files(tmp_path, {"rig.json": json.dumps(cameras), "hall/camera.json": json.dumps(create_camera(40))})
    assert list_focal_lengths(open_dataset(tmp_path)) == [40, 50, 60]
    (tmp_path / "hall/camera.json").unlink()
    with pytest.raises(ValueError, match=r"Both .*\(left\) and .*\(right\) .* --intrinsics"):
        open_dataset(tmp_path)
    assert list_focal_lengths(open_dataset(tmp_path, intrinsics="70,70,32,24")) == [70] * 3


def test_an_incomplete_camera_is_reported_and_unused(tmp_path, caplog):
    frames = open_dataset(write_files(write_flat_frames(tmp_path), {"camera.json": '{"fx": 50, "fy": 50, "cx": 32}'}))
    assert frames[0].intrinsics is None and frames.info.unused_files == {".json": 1}
    assert "camera.json has no number for cy" in caplog.text


def test_utf16_with_windows_line_endings(tmp_path):
    text = yaml.safe_dump(create_camera(50, depth_scale=500))
    (write_flat_frames(tmp_path) / "camera.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    frame = open_dataset(tmp_path)[0]
    assert frame.intrinsics[0, 0] == 50 and frame.depth.median() == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("camera.json", '{"fx": 50, "fy": 5', "not a readable calibration file"),
        ("camera.json", '{"fx": NaN, "fy": 50, "cx": 32, "cy": 24}', "fx, fy > 0"),
        ("camera.json", json.dumps(create_camera(50, width=64, height=36)), "64×36, but they are 64×48"),
        ("camera.json", '{"fx": 0.8, "fy": 1.1, "cx": 0.5, "cy": 0.5}', "normalised"),
        ("camchain.yaml", "cam0: {camera_model: omni, intrinsics: [1, 50, 50, 32, 24]}", "'omni' is not a pinhole"),
        ("camera.yaml", "fx: 1\na: &a [*a]", "not a readable|over 16 deep"),
        ("camera.xml", "<opencv_storage><fx>" + "<a>" * 5000, "the limit is 4000"),
        ("camera.xml", "<opencv_storage><fx>1</fy>", "cannot parse"),
    ],
    ids=range(8),
)
def test_invalid_files_are_named_and_the_option_replaces_them(tmp_path, name, text, message):
    write_files(write_flat_frames(tmp_path), {name: text})
    with pytest.raises(InputError, match=f"{name}.*({message})"):
        open_dataset(tmp_path)
    assert list_focal_lengths(open_dataset(tmp_path, intrinsics="70 70 32 24")) == [70]


@given(
    st.recursive(
        st.floats() | st.sampled_from([None, True, "", "fisheye", 10**400]) | st.lists(st.integers(0, 9), max_size=16),
        lambda children: (
            st.lists(children, max_size=4)
            | st.dictionaries(
                st.sampled_from(
                    [
                        "fx",
                        "fy",
                        "cx",
                        "cy",
                        "K",
                        "D",
                        "R",
                        "T",
                        "T_BS",
                        "P",
                        "model",
                        "size",
                        "width",
                        "height",
                        "depth",
                        "color",
                        "data",
                        "rows",
                        "x",
                    ]
                ),
                children,
            )
        ),
    )
)
def test_any_document_is_read_or_rejected(tmp_path_factory, document):
    path = tmp_path_factory.mktemp("document") / "intrinsics.json"
    path.write_text(json.dumps({"camera": create_camera(50) | document if isinstance(document, dict) else document}))
    try:
        entries = read_calibration_file(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert all(np.isfinite(entry.camera.intrinsics).all() for entry in entries if entry.camera)


def test_depth_scale_of_the_option_and_of_xml(tmp_path):
    path = write_files(tmp_path, {"x/camera.json": json.dumps(create_camera(50, depth_scale=0.0005))}) / "x/camera.json"
    root = write_flat_frames(tmp_path / "data")
    assert open_dataset(root, intrinsics=path)[0].depth.median() == 0.75
    assert open_dataset(root, depth_unit="mm", intrinsics=path)[0].depth.median() == 1.5
    write_files(root, {"calib/unit.xml": "<opencv_storage><depth_scale>500</depth_scale></opencv_storage>"})
    assert open_dataset(root)[0].depth.median() == 3
