"""Frame identity by content, so that a renamed, linked or packed copy of a training frame is never scored."""

import hashlib
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import Frame, FrameDataset, Subset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import InputError, UnreadableFileError, require

DIGEST_COLUMNS = ("colour images", "depth images", "intrinsics", "labels")
NO_DIGEST = 0
"""For a missing or unreadable image."""
UNIFORM_DIGEST_BIT = 1
"""Set in the digest of an image with one value, such as a black frame, which identifies no frame."""
PIXEL_STRIDE = 3
"""Sensor noise makes every third row and column as distinctive as the whole image."""


def compute_frame_digest(frame: Frame) -> Tensor:
    """(4,) int64 digests of `DIGEST_COLUMNS`, for a frame at its stored resolution."""
    image_digests = [_hash_image(image[:, ::PIXEL_STRIDE, ::PIXEL_STRIDE]) for image in (frame.rgb, frame.depth)]
    optional_digests = [
        NO_DIGEST if tensor is None else _hash_image(tensor[None]) for tensor in (frame.intrinsics, frame.labels)
    ]
    return torch.tensor(image_digests + optional_digests)


def _hash_image(image: Tensor) -> int:
    pixels = np.ascontiguousarray(image.numpy())
    digest = int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True) & ~UNIFORM_DIGEST_BIT
    # The first row decides nearly every image.
    is_uniform = all((rows == pixels[:, :1, :1]).all() for rows in (pixels[:, :1], pixels))
    return digest | UNIFORM_DIGEST_BIT if is_uniform else digest


@singledispatch
def read_digest(frames: FrameDataset, index: int) -> Tensor:
    return compute_frame_digest(frames.read_frame(index))


@read_digest.register
def _read_subset_digest(frames: Subset, index: int) -> Tensor:
    return read_digest(frames.frames, int(frames.indices[index]))


def mark_as_modifying[Dataset: type[Subset]](dataset_class: Dataset) -> Dataset:
    """Class decorator for a `Subset` that changes its frames' content, so that its source's digests do not apply."""
    read_digest.register(dataset_class, read_digest.dispatch(FrameDataset))
    return dataset_class


def read_digests(frames: FrameDataset) -> Tensor:
    """(N, 4) int64; see `compute_frame_digest`. The row of an unreadable frame is `NO_DIGEST`."""
    digests = torch.full((len(frames), len(DIGEST_COLUMNS)), NO_DIGEST)
    for index, digest in enumerate(read_in_parallel(lambda index: read_digest(frames, index), len(frames))):
        if not isinstance(digest, UnreadableFileError):
            digests[index] = digest
    return digests


def merge_digests(*digests: Tensor | None) -> Tensor | None:
    """The distinct (colour, depth) rows of all arguments, as a model's `trained_frames`."""
    tables = [rows[:, :2] for rows in digests if rows is not None]
    return torch.from_numpy(np.unique(torch.cat(tables).numpy(), axis=0)) if tables else None


class DigestIndex:
    """Finds copies of a set of frames. One equal image suffices, as a copy may have another unit or compression."""

    def __init__(self, digests: Tensor | None) -> None:
        rows = np.zeros((0, 2), np.int64) if digests is None else np.unique(digests[:, :2].numpy(), axis=0)
        self.identifying_digests = []
        for column in rows.T:
            values, counts = np.unique(column, return_counts=True)
            # An image that several distinct frames have, such as a rendered static depth map, identifies none.
            is_identifying = (counts == 1) & (values != NO_DIGEST) & (values & UNIFORM_DIGEST_BIT == 0)
            self.identifying_digests.append(values[is_identifying])
        is_textured = (rows & UNIFORM_DIGEST_BIT == 0).any(1) & (rows != NO_DIGEST).all(1)
        self.pair_keys = _combine_columns(rows[is_textured])

    def find_copies(self, digests: Tensor) -> np.ndarray:
        """(N,) bool: whether each row of `digests` is one of the indexed frames."""
        rows = digests[:, :2].numpy()
        colour_digests, depth_digests = self.identifying_digests
        has_colour_match = np.isin(rows[:, 0], colour_digests)
        has_depth_match = np.isin(rows[:, 1], depth_digests)
        return has_colour_match | has_depth_match | np.isin(_combine_columns(rows), self.pair_keys)


def _combine_columns(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0] ^ (rows[:, 1] >> 1)


def check_disjoint(train_digests: Tensor, val: FrameDataset, val_digests: Tensor) -> None:
    copy_indices = np.flatnonzero(DigestIndex(train_digests).find_copies(val_digests))
    if len(copy_indices):
        example_id = val.get_frame_id(int(copy_indices[0]))
        raise InputError(
            f"{len(copy_indices)} validation frames of {val.info.source}, such as {example_id}, "
            "are also training frames. Set data.split and eval.split to disjoint splits, "
            "or move eval.path out of data.path."
        )


def exclude_trained_frames(frames: FrameDataset, trained_frames: Tensor | None, option: str) -> FrameDataset:
    """`frames` without those in a model's `trained_frames`. `option` is the setting that keeps them."""
    if trained_frames is None:
        return frames
    is_trained = DigestIndex(trained_frames).find_copies(read_digests(frames))
    require(
        not is_trained.all(),
        f"The model was trained on all {len(frames)} frames of {frames.info.source}, with or without labels. "
        f"Score other frames, or pass {option}.",
    )
    if not is_trained.any():
        return frames
    logger.info(f"Excluding {is_trained.sum()} frames that the model was trained on; {option} includes them.")
    return frames[np.flatnonzero(~is_trained)]
