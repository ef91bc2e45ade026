"""The pixels of sensor_msgs/Image and sensor_msgs/CompressedImage. A malformed message raises `ValueError`."""

import io
import struct
from typing import Any

import numpy as np
from PIL import Image

from rgbd_ssl.data.decoders.arrays import MAX_PIXELS, PILLOW_FORMATS
from rgbd_ssl.data.decoders.rvl import decode_rvl
from rgbd_ssl.errors import import_extra

DEPTH_DTYPES = {"16uc1": "u2", "mono16": "u2", "z16": "u2", "16sc1": "i2", "32fc1": "f4", "64fc1": "f8"}
COLOUR_LAYOUTS = {
    "rgb8": ("u1", 3, ""),
    "bgr8": ("u1", 3, "BGR2RGB"),
    "8uc3": ("u1", 3, "BGR2RGB"),
    "rgba8": ("u1", 4, "RGBA2RGB"),
    "bgra8": ("u1", 4, "BGRA2RGB"),
    "8uc4": ("u1", 4, "BGRA2RGB"),
    "rgb16": ("u2", 3, ""),
    "bgr16": ("u2", 3, "BGR2RGB"),
    "rgba16": ("u2", 4, "RGBA2RGB"),
    "bgra16": ("u2", 4, "BGRA2RGB"),
    "mono8": ("u1", 1, "GRAY2RGB"),
    "8uc1": ("u1", 1, "GRAY2RGB"),
    "yuv422": ("u1", 2, "YUV2RGB_UYVY"),
    "uyvy": ("u1", 2, "YUV2RGB_UYVY"),
    "yuv422_yuy2": ("u1", 2, "YUV2RGB_YUY2"),
    "yuyv": ("u1", 2, "YUV2RGB_YUY2"),
    "nv12": ("u1", 1, "YUV2RGB_NV12"),
    "nv21": ("u1", 1, "YUV2RGB_NV21"),
} | {
    f"bayer_{pattern}{bits}": (f"u{bits // 8}", 1, f"Bayer{pattern.upper()}2RGB")
    for pattern in ("rggb", "bggr", "gbrg", "grbg")
    for bits in (8, 16)
}
"""By encoding: the dtype, the channel count and OpenCV's conversion."""
DEPTH_HEADER = struct.Struct("<iff")
"""compressedDepth's format enumeration, and the two parameters of its inverse depth quantisation."""


def get_encoding(message: Any) -> str:
    """The lower-case encoding before any compression. It is the codec's name if the message states no other."""
    return (message.encoding if hasattr(message, "encoding") else message.format.partition(";")[0]).strip().lower()


def decode_image_message(message: Any) -> np.ndarray:
    """(H, W, 3) uint8 RGB, or (H, W) stored depth for one channel of more than 8 bits."""
    encoding = get_encoding(message)
    if hasattr(message, "format") or encoding == "mjpeg":
        return _decode_compressed(message.data, getattr(message, "format", "").lower(), encoding)
    if encoding in DEPTH_DTYPES:
        return _view_rows(message, DEPTH_DTYPES[encoding], message.height, 1)[..., 0]
    if encoding not in COLOUR_LAYOUTS:
        raise ValueError(f"its encoding {encoding[:40]!r} is not supported")
    dtype, channel_count, conversion = COLOUR_LAYOUTS[encoding]
    row_count = message.height * 3 // 2 if encoding.startswith("nv") else message.height
    return _convert_to_rgb(_view_rows(message, dtype, row_count, channel_count), conversion)


def _view_rows(message: Any, type_code: str, row_count: int, channel_count: int) -> np.ndarray:
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}{type_code}")
    row_bytes = message.width * channel_count * dtype.itemsize
    is_packed = len(message.data) == row_count * row_bytes  # Some publishers leave `step` unset.
    step = row_bytes if is_packed else message.step
    if not 0 < row_bytes <= step or not 0 < row_count * step <= len(message.data):
        raise ValueError(f"its {len(message.data)} bytes do not hold {message.width}×{message.height} pixels")
    rows = message.data[: row_count * step].reshape(row_count, step)[:, :row_bytes]
    pixels = rows.view(dtype).reshape(row_count, message.width, channel_count)
    return pixels.astype(dtype.newbyteorder("="), copy=False)


def _convert_to_rgb(pixels: np.ndarray, conversion: str) -> np.ndarray:
    import cv2

    try:
        rgb = cv2.cvtColor(pixels, getattr(cv2, f"COLOR_{conversion}")) if conversion else pixels
    except cv2.error as error:
        raise ValueError(f"its shape {pixels.shape} does not suit the conversion {conversion}") from error
    return np.require(rgb if rgb.dtype == np.uint8 else rgb >> 8, np.uint8, ["C", "W"])


def _decode_compressed(data: np.ndarray, image_format: str, encoding: str) -> np.ndarray:
    if "compresseddepth" in image_format or data[DEPTH_HEADER.size :][:4].tobytes() == b"\x89PNG":
        return _decode_compressed_depth(data, image_format, encoding)
    pixels = _decode_file(data)
    if pixels.ndim == 3:
        # Early versions of compressed_image_transport passed RGB to OpenCV's encoder, which expects BGR.
        return _convert_to_rgb(pixels, "BGR2RGB" if "compressed rgb" in image_format else "")
    if encoding.startswith("bayer") and encoding in COLOUR_LAYOUTS:
        return _convert_to_rgb(pixels, COLOUR_LAYOUTS[encoding][2])
    if pixels.itemsize == 1 and encoding in DEPTH_DTYPES:
        raise ValueError(f"its {encoding} values were compressed to 8 bits, so record compressedDepth instead")
    return pixels if pixels.itemsize > 1 else _convert_to_rgb(pixels, "GRAY2RGB")


def _decode_compressed_depth(data: np.ndarray, image_format: str, encoding: str) -> np.ndarray:
    has_header = data[:4].tobytes() != b"\x89PNG"
    payload = data[DEPTH_HEADER.size :] if has_header else data
    if image_format.strip().endswith("rvl"):
        width, height = struct.unpack_from("<II", payload)
        _check_pixel_count(width, height)
        values = decode_rvl(payload[8:], width * height).reshape(height, width)
    else:
        values = _decode_file(payload)
    if values.ndim != 2 or values.itemsize == 1:
        raise ValueError("its compressedDepth image is not one 16-bit channel")
    if encoding != "32fc1" or not has_header:
        return values
    _, scale, offset = DEPTH_HEADER.unpack_from(data)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(values, np.float32(scale) / (values.astype(np.float32) - np.float32(offset)), np.float32(0))


def _check_pixel_count(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it declares {width}×{height} pixels and the limit is {MAX_PIXELS // 10**6} megapixels")


def _decode_file(data: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, 3) RGB, at the stored bit depth."""
    import cv2

    try:
        header = Image.open(io.BytesIO(data.tobytes()), formats=PILLOW_FORMATS)
    except (Image.UnidentifiedImageError, Image.DecompressionBombError):
        raise ValueError("it is not a JPEG, PNG or TIFF image of a supported size") from None
    _check_pixel_count(*header.size)
    if (header.format, header.mode) == ("PNG", "I;16") and "transparency" not in header.info:
        imagecodecs = import_extra("imagecodecs", "ros")
        try:
            return imagecodecs.png_decode(data)  # Up to twice as fast as OpenCV's build of libpng.
        except imagecodecs.PngError as error:
            raise ValueError("its image is damaged") from error
    colour_flag = cv2.IMREAD_GRAYSCALE if Image.getmodebase(header.mode) == "L" else cv2.IMREAD_COLOR_RGB
    pixels = cv2.imdecode(data, colour_flag | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise ValueError("its image is damaged")
    return pixels
