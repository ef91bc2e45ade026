import json
import shutil

import numpy as np
import pytest
from helpers import create_colour, create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl import open_dataset, read_depth
from rgbd_ssl.data.decoders.stated_units import parse_stated_units
from rgbd_ssl.data.readers.prediction import open_for_prediction
from rgbd_ssl.data.summary import describe_depth
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.scenes.export import export_frames

SIZE = (48, 64)
RAMP_M = np.linspace(0.8, 3.0, 48 * 64).reshape(SIZE)
# A Kinect v1 measures disparity in eighths of a pixel, with a focal length of 585 px and a baseline of 75 mm.
KINECT_MM = (8 * 585 * 75 / (8 * 585 * 0.075 / RAMP_M).round()).round().astype(np.uint16)


def write_frames(root, depths):
    for index, stored in enumerate(depths):
        save_array(root / f"rgb/{index}.png", create_colour(size=stored.shape))
        save_array(root / f"depth/{index}.{'tif' if stored.dtype.kind == 'f' else 'png'}", stored)
    return root


def write_tum_lists(root, header=""):
    for modality in ("rgb", "depth"):
        (root / f"{modality}.txt").write_text(f"# {header}\n0.0 {modality}/0.png\n")
    return root


def get_median(frame):
    return float(frame.depth[frame.depth > 0].median())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("camera_intrinsic.json", '{"depth_scale" : 10000.0, "width": 8}'),
        ("meta.json", '{\r\n\t"depth_scale": 9.999999747378752e-05\r\n}'),
        ("camera.json", '{"cx": 4, "depth_scale": 0.1}'),
        ("cam_params.json", '{"camera": {"w": 8, "scale": 10000}}'),
        ("office.yaml", "scale: 1\ncam:\n  H: 6\n  png_depth_scale: 10000.0 # for depth images\n"),
        ("sensor.yml", "camera:\n  fx: 9\n  scale: 10000\nmesh:\n  scale: 500\n"),
        ("transforms.json", '{"depth_unit_scale_factor": 1e-4, "aabb_scale": 16}'),
        ("D405.yaml", "%YAML:1.0\n# DepthMapFactor: 5000\nRGBD.DepthMapFactor: 10000.0\n"),
        ("info.txt", "\ufeffDepth Scale = 0.0001\n"),
        ("depth_scale.txt", "0.0001\n"),
        ("rgbd-ssl.json", '{"depth_unit": 10000}'),
    ],
)
def test_stated_scale_is_read(tmp_path, name, text):
    write_frames(tmp_path, [create_millimetres(2500)])
    (tmp_path / name).write_text(text, encoding="utf-8")
    frames = open_dataset(tmp_path)
    assert (get_median(frames[0]), frames.info.unit_source, frames.info.unused_files) == (0.25, "stated", {})
    overridden = open_dataset(tmp_path, depth_unit="mm")
    assert (get_median(overridden[0]), overridden.info.unit_source) == (2.5, "specified")


@pytest.mark.parametrize(
    "text",
    ['{"camera": {"scale": 0.5}}', '{"note": "uses depth_scale: 5000 elsewhere"}', "depth_scale: 1", "scale: 256"],
)
def test_unrelated_values_state_no_unit(text):
    assert parse_stated_units(text) == []


@given(st.integers(100, 65535), st.booleans(), st.sampled_from([None, 2]), st.text(max_size=40))
def test_scale_and_inverse_scale_give_same_unit(units_per_metre, is_inverse, indent, note):
    content = {"note": note, "depth_scale": 1 / units_per_metre if is_inverse else units_per_metre}
    expected = {100: "cm", 1000: "mm"}.get(units_per_metre, units_per_metre)
    parse_stated_units(note)
    assert parse_stated_units(json.dumps(content | {"note": note.replace("#", "")}, indent=indent)) == [expected]


def test_scale_is_per_recording_and_conflicts_are_rejected(tmp_path):
    for name, scale in (("d405", 10000), ("d435", 0.0010000000474974513)):
        write_frames(tmp_path / name, [create_millimetres(2500)])
        (tmp_path / name / "camera.json").write_text(json.dumps({"depth_scale": scale}))
    assert [get_median(frame) for frame in open_dataset(tmp_path)] == [0.25, 2.5]
    path = tmp_path / "d405/depth/0.png"
    assert read_depth(path).max() == 0.25
    assert get_median(open_for_prediction(str(path), None, "depth", None, None)[0]) == 0.25
    (tmp_path / "calibration.yaml").write_text("depth_unit: millimeters")
    with pytest.raises(ValueError, match=r"camera.json states .* 1/10000 m, but .*calibration.yaml states mm"):
        open_dataset(tmp_path)


def test_floats_in_metres_ignore_the_sensor_scale(tmp_path):
    write_frames(tmp_path, [np.full(SIZE, 13, np.float32)])
    (tmp_path / "camera.json").write_text('{"depth_scale": 256}')
    assert get_median(open_dataset(tmp_path)[0]) == 13


def test_values_that_contradict_millimetres_are_rejected(tmp_path):
    lidar = np.where(np.random.default_rng(0).random(SIZE) < 0.2, (RAMP_M**4 + 4) * 256, 0).astype(np.uint16)
    rendered = (RAMP_M * 6553.5).astype(np.uint16)
    for evidence, stored in (("quantisation", KINECT_MM * 5), ("LiDAR", lidar), ("range", rendered)):
        root = write_frames(tmp_path / evidence, [stored])
        for read, path in ((open_dataset, root), (read_depth, root / "depth/0.png")):
            with pytest.raises(ValueError, match=f"if it is in millimetres, but .*{evidence}.*depth_unit"):
                read(path)


def test_default_millimetres_are_reported_as_assumed(tmp_path):
    frames = open_dataset(write_frames(tmp_path, [KINECT_MM, (RAMP_M * 1000).astype(np.uint16), create_millimetres()]))
    assert get_median(frames[0]) == pytest.approx(1.9, abs=0.01)
    description = describe_depth(frames.info, list(frames))
    assert "unit mm (assumed)" in description and "62° field of view is assumed" in description


@pytest.mark.parametrize("indices", [[0, 1, 2, 3, 4, 5], [1, 2, 4, 5, 8, 9]])
@pytest.mark.parametrize(
    ("unit", "default_factor", "outlier_factor"), [(None, 1, 1000), ("m", 1, 1000), ("mm", 1000, 1)]
)
def test_mixed_units_raise_instead_of_skipping_frames(tmp_path, indices, unit, default_factor, outlier_factor):
    factors = [outlier_factor if index in indices else default_factor for index in range(24)]
    write_frames(tmp_path, [(RAMP_M * factor).astype(np.float32) for factor in factors])
    with pytest.raises(ValueError, match="mixes units"):
        list(open_dataset(tmp_path, depth_unit=unit).iter_readable())


def test_tum_lists_do_not_determine_unit(tmp_path):
    frames = open_dataset(write_tum_lists(write_frames(tmp_path / "tum", [KINECT_MM * 5]), "freiburg3"))
    assert get_median(frames[0]) == pytest.approx(1.9, abs=0.01)
    assert frames[0].intrinsics[0, 0] == pytest.approx(535.4 / 10)
    for name, stored in (("freiburg1", KINECT_MM), ("flat", create_millimetres(2500))):
        root = write_tum_lists(write_frames(tmp_path / name, [stored]))
        with pytest.raises(ValueError, match="to 5000 or mm"):
            open_dataset(root)
    (root / "camera.yaml").write_text("DepthMapFactor: 1000")
    assert get_median(open_dataset(root)[0]) == 2.5


def test_generated_scenes_state_their_unit(tmp_path):
    export_frames({"val": SceneFrames(1, SIZE)}, tmp_path)
    info = open_dataset(tmp_path).info
    assert (info.depth_unit, info.unit_source, info.unused_files) == ("mm", "stated", {})


def test_units_of_real_files_are_resolved_or_rejected(shared, tmp_path):
    shutil.copytree(shared / "formats/tum_fr1_rpy", tmp_path / "tum", ignore=shutil.ignore_patterns("*.txt"))
    for path, evidence in ((tmp_path / "tum", "quantisation"), (shared / "formats/kitti", "LiDAR")):
        with pytest.raises(ValueError, match=evidence):
            open_dataset(path)
    for directory in ("", "office0/results"):
        frame = open_dataset(shared / "captures/replica_niceslam" / directory)[0]
        assert get_median(frame) == pytest.approx(1.99, abs=0.01)
    for path in ("kitchen", "captures/open3d_recorder", "captures/realsense_json_unaligned", "formats/redwood"):
        assert open_dataset(shared / path).info.depth_unit == "mm"
    assert read_depth(shared / "boxes/sunrgbd/000017_depth.png").max() == pytest.approx(7.88)


def test_recorded_unit_overrides_layout_unit(tmp_path):
    (write_frames(tmp_path, [create_millimetres(2500)]) / "intrinsic_color.txt").write_text("9 9 4 3")
    (tmp_path / "rgbd-ssl.json").write_text('{"depth_unit": 10000}')
    frames = open_dataset(tmp_path)
    assert (frames.info.layout, frames.info.unit_source, get_median(frames[0])) == ("ScanNet", "stated", 0.25)


@pytest.mark.parametrize("value", ["10,000", "0,0001"])
def test_comma_in_stated_scale_is_rejected(tmp_path, value):
    (write_frames(tmp_path, [create_millimetres()]) / "info.txt").write_text(f"depth_scale: {value}")
    with pytest.raises(ValueError, match=f"info.txt has the depth_scale {value}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("value", "expected_unit", "expected_m"), [(358, "mm", 0.358), (3, "m", 3)])
def test_whole_floats_are_millimetres_if_metres_are_implausible(tmp_path, value, expected_unit, expected_m):
    stored = np.full(SIZE, value, np.float32)
    stored[0, :3] = np.nan, np.inf, 0
    frames = open_dataset(write_frames(tmp_path, [stored]))
    assert (frames.info.depth_unit, frames.info.unit_source) == (expected_unit, "assumed")
    assert get_median(frames[0]) == pytest.approx(expected_m)


def test_whole_floats_get_the_checks_of_integers(tmp_path):
    with pytest.raises(ValueError, match="quantisation steps suggest a finer unit"):
        open_dataset(write_frames(tmp_path, [KINECT_MM.astype(np.float32) * 5]))
