"""Writing images as an MP4 video."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from rgbd_ssl.errors import import_extra, require
from rgbd_ssl.files import PathLike, write_atomically

DEFAULT_FRAME_RATE = 10.0
FRAME_RATE_RANGE = (1, 240)
MAX_BITS_PER_PIXEL = 0.4
"""The bit rate limit: 15 kB for a frame of 640×480."""
FRAME_BITS_RANGE = (20_000, 2_000_000)


class VideoWriter:
    """A context manager that writes an H.264 MP4 file, which replaces `path` when the block ends without an error.

    The first image sets the size, rounded up to even numbers. An image of another size is scaled and padded to it.
    """

    def __init__(self, path: PathLike, frame_rate: float = DEFAULT_FRAME_RATE) -> None:
        low, high = FRAME_RATE_RANGE
        require(low <= frame_rate <= high, f"frame_rate must be in [{low}, {high}], got {frame_rate}.")
        import_extra("av", "video")
        self.path = Path(path)
        self.frame_rate = Fraction(float(frame_rate)).limit_denominator(100)
        self.frame_count = 0
        self.stream: Any = None
        self.exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):  # Ctrl-C is the normal end of a live loop.
            self.exit_stack.close()
        else:
            self.exit_stack.__exit__(error_type, error, traceback)

    def write_image(self, image: Image.Image) -> None:
        av = import_extra("av", "video")
        size = (image.width + image.width % 2, image.height + image.height % 2)
        if self.stream is None:
            self._open_stream(size)
        video_size = (self.stream.codec_context.width, self.stream.codec_context.height)
        if image.mode != "RGB":
            image = image.convert("RGB")
        if image.size != video_size:
            image = image.crop((0, 0, *size)) if size == video_size else ImageOps.pad(image, video_size)
        frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
        frame.pts = self.frame_count
        self.stream.container.mux(self.stream.encode(frame))
        self.frame_count += 1

    def _open_stream(self, size: tuple[int, int]) -> None:
        """`size` is (width, height)."""
        av = import_extra("av", "video")
        temporary_path = self.exit_stack.enter_context(write_atomically(self.path))
        # The path is absolute, because FFmpeg parses a relative one with a colon as a URL.
        container = av.open(str(temporary_path.absolute()), "w", "mp4", options={"movflags": "faststart"})
        self.exit_stack.enter_context(container)
        frame_bits = int(np.clip(MAX_BITS_PER_PIXEL * size[0] * size[1], *FRAME_BITS_RANGE))
        bit_rate = str(int(frame_bits * self.frame_rate))
        # FFmpeg converts RGB with the BT.601 matrix; players assume BT.709 for a large video without this tag.
        options = {"maxrate": bit_rate, "bufsize": bit_rate, "colorspace": "smpte170m"}
        if "libx264" in av.codecs_available:
            stream = container.add_stream("libx264", self.frame_rate, options | {"preset": "ultrafast", "crf": "26"})
        else:  # An FFmpeg build without GPL libraries.
            stream = container.add_stream("mpeg4", self.frame_rate, options | {"b": bit_rate})
        stream.codec_context.width = size[0]
        stream.codec_context.height = size[1]
        stream.codec_context.pix_fmt = "yuv420p"
        self.stream = stream
        self.exit_stack.callback(lambda: container.mux(stream.encode()))
