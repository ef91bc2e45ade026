"""Random access to the frames of a video stream, with PyAV."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.arrays import MAX_PIXELS
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, import_extra, require

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm")
MAX_OPEN_DECODERS = 8
RECENT_FRAME_COUNT = 20
"""Parallel readers request consecutive frames slightly out of order."""
SEEK_MARGINS_S = (0, 1, 10)
DEMUXERS = "mov,matroska,avi"
"""FFmpeg detects the format from the content, and a playlist would make it open other files and URLs."""


def open_container(path: Path) -> Any:
    av: Any = import_extra("av", "video")
    try:
        return av.open(str(path.absolute()), container_options={"format_whitelist": DEMUXERS})
    except av.FFmpegError as error:
        raise UnreadableFileError(
            f"Cannot open the video {path}: {error.strerror}. It is damaged, or an MP4 file that was cut off "
            "before its index was written. Replace or remove it."
        ) from error


class VideoStream:
    """One video stream of a file, by default the first. Picklable, and safe under threads and fork.

    Opening reads the packets without decoding them. Frames are indexed in presentation order.
    """

    def __init__(self, path: Path, stream_index: int | None = None) -> None:
        self.path = path
        with open_container(path) as container:
            require(container.streams.video, f"{path} has no video stream. Replace or remove it.")
            stream = container.streams.video[0] if stream_index is None else container.streams[stream_index]
            require(stream.cctx, f"FFmpeg has no decoder for the video in {path}. Convert it to H.264.")
            self.stream_index: int = stream.index
            self.size: tuple[int, int] = (stream.cctx.height, stream.cctx.width)
            height, width = self.size
            require(
                height * width <= MAX_PIXELS,
                f"{path} is {width}×{height} and the limit is {MAX_PIXELS // 10**6} megapixels.",
            )
            self.pixel_format: str = stream.cctx.format.name if stream.cctx.format else ""
            self.time_base = float(stream.time_base)
            self.timestamps, self.keyframe_timestamps, has_partial_packet = _index_packets(container, stream)
            self.times_s = self.timestamps * self.time_base
            self.is_truncated = has_partial_packet or self._ends_early(container, stream)
        status = path.stat()
        self.decoder_key = (path.absolute(), self.stream_index, status.st_size, status.st_mtime_ns)

    def _ends_early(self, container: Any, stream: Any) -> bool:
        """Whether the header declares frames that the file lacks."""
        if stream.frames and "avi" not in container.format.name:  # AVI also counts skipped frames.
            return any(entry.pos + entry.size > container.size for entry in stream.index_entries[-1:])
        if not container.duration or len(self) < 1 or len(container.streams.audio):
            return False
        interval_s = float(np.diff(self.times_s).max(initial=1 / float(stream.average_rate or 30)))
        return bool(container.duration / 1e6 - self.times_s[-1] > 2.5 * interval_s)

    def __len__(self) -> int:
        return len(self.timestamps)

    def describe_truncation(self) -> list[str]:
        """The note for `RecordingDataset`, or an empty list."""
        return [f"{self.path} is truncated. Reading its {len(self)} whole frames."] if self.is_truncated else []

    def decode_frame(self, index: int) -> Any:
        """The `av.VideoFrame`, which other threads may share."""
        av: Any = import_extra("av", "video")
        decoder = _pool.get_decoder(self)
        with decoder.lock:
            try:
                return decoder.decode_frame(int(self.timestamps[index]))
            except (av.FFmpegError, EOFError) as error:
                decoder.frames = None
                raise UnreadableFileError(
                    f"Cannot decode frame {index} of {self.path}: {get_first_line(error)}. Replace the file."
                ) from error

    def read_rgb(self, index: int) -> Tensor:
        """(3, H, W) uint8, as stored: the container's display rotation is not applied."""
        av: Any = import_extra("av", "video")
        frame = av.video.reformatter.VideoReformatter().reformat(self.decode_frame(index), format="rgb24")
        return torch.from_numpy(np.array(frame.to_ndarray(), order="C")).permute(2, 0, 1)

    def read_plane(self, index: int) -> np.ndarray:
        """(H, W) uint8 or uint16: the stored grey or luma values, without range conversion."""
        frame = self.decode_frame(index)
        pixel_format = frame.format
        if pixel_format.is_rgb or (len(pixel_format.components) > 1 and not pixel_format.is_planar):
            raise InputError(f"{self.path} is {pixel_format.name} video, not depth. Store depth as gray16le.")
        dtype = np.dtype(f"{'>' if pixel_format.is_big_endian else '<'}u{(pixel_format.components[0].bits + 7) // 8}")
        plane = frame.planes[0]
        rows = np.frombuffer(plane, dtype).reshape(frame.height, plane.line_size // dtype.itemsize)
        return rows[:, : frame.width].astype(dtype.newbyteorder("="))


def _get_packet_timestamp(packet: Any) -> int | None:
    return packet.dts if packet.pts is None else packet.pts


def _index_packets(container: Any, stream: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    """The sorted timestamps of the whole frames and of the keyframes, and whether the data ends in a partial packet."""
    av: Any = import_extra("av", "video")
    timestamps = []
    keyframe_timestamps = []
    has_partial_packet = False
    try:
        for packet in container.demux(stream):
            timestamp = _get_packet_timestamp(packet)
            if not packet.size or timestamp is None:
                continue
            has_partial_packet = packet.is_corrupt
            if packet.is_keyframe:
                keyframe_timestamps.append(timestamp)
            if not packet.is_corrupt and not packet.is_discard:
                timestamps.append(timestamp)
    except av.FFmpegError:
        has_partial_packet = True
    return np.unique(np.array(timestamps, np.int64)), np.unique(keyframe_timestamps), has_partial_packet


class _Decoder:
    def __init__(self, video: VideoStream) -> None:
        self.video = video
        self.lock = threading.Lock()
        self.container: Any = None
        self.frames: Iterator[Any] | None = None
        self.position = 0
        """The timestamp of the last decoded frame."""
        self.recent_frames: OrderedDict[int, Any] = OrderedDict()

    def decode_frame(self, timestamp: int) -> Any:
        if timestamp in self.recent_frames:
            return self.recent_frames[timestamp]
        keyframes = self.video.keyframe_timestamps
        keyframe_count = keyframes.searchsorted(timestamp, side="right")
        keyframe = int(keyframes[keyframe_count - 1]) if keyframe_count else None
        skipped_count = np.diff(self.video.timestamps.searchsorted([self.position, keyframe or 0]))[0]
        if self.frames is None or timestamp <= self.position or skipped_count > 4:
            self.frames = self._decode_packets(self._seek_keyframe(keyframe))
        for frame in self.frames:
            self.position = _get_packet_timestamp(frame) or 0
            self.recent_frames[self.position] = frame
            if len(self.recent_frames) > RECENT_FRAME_COUNT:
                self.recent_frames.popitem(last=False)
            if self.position == timestamp:
                return frame
            if self.position > timestamp:
                break
        raise EOFError("its data is missing")

    def _open_stream(self) -> Any:
        self.container = open_container(self.video.path)
        stream = self.container.streams[self.video.stream_index]
        # Frame threads delay the output, which a seek among intra-only frames would pay for each time.
        stream.cctx.thread_type = "SLICE" if len(self.video.keyframe_timestamps) >= len(self.video) else "AUTO"
        return stream

    def _seek_keyframe(self, keyframe: int | None) -> Iterator[Any]:
        """The packets from `keyframe` on. A seek may land after it, since cues often index only the first track."""
        av: Any = import_extra("av", "video")
        stream = self.container.streams[self.video.stream_index] if self.container else self._open_stream()
        for margin_s in SEEK_MARGINS_S if keyframe is not None else ():
            assert keyframe is not None
            try:
                self.container.seek(max(0, round((keyframe * self.video.time_base - margin_s) * av.time_base)))
            except av.FFmpegError:
                break
            packets = self.container.demux(stream)
            for packet in packets:
                timestamp = _get_packet_timestamp(packet)
                if timestamp == keyframe:
                    yield packet
                    yield from packets
                    return
                if packet.is_keyframe and timestamp is not None and timestamp > keyframe:
                    break
        stream = self._open_stream()
        yield from self.container.demux(stream)

    @staticmethod
    def _decode_packets(packets: Iterator[Any]) -> Iterator[Any]:
        return (frame for packet in packets if not packet.is_corrupt for frame in packet.decode())


class _DecoderPool:
    """The most recently used decoders of this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.decoders: OrderedDict[object, _Decoder] = OrderedDict()
        self.inherited_decoders: list[_Decoder] = []

    def get_decoder(self, video: VideoStream) -> _Decoder:
        with self.lock:
            decoder = self.decoders.pop(video.decoder_key, None) or _Decoder(video)
            self.decoders[video.decoder_key] = decoder
            if len(self.decoders) > MAX_OPEN_DECODERS:
                self.decoders.popitem(last=False)
            return decoder

    def reset_after_fork(self) -> None:
        """Keep the parent's decoders alive: freeing one would join threads that do not exist in the child."""
        self.inherited_decoders += self.decoders.values()
        self.decoders = OrderedDict()
        self.lock = threading.Lock()


_pool = _DecoderPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_after_fork)
