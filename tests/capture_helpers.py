"""Frames whose pixel values identify them, and a video writer."""

from fractions import Fraction

import av
import numpy as np

SIZE = (48, 64)


def create_rgb(index):
    return np.full((*SIZE, 3), (20 + 20 * index, 120, 30), np.uint8)


def create_depth_mm(index, size=SIZE):
    depth = np.full(size, 1000 + 100 * index, np.uint16)
    depth[0] = 0
    return depth


def identify_frames(frames):
    """The indices that each frame's colour and depth were created from."""
    return [
        (round((int(frame.rgb[0, 9, 9]) - 20) / 20), round((float(frame.depth[0, -1, -1]) - 1) * 10, 1))
        for frame in frames
    ]


def repeat_indices(indices):
    return [(index, index) for index in indices]


def write_video(path, images, pixel_format="rgb24", first_pts=0, fps=30):
    """Colour as H.264, and other pixel formats as lossless FFV1 in Matroska, whatever the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_colour = pixel_format == "rgb24"
    with av.open(str(path), "w", format=None if is_colour else "matroska") as container:
        stream = container.add_stream("libx264" if is_colour else "ffv1", fps)
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt = "yuv420p" if is_colour else pixel_format
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, pixel_format)
            frame.pts = first_pts + index
            frame.time_base = Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
