"""A frozen teacher's features of whole frames, cached on disk by content, so that every run and process shares them."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame
from rgbd_ssl.devices.selection import uses_cpu_kernels
from rgbd_ssl.files import write_tensors
from rgbd_ssl.geometry.resize import resize_colour
from rgbd_ssl.methods.teachers import Teacher
from rgbd_ssl.training.inputs_record import hash_weights

FORMAT_VERSION = 1
DISK_FRACTION = 0.5
"""A run adds at most this fraction of the space that was free when it first wrote."""


class FrameFeatures(NamedTuple):
    """In fp16."""

    feature_map: Tensor  # (C, h, w)
    pooled: Tensor  # (C,)


class TeacherFeatures:
    def __init__(
        self,
        teacher: Teacher,
        device: torch.device,
        cache_directory: Path | None = None,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Without `cache_directory`, features are computed on every call. `autocast` sets their precision."""
        self.teacher = teacher
        self.device = device
        self.autocast = autocast
        self.directory = None
        self.is_writable = True
        self.reserved_bytes: float | None = None
        if cache_directory:
            with autocast():
                dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
            description = (
                f"{FORMAT_VERSION} {hash_weights(teacher.model)} {teacher.describe_settings()} {device.type} {dtype}"
            )
            self.directory = cache_directory / f"teacher-{hashlib.sha256(description.encode()).hexdigest()[:24]}"
        teacher.model.to(device)

    @torch.no_grad()
    def encode_frames(self, frames: Sequence[Frame]) -> list[FrameFeatures]:
        """On the teacher's device."""
        images = [resize_colour(frame.rgb, self.teacher.get_input_size(frame)) for frame in frames]
        paths = list(map(self._get_path, images))
        results = {index: features for index, path in enumerate(paths) if (features := self._load_features(path))}
        # A CPU is as fast frame by frame, and then no frame's features depend on its batch, so resuming is exact.
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, image in enumerate(images):
            if index not in results:
                groups[index if uses_cpu_kernels(self.device) else image.shape].append(index)
        for indices in groups.values():
            with self.autocast():
                feature_maps, pooled = self.teacher(torch.stack([images[index] for index in indices]).to(self.device))
            for index, feature_map, embedding in zip(indices, feature_maps, pooled, strict=True):
                results[index] = FrameFeatures(feature_map.half().contiguous(), embedding.half())
                self._save_features(paths[index], results[index])
        return [results[index] for index in range(len(frames))]

    def _get_path(self, image: Tensor) -> Path | None:
        if self.directory is None:
            return None
        digest = hashlib.sha256(image.contiguous().numpy()).hexdigest()[:32]
        return self.directory / digest[:2] / f"{digest}-{image.shape[1]}.safetensors"

    def _load_features(self, path: Path | None) -> FrameFeatures | None:
        if path:
            with suppress(OSError, SafetensorError):  # A missing or damaged file is computed again.
                return FrameFeatures(**load_file(path, str(self.device)))
        return None

    def _save_features(self, path: Path | None, features: FrameFeatures) -> None:
        if path is None or not self.is_writable:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            free_bytes = shutil.disk_usage(path.parent).free
            self.reserved_bytes = self.reserved_bytes or (1 - DISK_FRACTION) * free_bytes
            if free_bytes < self.reserved_bytes:
                raise OSError(f"{self.directory} has {free_bytes / 1e9:.1f} GB free")
            write_tensors(path, features._asdict(), {})
        except OSError as error:
            self.is_writable = False
            logger.info(f"No more teacher features are cached on disk: {error}. --data.cache_dir moves the cache.")
