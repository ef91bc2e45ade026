import io
import json
import struct
import zlib

import h5py
import numpy as np
import OpenEXR
import pytest
import torch
from helpers import create_colour, create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from rgbd_ssl import read_colour, read_depth

SHAPES = st.tuples(st.integers(5, 9), st.integers(5, 9))


def write_depth(path, array):
    height, width = array.shape
    match path.suffix:
        case ".pgm":
            path.write_bytes(f"P5 {width} {height} {max(256, array.max())}\n".encode() + array.astype(">u2").tobytes())
        case ".pfm":
            path.write_bytes(f"Pf\n{width} {height}\n-1.0\n".encode() + array[::-1].astype("<f4").tobytes())
        case ".npy":
            np.save(path, array[..., None].astype(array.dtype.newbyteorder(">")))
        case ".npz":
            np.savez_compressed(path, pose=np.eye(4), depth=array)
        case ".h5":
            with h5py.File(path, "w") as file:
                file["camera/depth"] = array
                file["camera/rgb"] = create_colour()
        case ".exr":
            OpenEXR.File({"type": OpenEXR.scanlineimage}, {"Z": np.ascontiguousarray(array)}).write(str(path))
        case _:
            save_array(path, array)
    return path


@pytest.mark.parametrize("suffix", [".png", ".pgm", ".tiff", ".npy", ".npz", ".h5"])
@given(stored=arrays(np.uint16, SHAPES))
def test_integer_depth_round_trips(tmp_path_factory, suffix, stored):
    path = write_depth(tmp_path_factory.getbasetemp() / f"integers{suffix}", stored)
    np.testing.assert_allclose(read_depth(path, 5000), np.where(stored == 65535, 0, stored / 5000), rtol=1e-6)


@pytest.mark.parametrize("suffix", [".tif", ".pfm", ".exr", ".npy", ".npz", ".h5"])
@given(
    stored=arrays(np.float32, SHAPES, elements=st.floats(-5, 90, width=32) | st.sampled_from([np.nan, np.inf, 65535]))
)
def test_float_depth_round_trips(tmp_path_factory, suffix, stored):
    depth = read_depth(write_depth(tmp_path_factory.getbasetemp() / f"floats{suffix}", stored), "m")
    assert depth.dtype == torch.float32
    np.testing.assert_array_equal(depth, np.where((stored > 0) & (stored <= 90), stored, 0))


def test_real_files_match_reference_statistics(shared):
    units = {"tum_fr1_rpy": 5000, "kitti": 256, "sunrgbd_raw_kv2": "sun", "npy_float_millimetres": "mm"}
    for entry in json.loads((shared / "formats/expected.json").read_text()):
        path = shared / "formats" / entry["depth"]
        if not entry["metric"]:
            with pytest.raises(ValueError, match="8-bit|colour-mapped"):
                read_depth(path)
            continue
        depth = read_depth(path, units.get(entry["source"]))
        assert np.median(depth[depth > 0]) == pytest.approx(entry["median_m"], abs=2e-3), path
        assert (depth == 0).float().mean() == pytest.approx(entry["invalid_share"], abs=1e-4), path


RAMP = np.arange(900, 9900, 7, dtype=np.uint16)[:1200].reshape(30, 40)


@pytest.mark.parametrize(
    ("name", "stored", "cause"),
    [
        ("a.npy", RAMP.astype(np.float32) + 0.5, "mm if they are millimetres"),
        ("a.npy", RAMP.astype(np.float32) * 100, "implausible in mm"),
        ("a.npy", RAMP / RAMP.max(), "normalised"),
        ("a.png", (RAMP << 3) | (RAMP >> 13), "to sun"),
        ("a.png", RAMP // 1000, "implausible in mm"),
        ("a.png", (RAMP // 40).astype(np.uint8), "8-bit"),
    ],
)
def test_implausible_unit_error_names_depth_unit(tmp_path, name, stored, cause):
    with pytest.raises(ValueError, match=cause) as error:
        read_depth(write_depth(tmp_path / name, stored))
    assert name in str(error.value) and "depth_unit" in str(error.value)


def test_explicit_units_are_applied_or_rejected(tmp_path):
    np.testing.assert_allclose(
        read_depth(save_array(tmp_path / "a.png", (RAMP << 3) | (RAMP >> 13)), "sun"), RAMP / 1000, 1e-6
    )
    path_8_bit = save_array(tmp_path / "b.png", (RAMP // 40).astype(np.uint8))
    assert np.median(read_depth(path_8_bit, "relative")) == pytest.approx(2.5)
    for unit in ("mm", "feet", 0, -1):
        with pytest.raises(ValueError, match="unit"):
            read_depth(path_8_bit, unit)


def encode_png_stub(width, height, bit_depth=16, colour_type=0):
    def encode_chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(bytes(1000))) + encode_chunk(b"IEND", b"")
    )


def test_oversized_dimensions_are_rejected_from_header(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png_stub(9000, 9000))
    (tmp_path / "b.png").write_bytes(encode_png_stub(10**6, 10**6))
    with (tmp_path / "c.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("depth", (10**6, 10**6), "f4", chunks=(10, 10))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}.*limit"):
            read_depth(path)


def test_corrupt_and_unsafe_file_errors_name_the_file(tmp_path):
    content = save_array(tmp_path / "cut.png", RAMP).read_bytes()
    (tmp_path / "cut.png").write_bytes(content[: len(content) // 2])
    (tmp_path / "three-16-bit-channels.png").write_bytes(encode_png_stub(4, 4, colour_type=2))
    np.save(tmp_path / "pickled.npy", np.array([[{}]], dtype=object))
    np.savez(tmp_path / "ambiguous.npz", a=RAMP, b=RAMP)
    for suffix in ("exr", "h5", "npz", "tif"):
        (tmp_path / f"empty.{suffix}").touch()
    for path in [*tmp_path.iterdir(), tmp_path / "missing.png"]:
        with pytest.raises(ValueError, match=path.name):
            read_depth(path)


def test_colour_mapped_depth_is_rejected_even_as_relative(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8))
    image.save(tmp_path / "rgb.png")
    image.quantize().save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="colour-mapped"):
            read_depth(path, "relative")


def test_colour_modes_and_dtypes_decode_to_rgb(tmp_path):
    for mode in ("L", "LA", "P", "RGBA"):
        Image.fromarray(create_colour(102)).convert(mode).save(tmp_path / f"{mode}.png")
    save_array(tmp_path / "16-bit.png", create_millimetres(102 * 257))
    np.save(tmp_path / "floats.npy", create_colour(102).transpose(2, 0, 1) / 255)
    for path in tmp_path.iterdir():
        assert torch.equal(read_colour(path), torch.full((3, 6, 8), 102, dtype=torch.uint8)), path


def test_exif_rotation_is_applied(tmp_path):
    expected = np.arange(144, dtype=np.uint8).reshape(6, 8, 3)
    buffer = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(expected)).save(buffer, "PNG", exif=exif)
    (tmp_path / "a.png").write_bytes(buffer.getvalue())
    np.testing.assert_array_equal(read_colour(tmp_path / "a.png").permute(1, 2, 0), expected)
