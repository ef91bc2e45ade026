"""Frames decoded once into memory-mapped shards.

A shard is one safetensors file, written atomically and named by a digest of its frames' fingerprints. A modified
frame therefore invalidates only its shard, and a killed process loses at most two shards.
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data.cache_shards import is_valid_shard, map_shard, write_shard
from rgbd_ssl.data.decoders.depth import read_samples
from rgbd_ssl.data.frame import Frame, FrameDataset, Subset
from rgbd_ssl.data.identity import compute_frame_digest, read_digest
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.files import write_atomically

FORMAT_VERSION = 3
MEAN_SHARD_FRAMES = 64
MAX_SHARD_FRAMES = 192
MAX_FREE_SPACE_FRACTION = 0.8


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rgbd-ssl"


class DownscaledDataset(Subset):
    """Training frames, cached or not: the shorter side is at most `short_side` pixels, and boxes are dropped."""

    def __init__(self, frames: FrameDataset, short_side: int) -> None:
        super().__init__(frames, range(len(frames)))
        self.short_side = short_side

    def read_frame(self, index: int) -> Frame:
        frame = self.frames.read_frame(index).downscale_frame(self.short_side)
        frame.boxes = None
        return frame


class CachedDataset(DownscaledDataset):
    """`shards` maps each shard's path to its frame indices. A cache miss falls back to `frames`."""

    def __init__(self, frames: FrameDataset, short_side: int, shards: dict[Path, range]) -> None:
        super().__init__(frames, short_side)
        self.paths = list(shards)
        self.starts = np.array([span.start for span in shards.values()])
        self._open_shards: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open_shards": {}}

    def read_frame(self, index: int) -> Frame:
        tensors = self.read_tensors(index)
        if not tensors:
            return super().read_frame(index)
        return Frame(
            self.get_frame_id(index),
            tensors["rgb"].permute(2, 0, 1),
            tensors["depth"],
            self.get_recording(index),
            tensors.get("intrinsics"),
            tensors.get("labels"),
            depth_kind=self.info.depth_kind,
        )

    def read_tensors(self, index: int, names: Sequence[str] = ()) -> dict[str, Tensor]:
        """A frame's cached tensors, by default all. Empty if it did not decode, or if the cache was deleted."""
        shard_index = int(self.starts.searchsorted(index, side="right")) - 1
        if shard_index not in self._open_shards:
            try:
                self._open_shards[shard_index] = map_shard(self.paths[shard_index])
            except FileNotFoundError:
                return {}
        shard, entries = self._open_shards[shard_index]
        slot = index - int(self.starts[shard_index])
        selected_names = (name for name in entries[slot].split() if not names or name in names)
        return {name: shard.get_tensor(f"{slot}.{name}") for name in selected_names}


@read_digest.register
def _read_cached_digest(frames: CachedDataset, index: int) -> Tensor:
    tensors = frames.read_tensors(index, ["digest"])
    return tensors["digest"] if tensors else read_digest(frames.frames, index)


def cache_dataset(frames: FrameDataset, short_side: int, cache_dir: Path, name: str = "") -> FrameDataset:
    """Update the cache in `cache_dir` and serve `frames` from it, or uncached if it cannot be written.

    The frames replace those cached earlier from the same source under the same `name`.
    """
    uncached = DownscaledDataset(frames, short_side)
    directory = cache_dir / _hash_lines([f"{FORMAT_VERSION} {short_side} {frames.info.source}", *filter(None, [name])])
    shards = {directory / f"{digest}.safetensors": span for digest, span in _plan_shards(frames)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / "lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            logger.info(f"Waiting for another process to fill the cache in {directory}.")
            lock.acquire()
        try:
            _update_shards(frames, short_side, directory, shards)
        finally:
            lock.release()
    except OSError as error:
        logger.info(f"Reading the files directly, without a cache: {error}. --data.cache_dir moves the cache.")
        return uncached
    return CachedDataset(frames, short_side, shards)


def _hash_lines(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:24]


def _plan_shards(frames: FrameDataset) -> list[tuple[str, range]]:
    """Each shard's name and frame indices. Boundaries depend on frame ids, so an insertion changes only one shard."""
    shards = []
    start = 0
    for index in range(len(frames)):
        is_boundary = zlib.crc32(os.fsencode(frames.get_frame_id(index))) % MEAN_SHARD_FRAMES == 0
        if is_boundary or index + 1 in (start + MAX_SHARD_FRAMES, len(frames)):
            span = range(start, index + 1)
            shards.append((_hash_lines([frames.get_fingerprint(frame_index) for frame_index in span]), span))
            start = index + 1
    return shards


def _encode_frame(frame: Frame, short_side: int) -> dict[str, Tensor]:
    digest = compute_frame_digest(frame)
    frame = frame.downscale_frame(short_side)
    optional_tensors = {"intrinsics": frame.intrinsics, "labels": frame.labels}
    present_tensors = {name: tensor for name, tensor in optional_tensors.items() if tensor is not None}
    return {"rgb": frame.rgb.permute(1, 2, 0), "depth": frame.depth, "digest": digest, **present_tensors}


def _update_shards(frames: FrameDataset, short_side: int, directory: Path, shards: dict[Path, range]) -> None:
    """Delete the stale entries of `directory` and write the missing `shards`. Raises `OSError` if they do not fit."""
    for stale_path in set(directory.iterdir()) - shards.keys() - {directory / "lock"}:
        if stale_path.is_dir():
            shutil.rmtree(stale_path)
        else:
            stale_path.unlink()
    missing_shards = {path: span for path, span in shards.items() if not is_valid_shard(path)}
    indices = [index for span in missing_shards.values() for index in span]
    if not indices:
        return

    samples = read_samples(lambda index: _encode_frame(frames.read_frame(index), short_side), range(len(frames)))
    sample_bytes = [sum(tensor.nbytes for tensor in entry.values()) for entry in samples.values()]
    required_bytes = len(indices) * np.mean(sample_bytes)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > MAX_FREE_SPACE_FRACTION * free_bytes:
        raise OSError(f"it needs {required_bytes / 1e9:.2f} GB and {directory} has {free_bytes / 1e9:.2f} GB free")
    logger.info(
        f"Caching {len(indices)} frames: {required_bytes / 1e9:.2f} GB in {directory} ({free_bytes / 1e9:.0f} GB free)."
    )

    def encode_frame(offset: int) -> dict[str, Tensor]:
        return samples.pop(indices[offset], None) or _encode_frame(frames.read_frame(indices[offset]), short_side)

    results = read_in_parallel(encode_frame, len(indices))
    entries = ({} if isinstance(result, UnreadableFileError) else result for result in results)
    # Committing a shard mostly waits for the disk, so it overlaps with decoding the next one.
    with closing(results), ThreadPoolExecutor(1) as committer:
        pending_commit: Future[None] = committer.submit(lambda: None)
        for path, span in missing_shards.items():
            with ExitStack() as stack:
                write_shard(stack.enter_context(write_atomically(path)), islice(entries, len(span)), len(span))
                pending_commit.result()
                pending_commit = committer.submit(stack.pop_all().close)
        pending_commit.result()
