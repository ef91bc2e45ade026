"""Semi-supervised detection by self-training: pseudo-labelled boxes on the unlabelled frames."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from rgbd_ssl.data import FrameDataset
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES, Annotations, FrameBoxes, derive_annotations
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.inference import detect_frames
from rgbd_ssl.devices.collectives import WorkShard
from rgbd_ssl.files import write_tensors
from rgbd_ssl.geometry.boxes import Boxes

PSEUDO_LABEL_FILE = "pseudo_boxes.safetensors"
MIN_BOX_SCORE = 0.45
MIN_IGNORED_SCORE = 0.25
"""A box between the two scores is an ignore region: neither an object nor background."""
BOX_FIELDS = ("centres", "sizes", "rotations", "classes")


def write_pseudo_boxes(teacher: Detector, frames: FrameDataset, path: Path, work_shard: WorkShard) -> None:
    """Each frame's size, intrinsics and boxes, as one table each. An existing file stays, so that resuming is exact."""
    if work_shard.gather_parts(path.exists())[0]:
        return
    indices = {frames.get_frame_id(index): index for index in range(len(frames))}
    rows = []
    if part := frames[work_shard.select_part(len(frames))]:
        for frame, (boxes, scores, _) in detect_frames(teacher, part, teacher.config.inputs):
            # A box is listed once for each likely class, by descending score.
            is_repeated = (boxes.centres[:, None] == boxes.centres).all(2).tril(-1).any(1)
            is_kept = (scores >= MIN_IGNORED_SCORE) & ~is_repeated
            header = torch.tensor([[indices[frame.id], *frame.size, int(is_kept.sum())]])
            values = {"frames": header, "intrinsics": frame.resolve_intrinsics()[None], "scores": scores[is_kept]}
            rows.append(values | vars(boxes[is_kept]))
    rows = [row for part_rows in work_shard.gather_parts(rows) for row in part_rows]
    if work_shard.rank == 0:
        write_tensors(path, {name: torch.cat([row[name] for row in rows]) for name in rows[0]}, {})
    work_shard.gather_parts(None)  # The others wait for the file.


def read_pseudo_boxes(path: Path, labelled: Annotations) -> tuple[np.ndarray, Annotations]:
    """The indices of the frames that the teacher could read, and `labelled` followed by their annotations."""
    table = load_file(path)
    frame_indices, heights, widths, counts = table["frames"].T.tolist()
    columns = zip(*(table[name].split(counts) for name in ("scores", *BOX_FIELDS)), strict=True)
    frames = [
        FrameBoxes(
            size,
            intrinsics,
            Boxes(*fields),
            torch.where(scores >= MIN_BOX_SCORE, 1, TRAINING_IGNORE_RULES.visibility).tolist(),
        )
        for size, intrinsics, (scores, *fields) in zip(
            zip(heights, widths, strict=True), table["intrinsics"], columns, strict=True
        )
    ]
    pseudo = derive_annotations("", list(labelled.categories.values()), frames)
    pseudo.objects["category"] = np.array(list(labelled.categories))[pseudo.objects["category"]]
    pseudo.objects["image"] += len(labelled.images)
    # Omni3D's training rules keep a box that reaches behind the camera, if it is valid.
    pseudo.objects["unreliable"] = pseudo.objects["centre"][:, 2] <= 0
    images = np.concatenate([labelled.images, pseudo.images])
    return np.array(frame_indices), replace(
        labelled, images=images, objects=np.concatenate([labelled.objects, pseudo.objects])
    )
