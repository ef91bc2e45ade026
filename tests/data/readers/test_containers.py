""".npz and HDF5 files that hold both colour and depth."""

import io
import pickle

import h5py
import numpy as np
import pytest
from capture_helpers import SIZE, create_depth_mm, create_rgb, identify_frames, repeat_indices
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.data.decoders.containers import read_container_array
from rgbd_ssl.data.readers.prediction import open_for_prediction
from rgbd_ssl.errors import InputError

RGB = np.stack(list(map(create_rgb, range(4))))
DEPTH_MM = np.stack(list(map(create_depth_mm, range(4))))
INTRINSICS = np.array([[50.0, 0, 32], [0, 51, 24], [0, 0, 1]])


def write_container(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    "arrays",
    [
        {"rgb": RGB, "depth": DEPTH_MM},
        {"images": RGB.transpose(0, 3, 1, 2) / 255, "depths": DEPTH_MM[:, None] / 1000},
        {"bgr": RGB[..., ::-1], "depth": DEPTH_MM[..., None] * 5, "depth_scale": 0.0002},
    ],
)
def test_sequence_layouts(tmp_path, suffix, arrays):
    frames = open_dataset(write_container(tmp_path / f"take{suffix}", **arrays, poses=np.ones((4, 4, 4))))
    assert identify_frames(pickle.loads(pickle.dumps(frames))) == repeat_indices(range(4))
    assert frames[3].id == "take/000003"
    assert frames.info.unit_source == ("stated" if "depth_scale" in arrays else "assumed")


@pytest.mark.parametrize("stored", [INTRINSICS, INTRINSICS.T, INTRINSICS.ravel(), [50, 51, 32, 24], [INTRINSICS] * 4])
def test_times_labels_and_the_camera_intrinsics(tmp_path, stored):
    labels = np.arange(4, dtype=np.uint8)[:, None, None] + np.zeros(SIZE, np.uint8)
    extras = {"K": stored, "depth_K": 2 * INTRINSICS, "labels": labels, "timestamps": np.arange(4) / 2}
    frames = open_dataset(write_container(tmp_path / "take.npz", rgb=RGB, depth=DEPTH_MM, **extras))
    np.testing.assert_array_equal(frames[2].intrinsics, INTRINSICS)
    assert frames[2].labels.unique().tolist() == [2] and frames.get_timestamp(2) == 1


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_single_frame_files_form_one_recording_per_directory(tmp_path, suffix):
    for index in (1, 2, 10):
        intrinsics = INTRINSICS + np.diag([index, 0, 0])
        rgb = create_rgb(index).transpose(2, 0, 1)
        write_container(tmp_path / f"hall/{index}{suffix}", color=rgb, depth=create_depth_mm(index), K=intrinsics)
    write_container(tmp_path / f"hall/poses{suffix}", poses=np.eye(4))
    frames = open_dataset(tmp_path)
    assert identify_frames(frames) == repeat_indices([1, 2, 10])
    assert [(frame.id, frame.intrinsics[0, 0]) for frame in frames] == [("hall/1", 51), ("hall/2", 52), ("hall/10", 60)]
    assert frames.info.unused_files == {suffix: 1}
    assert identify_frames(open_for_prediction(str(tmp_path / f"hall/2{suffix}"), None, "both", None, None)) == [(2, 2)]


def encode_jpeg(rgb):
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, "JPEG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_hdf5_episodes_with_two_cameras_and_encoded_colour(tmp_path):
    encoded = list(map(encode_jpeg, RGB))
    padded = np.stack([np.pad(row, (0, 2000 - len(row))) for row in encoded])
    for split in ("train", "val"):
        path = tmp_path / split / "episode_0.hdf5"
        write_container(path, **{"observations/images/top": padded, "observations/depth/top": DEPTH_MM})
        with h5py.File(path, "a") as file:
            wrist = file.create_dataset("observations/images/wrist", (4,), h5py.vlen_dtype(np.uint8))
            for index, row in enumerate(reversed(encoded)):
                wrist[index] = row
            file.create_dataset("observations/depth/wrist", data=DEPTH_MM[::-1] / 10).attrs["units"] = "cm"
    frames = open_dataset(tmp_path, "val")
    assert identify_frames(frames) == repeat_indices([0, 1, 2, 3, 3, 2, 1, 0])
    assert frames[4].id == "val/episode_0/wrist/000000"
    assert len(open_dataset(tmp_path, cameras=["top"])) == 8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"rgb": RGB, "depth": DEPTH_MM[:3]}, "different frame counts"),
        ({"rgb": RGB, "features": DEPTH_MM}, "needs image arrays named rgb .* 'features'"),
        ({"rgb": RGB, "depth": DEPTH_MM.astype(object)}, "needs image arrays"),
        ({"rgb": RGB, "depth": DEPTH_MM, "K": [0.8, 1.0, 0.5, 0.5]}, "normalised"),
    ],
)
def test_invalid_containers_are_rejected(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_container(tmp_path / "take.npz", **arrays))[0]


@given(
    numpy_strategies.arrays(
        st.sampled_from(["u1", ">u2", "<f4"]), numpy_strategies.array_shapes(min_dims=2, max_dims=4, max_side=4)
    ),
    st.sampled_from([np.savez, np.savez_compressed]),
    st.sampled_from("CF"),
)
def test_npz_frames_equal_those_of_numpy(tmp_path_factory, array, save, order):
    path = tmp_path_factory.mktemp("npz") / "array.npz"
    save(path, values=np.asarray(array, order=order))
    np.testing.assert_array_equal(read_container_array(path, "values"), array)
    np.testing.assert_array_equal(read_container_array(path, "values", len(array) - 1), array[-1])
