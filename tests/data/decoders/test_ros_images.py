"""Image encodings of ROS messages."""

import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from bag_files import create_rgb, encode_png, encode_rvl
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from rgbd_ssl.data.decoders.ros_images import decode_image_message
from rgbd_ssl.data.decoders.rvl import decode_rvl

DEPTH_IMAGES = arrays(np.uint16, array_shapes(min_dims=2, max_dims=2), elements=st.just(0) | st.integers(0, 65535))
RGB = create_rgb(0, (4, 6))
ALPHA = np.full((4, 6, 1), 255, np.uint8)


def decode_raw(pixels, encoding, padding=0, size=None):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    height, width = size or pixels.shape[:2]
    fields = {"height": height, "width": width, "step": rows.shape[1], "is_bigendian": pixels.dtype.byteorder == ">"}
    return decode_image_message(SimpleNamespace(encoding=encoding, data=rows.ravel(), **fields))


def decode_compressed(data, image_format):
    return decode_image_message(SimpleNamespace(format=image_format, data=np.frombuffer(data, np.uint8)))


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "pixels"),
    [
        ("rgb8", RGB),
        ("bgr8", RGB[..., ::-1]),
        ("8UC3", RGB[..., ::-1]),
        ("rgba8", np.dstack([RGB, ALPHA])),
        ("bgra8", np.dstack([RGB[..., ::-1], ALPHA])),
        ("rgb16", (RGB.astype(np.uint16) << 8).astype(">u2")),
    ],
)
def test_colour_encodings_give_rgb(encoding, pixels, padding):
    np.testing.assert_array_equal(decode_raw(pixels, encoding, padding), RGB)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_keep_their_channels(pattern):
    tile = np.array([{"r": 200, "g": 100, "b": 30}[channel] for channel in pattern], np.uint8).reshape(2, 2)
    mosaic = np.tile(tile, (4, 4))
    assert decode_raw(mosaic, f"bayer_{pattern}8")[3, 3].tolist() == [200, 100, 30]
    assert decode_compressed(encode_png(mosaic), f"bayer_{pattern}8; png compressed ")[3, 3].tolist() == [200, 100, 30]


def test_yuv_encodings_decode_red():
    y, u, v = 81, 90, 240  # BT.601.
    for encoding, values in {"yuv422": [u, y, v, y], "yuv422_yuy2": [y, u, y, v], "YUYV": [y, u, y, v]}.items():
        pixels = np.tile(np.uint8(values), (2, 1)).reshape(2, 2, 2)
        np.testing.assert_allclose(decode_raw(pixels, encoding)[0, 0], [255, 0, 0], atol=2)
    for encoding, chroma in {"nv12": [u, v], "nv21": [v, u]}.items():
        pixels = np.uint8([[y, y], [y, y], chroma])
        np.testing.assert_allclose(decode_raw(pixels, encoding, size=(2, 2))[0, 0], [255, 0, 0], atol=2)


@given(DEPTH_IMAGES)
def test_integer_depth_is_lossless_in_every_transport(depth):
    rvl = struct.pack("<II", *depth.shape[::-1]) + encode_rvl(depth)
    for actual in (
        decode_raw(depth, "16UC1", padding=1),
        decode_raw(depth.astype(">u2"), "mono16"),
        decode_compressed(encode_png(depth), "16UC1; png compressed "),
        decode_compressed(bytes(12) + encode_png(depth), "16UC1; compressedDepth"),
        decode_compressed(bytes(12) + rvl, "16UC1; compressedDepth rvl"),
    ):
        np.testing.assert_array_equal(actual, depth)


@pytest.mark.parametrize("codec", ["png", "rvl"])
def test_float_compressed_depth_inverts_the_quantisation(codec):
    metres = np.float32([[0.5, 2, 9]])
    scale = 100 * 101
    offset = 1 - scale / 10
    values = np.uint16([[*(scale / metres[0] + offset), 0]])
    payload = encode_png(values) if codec == "png" else struct.pack("<II", 4, 1) + encode_rvl(values)
    actual = decode_compressed(struct.pack("<iff", 0, scale, offset) + payload, f"32FC1; compressedDepth {codec}")
    np.testing.assert_allclose(actual, [[0.5, 2, 9, 0]], rtol=1e-3)


@pytest.mark.parametrize("image_format", ["png", "rgb8; png compressed bgr8", "bgr8; png compressed bgr8"])
def test_compressed_colour_gives_rgb(image_format):
    bgr = RGB[..., ::-1]
    for stored in (bgr, np.dstack([bgr, bgr[..., 0]]), bgr.astype(np.uint16) << 8):
        np.testing.assert_array_equal(decode_compressed(encode_png(stored), image_format), RGB)
    np.testing.assert_array_equal(decode_compressed(encode_png(RGB), "rgb8; png compressed rgb8"), RGB)


@given(st.binary(max_size=64))
def test_arbitrary_rvl_data_decodes_or_raises_value_error(data):
    try:
        assert decode_rvl(np.frombuffer(data, np.uint8), 12).shape == (12,)
    except ValueError as error:
        assert "RVL" in str(error)


def test_malformed_messages_are_rejected():
    with pytest.raises(ValueError, match="do not hold 60×40"):
        decode_raw(RGB, "rgb8", size=(40, 60))
    with pytest.raises(ValueError, match="megapixels"):
        decode_compressed(bytes(12) + struct.pack("<II", 10**5, 10**5), "16UC1; compressedDepth rvl")
    with pytest.raises(ValueError, match="damaged"):
        decode_compressed(bytes(12) + encode_png(np.eye(40, dtype=np.uint16))[:-30], "16UC1; compressedDepth")
    with pytest.raises(ValueError, match="compressed to 8 bits"):
        decode_compressed(cv2.imencode(".jpg", RGB[..., 0])[1].tobytes(), "16UC1; jpeg compressed ")
