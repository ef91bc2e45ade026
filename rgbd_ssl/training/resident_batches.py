"""Batches from frames that stay in the training device's memory, cropped there without data workers."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.augment import Batch, MultiViewTransform, Views
from rgbd_ssl.augment.batched_crops import crop_batch
from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.frame import Subset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.devices.hardware import measure_free_bytes
from rgbd_ssl.devices.selection import copy_to_device
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.training.batches import BatchDataset, BatchShard

MEMORY_FRACTION = 0.25
BYTES_PER_PIXEL = 7


def fits_on_device(frame_count: int, sample: Sequence[Frame], device: torch.device) -> bool:
    """Whether `frame_count` frames as large as the largest of `sample` fit their part of the free memory."""
    pixel_count = max(frame.depth.numel() for frame in sample)
    return frame_count * pixel_count * BYTES_PER_PIXEL < MEMORY_FRACTION * measure_free_bytes(device)


class _ResidentFrames(Subset):
    """Holds the pixels of `batches` on `device`. Its frames have their size, id and intrinsics, but no pixels."""

    def __init__(self, batches: BatchDataset, device: torch.device) -> None:
        assert isinstance(batches.source, FrameDataset)
        super().__init__(batches.source, range(len(batches.source)))
        self.headers: list[Frame | UnreadableFileError] = []
        self.pixels: dict[int, tuple[Tensor, Tensor]] = {}
        """By the `id()` of a header."""
        for frame in read_in_parallel(batches.read_frame, len(self)):
            if isinstance(frame, UnreadableFileError):
                self.headers.append(frame)
                continue
            header = replace(frame, rgb=frame.rgb.to("meta"), depth=frame.depth.to("meta"), labels=None)
            header.intrinsics = frame.resolve_intrinsics().clone()
            self.headers.append(header)
            self.pixels[id(header)] = (frame.rgb.contiguous().to(device), frame.depth.to(device))

    def read_frame(self, index: int) -> Frame:
        header = self.headers[index]
        if isinstance(header, UnreadableFileError):
            raise UnreadableFileError(str(header))
        return header

    def stack_pixels(self, headers: Sequence[Frame]) -> tuple[Tensor, Tensor]:
        """(B, 3, H, W) and (B, 1, H, W), padded to the largest frame."""
        height, width = np.max([header.size for header in headers], axis=0).tolist()

        def pad_image(image: Tensor) -> Tensor:
            padding = (0, width - image.shape[2], 0, height - image.shape[1])
            return torch.nn.functional.pad(image, padding) if any(padding) else image

        rgb, depth = zip(*(self.pixels[id(header)] for header in headers), strict=True)
        return torch.stack(list(map(pad_image, rgb))), torch.stack(list(map(pad_image, depth)))


class _ResidentTransform(MultiViewTransform):
    def __init__(self, transform: MultiViewTransform, frames: _ResidentFrames) -> None:
        super().__init__(transform.settings, transform.view_count)
        self.frames = frames

    def crop_views(self, frames: Sequence[Frame], generators: Sequence[np.random.Generator]) -> Batch:
        rgb, depth = self.frames.stack_pixels(frames)
        batch = {}
        for name, (size, crops, *values) in self.sample_crops(frames, generators).items():
            crop_table = copy_to_device(torch.from_numpy(np.array(crops, np.int64)), rgb.device)
            values = [copy_to_device(value, rgb.device) for value in values]
            batch[name] = Views(*crop_batch(rgb, depth, crop_table, size), *values)
        return batch


class ResidentBatches(BatchDataset):
    """Gives the batches of `BatchDataset`, whose source must be a `FrameDataset` with a plain `MultiViewTransform`."""

    def load_batches(self, shard: BatchShard, worker_count: int, device: torch.device) -> Generator[Batch]:
        assert isinstance(self.views, MultiViewTransform)
        if shard.start >= shard.stop:
            return
        logger.info(f"Loading {self.frame_count} frames into the memory of {device} (--data.on_device).")
        frames = _ResidentFrames(self, device)
        batches = BatchDataset(frames, _ResidentTransform(self.views, frames), self.seed, self.short_side)
        yield from map(batches.__getitem__, batches.iter_sample_keys(shard))
