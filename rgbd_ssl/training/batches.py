"""Deterministic sampling and loading of each step's batch.

A sample's position in the run determines its frame and its views, so neither depends on the number of workers or
processes, or on resuming. Only a stream's order depends on the number of processes.
"""

import itertools
import os
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rgbd_ssl.augment.views import Augmentation, Batch
from rgbd_ssl.compat import get_worker_sentinels, stop_workers
from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.readers.table_dataset import FrameStream
from rgbd_ssl.devices.selection import supports_pinned_memory
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.training.signals import initialise_worker, mask_stop_signals

MAX_SUBSTITUTES = 64
MIN_STREAM_FRAME_COUNT = 1000
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
"""Not forkserver: a SIGTERM to the process group kills the server, and its workers then exit during the step."""


class SampleKey(NamedTuple):
    epoch: int
    key: Any
    """A frame's index, or a stream's undecoded row."""


class BatchShard(NamedTuple):
    """This process's part of the global batches of steps `start` to `stop`, exclusive."""

    batch_size: int
    start: int
    stop: int
    rank: int = 0
    process_count: int = 1


class BatchSource(Protocol):
    """What `Trainer.fit` trains on."""

    @property
    def frame_count(self) -> int | None:
        """The length of an epoch; None for a stream."""

    def hash_frame_ids(self) -> str:
        """Equal for two sources that yield the same frames in the same order."""

    def load_batches(self, shard: BatchShard, worker_count: int, device: torch.device) -> Generator[Batch]:
        """One batch for each step of `shard`, on any device."""

    def augment_batch(self, batch: Batch) -> Batch:
        """The augmentations that run on the training device, inside the step."""


class BatchDataset(Dataset[Batch]):
    """A `BatchSource` whose DataLoader workers read and crop the frames.

    A batch's "keys" holds, for each frame, a hashable identifier and the key that `read_frame` takes.
    """

    def __init__(
        self,
        source: FrameDataset | FrameStream,
        views: Augmentation,
        seed: int,
        short_side: int,
        check_frame: Callable[[Frame], None] | None = None,
    ) -> None:
        self.source = source
        self.views = views
        self.seed = seed
        self.short_side = short_side
        self.check_frame = check_frame

    @property
    def frame_count(self) -> int | None:
        return None if isinstance(self.source, FrameStream) else len(self.source)

    def hash_frame_ids(self) -> str:
        return "stream" if isinstance(self.source, FrameStream) else self.source.hash_frame_ids()

    def augment_batch(self, batch: Batch) -> Batch:
        return self.views.augment_batch(batch)

    def read_frame(self, key: Any) -> Frame:
        frame = self.source.decode_frame(key) if isinstance(self.source, FrameStream) else self.source.read_frame(key)
        if self.check_frame:
            self.check_frame(frame)
        return frame.downscale_frame(self.short_side)

    def iter_sample_keys(self, shard: BatchShard) -> Iterator[list[SampleKey]]:
        """The samples of this process's batch at each step of `shard`."""
        local_batch_size = shard.batch_size // shard.process_count
        if isinstance(self.source, FrameStream):
            rows = self.source.iter_rows(self.seed, shard.rank, shard.process_count)
            remaining_rows = itertools.islice(rows, shard.start * local_batch_size, None)
            row_batches = itertools.batched(remaining_rows, local_batch_size)
            for batch_rows in itertools.islice(row_batches, shard.stop - shard.start):
                yield [SampleKey(*row) for row in batch_rows]
            return
        frame_count = len(self.source)
        shuffled_epoch = -1
        permutation = np.arange(0)
        for step in range(shard.start, shard.stop):
            first_position = step * shard.batch_size + shard.rank * local_batch_size
            sample_keys = []
            for position in range(first_position, first_position + local_batch_size):
                epoch, index = divmod(position, frame_count)
                if epoch != shuffled_epoch:
                    shuffled_epoch = epoch
                    permutation = np.random.default_rng([self.seed, 0, epoch]).permutation(frame_count)
                sample_keys.append(SampleKey(epoch, int(permutation[index])))
            yield sample_keys

    def __getitem__(self, sample_keys: Any) -> Batch:
        """Errors are returned in the batch: raised in a worker, they would reach the user inside a traceback."""
        frames = []
        keys = []
        generators = []
        read_errors = []
        for position, (epoch, key) in enumerate(sample_keys):
            for candidate in self._iter_candidates(key, sample_keys[position + 1 :] + sample_keys[:position]):
                try:
                    frame = self.read_frame(candidate)
                    break
                except UnreadableFileError as error:
                    read_errors.append(str(error))
                except InputError as error:
                    return {"fatal_error": str(error)}
            else:
                return {"fatal_error": f"Too many frames are unreadable. {read_errors[-1]}"}
            sample_index = key if isinstance(key, int) else zlib.crc32(os.fsencode(frame.id))
            frames.append(frame)
            keys.append((candidate if isinstance(candidate, int) else frame.id, candidate))
            generators.append(np.random.default_rng([self.seed, 1, epoch, sample_index]))
        return self.views.crop_views(frames, generators) | {"keys": keys, "read_errors": read_errors}

    def _iter_candidates(self, key: Any, other_sample_keys: list[SampleKey]) -> Iterator[Any]:
        """`key`, then its substitutes in case it is unreadable."""
        yield key
        if isinstance(self.source, FrameStream):
            yield from (sample_key.key for sample_key in other_sample_keys)
        else:
            generator = np.random.default_rng([self.seed, 2, key])
            yield from generator.integers(len(self.source), size=MAX_SUBSTITUTES).tolist()

    def load_batches(self, shard: BatchShard, worker_count: int, device: torch.device) -> Generator[Batch]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=self.iter_sample_keys(shard),
            num_workers=worker_count,
            collate_fn=_skip_collation,
            pin_memory=supports_pinned_memory(device),
            worker_init_fn=initialise_worker,
            multiprocessing_context=START_METHOD if worker_count else None,
        )
        with mask_stop_signals():
            iterator: Any = iter(loader)
        try:
            yield from iterator
        except (OSError, EOFError) as error:
            # A worker that dies while transferring a batch breaks the connection before torch detects its exit.
            if worker_count and connection.wait(get_worker_sentinels(iterator), timeout=2):
                raise RuntimeError("A DataLoader worker died.") from error
            raise
        finally:
            if worker_count:  # Workers ignore the SIGTERM that Python sends them at exit.
                stop_workers(iterator)


def _skip_collation(batch: Any) -> Any:
    return batch


class SkippedFrames:
    """Logs each unreadable frame once, and raises when more than `max_fraction` of the frames are unreadable."""

    def __init__(self, max_fraction: float, frame_count: int | None) -> None:
        self.max_fraction = max_fraction
        self.frame_count = frame_count
        self.logged_errors: set[str] = set()

    def check_batch(self, batch: Batch, loaded_frame_count: int) -> None:
        if "fatal_error" in batch:
            raise InputError(batch["fatal_error"])
        for error in batch.pop("read_errors", ()):
            if error not in self.logged_errors:
                self.logged_errors.add(error)
                logger.warning(f"Skipped a frame. {error}")
        # A stream's length is unknown, and its first batches are too few to estimate a fraction from.
        frame_count = self.frame_count or max(MIN_STREAM_FRAME_COUNT, loaded_frame_count)
        if len(self.logged_errors) > max(1, self.max_fraction * frame_count):
            raise InputError(
                f"{len(self.logged_errors)} frames are unreadable, more than data.max_unreadable "
                f"({self.max_fraction:.0%}) allows. rgbd-ssl inspect lists them all."
            )
