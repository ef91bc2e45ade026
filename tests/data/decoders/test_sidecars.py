import pytest
from helpers import create_colour, create_millimetres, save_array

from rgbd_ssl import open_dataset
from rgbd_ssl.data.readers.prediction import open_for_prediction
from rgbd_ssl.data.summary import describe_unused_files

SIZE = (48, 64)


def write_frames(root, count=1):
    for index in range(count):
        save_array(root / f"rgb/{index}.png", create_colour(size=SIZE))
        save_array(root / f"depth/{index}.png", create_millimetres(size=SIZE))
    return root


@pytest.mark.parametrize(
    ("intrinsics", "remedy"),
    [("525 525 319.5 239.5", "fit about 639×479"), ("0.82 1.09 0.5 0.5", "normalised"), ("26 26 16 12", "about 32×24")],
)
def test_intrinsics_of_another_resolution_are_rejected(tmp_path, intrinsics, remedy):
    write_frames(tmp_path)
    with pytest.raises(ValueError, match=f"--intrinsics .*64×48.*{remedy}"):
        open_for_prediction(str(tmp_path), None, "both", None, None, intrinsics=intrinsics)[0]
    (tmp_path / "a.csv").write_text(f"rgb,depth,fx,fy,cx,cy\nrgb/0.png,depth/0.png,{intrinsics.replace(' ', ',')}")
    with pytest.raises(ValueError, match=f"a.csv, line 2 .*{remedy}"):
        open_dataset(tmp_path / "a.csv")
    (tmp_path / "K.txt").write_text(intrinsics)
    with pytest.raises(ValueError, match=f"K.txt .*fx {intrinsics.split()[0]}.*{remedy}"):
        open_dataset(tmp_path)


def test_cropped_frames_keep_their_off_centre_intrinsics(tmp_path):
    (write_frames(tmp_path) / "intrinsics.txt").write_text("70 70 31 -8")
    assert open_dataset(tmp_path)[0].intrinsics[1, 2] == -8


def test_scene_intrinsics_are_case_insensitive_and_apply_to_manifests(tmp_path):
    for scene, name, focal_length in (("a", "Intrinsics.txt", 50), ("b", "cam_k.TXT", 60)):
        (write_frames(tmp_path / scene) / name).write_text(f"{focal_length} {focal_length} 32 24")
    assert [frame.intrinsics[0, 0] for frame in open_dataset(tmp_path)] == [50, 60]
    (tmp_path / "frames.csv").write_text("rgb,depth\na/rgb/0.png,a/depth/0.png\nb/rgb/0.png,b/depth/0.png")
    assert [frame.intrinsics[0, 0] for frame in open_dataset(tmp_path)] == [50, 60]
    (tmp_path / "a/K.txt").write_text("40 40 32 24")
    with pytest.raises(ValueError, match="Intrinsics.txt and .*K.txt hold different intrinsics"):
        open_dataset(tmp_path)


def test_unused_files_are_counted_by_type(tmp_path):
    (write_frames(tmp_path, 3) / "train.txt").write_text("0")
    assert describe_unused_files(open_dataset(tmp_path, "train").info) == ""
    (tmp_path / "take.bag").touch()
    (tmp_path / "depth/2.png").unlink()
    expected = "Unpaired files: 1, such as rgb/2.png. Unused files: 1 .bag."
    assert describe_unused_files(open_dataset(tmp_path).info) == expected
    (tmp_path / "frames.csv").write_text("rgb,depth,split\n./rgb/0.png,depth/0.png,train\nrgb/1.png,depth/1.png,val")
    assert open_dataset(tmp_path, "train").info.unused_files == {".bag": 1, ".png": 1}


def test_nul_in_manifest_is_rejected(tmp_path):
    (write_frames(tmp_path) / "frames.csv").write_text("rgb,depth\nrgb/0.png\0,depth/0.png")
    with pytest.raises(ValueError, match="frames.csv, line 2 has a NUL"):
        open_dataset(tmp_path)
