"""Extracting a dataset's pooled embeddings into one .npz file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.data.summary import describe_frames
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.inference import batch_by_size, encode_frames, get_evaluation_size, use_eval_mode
from rgbd_ssl.files import write_atomically
from rgbd_ssl.outputs import check_npz_output

FORMAT_VERSION = 1


def embed_dataset(
    encoder: Encoder, frames: FrameDataset, path: Path, inputs: str = "both", short_side: int = 0
) -> None:
    """Write `features` (N, C) and `ids` (N,) to `path`. A `short_side` of 0 selects the encoder's default."""
    require(path.suffix == ".npz", f"The output path must end in .npz, got {path}.")
    check_npz_output(path, "features", ("features", "ids", "format_version"))
    if inputs != "colour":
        check_depth_provenance(encoder.config, frames.info)
    logger.info(describe_frames(frames, inputs))
    encoder.to(get_default_device())

    def read_resized_frame(index: int) -> Frame:
        frame = replace(frames.read_frame(index), labels=None)
        return frame.resize_frame(get_evaluation_size(encoder, frame, short_side))

    features = np.empty((len(frames), encoder.head_hidden_size), dtype=np.float32)
    frame_ids: list[str] = []
    readable_frames = skip_unreadable(read_in_parallel(read_resized_frame, len(frames)), frames.info.source)
    with use_eval_mode(encoder), write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for batch in batch_by_size(readable_frames, encoder.device):
            pooled = encode_frames(encoder, batch, inputs, pooled_only=True).pooled
            features[len(frame_ids) : len(frame_ids) + len(batch)] = pooled.cpu().numpy()
            frame_ids += (frame.id for frame in batch)
        np.savez(file, features=features[: len(frame_ids)], ids=np.array(frame_ids), format_version=FORMAT_VERSION)
    logger.info(f"Wrote features of shape ({len(frame_ids)}, {encoder.head_hidden_size}) and their ids to {path}.")
