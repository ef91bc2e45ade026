import struct
import zlib

import numpy as np
import pytest
from helpers import create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rgbd_ssl import open_dataset, read_colour
from rgbd_ssl.data.decoders.arrays import InMemoryFile
from rgbd_ssl.data.decoders.colour import read_stored_colour


def encode_png(values, significant_bits=None):
    """A 16-bit RGB or RGBA PNG, which Pillow cannot write."""
    height, width, channel_count = values.shape
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channel_count], 0, 0, 0))]
    if significant_bits:
        chunks.append((b"sBIT", bytes([significant_bits] * channel_count)))
    chunks += [
        (b"IDAT", zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))),
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body)) for name, body in chunks
    )


def encode_tiff(values, is_compressed):
    height, width, channel_count = values.shape
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if is_compressed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: channel_count}
    tags |= {278: height, 279: len(pixels)} | ({338: 2} if channel_count == 4 else {})
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)


def create_image(peak):
    """200 everywhere but in the last pixel."""
    values = np.full((6, 8, 3), 200, np.uint16)
    values[-1, -1] = peak
    return values


def write_frames(root, peaks):
    (root / "rgb").mkdir()
    for index, peak in enumerate(peaks):
        (root / f"rgb/{index}.png").write_bytes(encode_png(create_image(peak)))
        save_array(root / f"depth/{index}.png", create_millimetres())
    return root


@given(arrays(np.uint16, st.tuples(st.integers(5, 7), st.integers(5, 7), st.integers(3, 4))))
def test_all_16_bits_are_decoded(values):
    files = [("a.png", encode_png(values)), ("a.tif", encode_tiff(values, False)), ("b.tif", encode_tiff(values, True))]
    for name, content in files:
        np.testing.assert_array_equal(read_stored_colour(InMemoryFile(name, content)).values, values[..., :3])


@pytest.mark.parametrize(("white_level", "expected"), [(255, 200), (1023, 50), (4095, 12), (65535, 1)])
def test_white_level_is_consistent_across_frames(tmp_path, white_level, expected):
    first_frame, second_frame = open_dataset(write_frames(tmp_path, [200, white_level]))
    assert (first_frame.rgb[0, 0, 0], second_frame.rgb[0, 0, 0], second_frame.rgb[0, -1, -1]) == (
        expected,
        expected,
        255,
    )


def test_ambiguous_white_level_must_be_stated(tmp_path):
    with pytest.raises(ValueError, match="from 200 to 3000.*colour_white_level"):
        open_dataset(write_frames(tmp_path, [200, 3000]))[0]
    (tmp_path / "rgbd-ssl.json").write_text('{"colour_white_level": 4095}')
    assert open_dataset(tmp_path)[1].rgb.max() == read_colour(tmp_path / "rgb/1.png").max() == 187


def test_unsampled_frame_above_white_level_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="1.png reaches 4095"):
        list(open_dataset(write_frames(tmp_path, [200, 4095, *[200] * 20])).iter_readable())


def test_bit_depth_in_file_header_is_applied(tmp_path):
    values = create_image(2048)
    files = {
        "unscaled.png": encode_png(values, 12),
        "shifted.png": encode_png(values << 4, 12),
        "a.ppm": b"P6 8 6 4095\n" + values.astype(">u2").tobytes(),
        "b.ppm": b"P5 8 6 4095\n" + values[..., 0].astype(">u2").tobytes(),
        "a.pgm": b"P5 8 6 4095\n" + values[..., 0].astype(">u2").tobytes(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert read_colour(tmp_path / name).unique().tolist() == [12, 128], name


@pytest.mark.parametrize(("low", "high"), [(-2.1, 2.6), (0.1, 7.5)])
def test_standardised_and_radiance_floats_are_rejected(tmp_path, low, high):
    np.save(tmp_path / "a.npy", np.linspace(low, high, 144).reshape(6, 8, 3))
    with pytest.raises(ValueError, match="a.npy ranges from"):
        read_colour(tmp_path / "a.npy")
