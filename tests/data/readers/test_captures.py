"""iPhone captures, and colour videos beside depth files."""

import io
import json
import pickle
import zipfile

import imagecodecs
import numpy as np
import pytest
from capture_helpers import create_depth_mm, create_rgb, identify_frames, repeat_indices, write_video
from helpers import save_array
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.errors import InputError, UnreadableFileError

DEPTH_SIZE = (12, 16)
RECORD3D_METADATA = {"w": 64, "h": 48, "fps": 60, "K": [50, 0, 0, 0, 51, 0, 32, 24, 1], "poses": []}


def write_capture(root, video, depth_names, frame_count, **options):
    """`depth_names` maps each depth file to the index of its frame."""
    write_video(root / video, list(map(create_rgb, range(frame_count))), **options)
    for name, index in depth_names.items():
        save_array(root / name, create_depth_mm(index, DEPTH_SIZE))


def write_stray(root, odometry, **options):
    write_capture(root, "rgb.mp4", {f"depth/{index:06d}.png": index for index in range(4)}, 4, **options)
    save_array(root / "confidence/000000.png", np.full(DEPTH_SIZE, 2, np.uint8))
    (root / "camera_matrix.csv").write_text("50.0, 0.0, 32.0\n0.0, 51.0, 24.0\n0.0, 0.0, 1.0")
    (root / "odometry.csv").write_text(odometry)


def test_stray_scanner_has_per_frame_intrinsics_and_a_hidden_first_frame(tmp_path):
    rows = "".join(f"{7 + index / 10}, {index:06d}, nan, {60 + index}, 60, 31, 23, , \n" for index in range(4))
    write_stray(tmp_path, f"timestamp, frame, x, fx, fy, cx, cy, distortion_center_x\n{rows}", first_pts=-1, fps=60)
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices([1, 2, 3])
    assert frames[0].intrinsics.tolist() == [[61, 0, 31], [0, 60, 23], [0, 0, 1]]
    assert (frames.info.layout, frames.info.unit_source, frames.get_timestamp(0)) == ("Stray Scanner", "stated", 7.1)
    assert "0 colour and 1 depth frames" in frames.info.notes[0]


def test_directory_of_stray_scanner_captures_of_an_early_version(tmp_path):
    for name in ("71de12f9", "val/0a1b"):
        write_stray(tmp_path / name, "0.1, 0.2, 0.3, 0, 0, 0, 1\n")
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices(range(4)) * 2
    assert frames[0].intrinsics.tolist() == [[50, 0, 32], [0, 51, 24], [0, 0, 1]]
    assert frames.info.unused_files == {".png": 2}
    assert open_dataset(tmp_path, "val")[0].id == "val/0a1b/000000"
    assert len(open_dataset(tmp_path / "71de12f9/rgb.mp4")) == len(open_dataset(tmp_path, cameras=["0a1b"])) == 4


def write_r3d(path, indices, **metadata):
    with zipfile.ZipFile(path, "w") as archive:
        for index in indices:
            jpeg = io.BytesIO()
            Image.fromarray(create_rgb(index)).save(jpeg, "JPEG")
            archive.writestr(f"rgbd/{index}.jpg", jpeg.getvalue())
            depth_m = create_depth_mm(index, DEPTH_SIZE).astype("<f4") / 1000
            depth_m[1] = np.nan
            archive.writestr(f"rgbd/{index}.depth", imagecodecs.lzfse_encode(depth_m.tobytes()))
        archive.writestr("rgbd/99.jpg", b"")
        archive.writestr("metadata", json.dumps(RECORD3D_METADATA | metadata))
    return path


def test_record3d_archive_and_its_unzipped_directory(tmp_path):
    coefficients = [[60 + index, 60, 31, 23] for index in range(11)]
    path = write_r3d(tmp_path / "take.r3d", [10, 2, 0], dw=16, dh=12, perFrameIntrinsicCoeffs=coefficients)
    zipfile.ZipFile(path).extractall(tmp_path / "unzipped")
    for frames in map(open_dataset, (path, tmp_path / "unzipped")):
        frames = pickle.loads(pickle.dumps(frames))
        assert identify_frames(frames) == repeat_indices([0, 2, 10])
        assert frames[1].intrinsics.tolist() == [[62, 0, 31], [0, 60, 23], [0, 0, 1]]
        assert not frames[0].depth[0, :8].any() and frames.get_timestamp(1) == 2 / 60
        assert "1 colour and 0 depth frames" in frames.info.notes[0]
    assert {frame.recording for frame in open_dataset(tmp_path)} == {"take", "unzipped"}


def test_record3d_without_depth_size_or_per_frame_intrinsics(tmp_path):
    frames = open_dataset(write_r3d(tmp_path / "take.r3d", [3]))
    assert identify_frames(frames) == [(3, 3)]
    assert frames[0].intrinsics.tolist() == [[50, 0, 32], [0, 51, 24], [0, 0, 1]]


def test_damaged_record3d_archives(tmp_path):
    with pytest.raises(UnreadableFileError, match="rgbd/0.depth"):
        open_dataset(write_r3d(tmp_path / "size.r3d", [0], dw=32, dh=24))[0]
    with pytest.raises(InputError, match="is not Record3D's metadata"):
        open_dataset(write_r3d(tmp_path / "size.r3d", [0], dw=10**6, dh=10**6))
    content = write_r3d(tmp_path / "size.r3d", [0]).read_bytes()
    (tmp_path / "cut.r3d").write_bytes(content[:-30])
    with pytest.raises(InputError, match="cut.r3d is truncated"):
        open_dataset(tmp_path / "cut.r3d")
    frames = open_dataset(tmp_path)
    assert len(frames) == 1 and "cut.r3d is truncated" in frames.info.notes[0]


def test_record3d_exr_export(tmp_path):
    exr = pytest.importorskip("OpenEXR")
    save_array(tmp_path / "rgb/1.jpg", create_rgb(1))
    (tmp_path / "depth").mkdir()
    exr.File({}, {"R": create_depth_mm(1, DEPTH_SIZE).astype(np.float32) / 1000}).write(str(tmp_path / "depth/1.exr"))
    metadata = RECORD3D_METADATA | {"perFrameIntrinsicCoeffs": [[60, 60, 31, 23], [61, 60, 31, 23]]}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == [(1, 1)]
    assert frames[0].intrinsics.tolist() == [[61, 0, 31], [0, 60, 23], [0, 0, 1]]
    assert (frames.info.unit_source, frames.info.unused_files) == ("stated", {})


@pytest.mark.parametrize(
    ("video", "template", "first_index", "indices"),
    [
        ("rgb.mp4", "depth/{}.png", 0, range(11)),
        ("color.mkv", "depth/frame_{:04d}.tif", 1, range(11)),
        ("capture.mov", "depth/{}.png", 1700000000000, range(11)),
        ("videos/take1.mp4", "depth/take1/{}.png", 0, [0, 5, 10]),
        ("take1.mp4", "take1_depth/{}.png", 1, [0, 1, 2, 4, 10]),
        ("rgb.mp4", "depth/{}.png", 0, range(10)),
    ],
)
def test_video_pairs_with_depth_files(tmp_path, video, template, first_index, indices):
    write_capture(tmp_path, video, {template.format(first_index + index): index for index in indices}, 11)
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices(indices)
    assert bool(frames.info.notes) == (len(indices) < 11)


@pytest.mark.parametrize("indices", [range(5), range(1, 11), range(100, 105)])
def test_video_with_ambiguous_depth_numbers_is_rejected(tmp_path, indices):
    write_capture(tmp_path, "rgb.mp4", {f"depth/{index}.png": 0 for index in indices}, 11)
    with pytest.raises(InputError, match=f"has 11 frames and .* has {len(indices)} numbered files"):
        open_dataset(tmp_path)


def test_videos_keep_their_cameras_and_use_calibration_files(tmp_path):
    write_capture(tmp_path, "rgb_left.mp4", {"depth_left/0.png": 2}, 1)
    write_capture(tmp_path, "rgb_right.mp4", {"depth_right/0.png": 4}, 1)
    (tmp_path / "intrinsics.txt").write_text("50 51 32 24")
    (tmp_path / "depth_scale.txt").write_text("500")
    frames = open_dataset(tmp_path)
    assert [(frame.id, float(frame.depth.max())) for frame in frames] == [
        ("left/000000", pytest.approx(2.4)),
        ("right/000000", pytest.approx(2.8)),
    ]
    assert frames[0].intrinsics[1].tolist() == [0, 51, 24] and not frames.info.unused_files
    assert [frame.id for frame in open_dataset(tmp_path / "rgb_right.mp4")] == ["right/000000"]
    with pytest.raises(InputError, match="no camera or topic 'top'"):
        open_dataset(tmp_path, cameras=["top"])


def test_image_pairs_take_precedence_over_a_preview_video(tmp_path):
    write_capture(tmp_path, "rgb.mp4", {"depth/0.png": 0}, 2)
    save_array(tmp_path / "rgb/0.png", create_rgb(7))
    assert identify_frames(open_dataset(tmp_path)) == [(7, 0)]
