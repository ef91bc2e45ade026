"""Writing generated frames as files."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from rgbd_ssl.console import create_progress_bar
from rgbd_ssl.data.decoders.omni3d import encode_omni3d
from rgbd_ssl.data.decoders.stated_units import DEPTH_SCALE_FILE
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import require
from rgbd_ssl.files import read_json, write_atomically, write_json, write_text
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.scenes.dataset import TILTED_FRACTION, SceneFrames
from rgbd_ssl.scenes.sets import SCENE_SETS, TRAINING_SETS, generate_scene_set

FORMAT_VERSION = 1
RECORD_FILE = "scenes.json"
DEPTH_SCALE = 1000
"""Stored units per metre."""


def export_rooms(directory: Path, count: int, size: tuple[int, int], seed: int) -> None:
    """Write `count` training rooms and a quarter as many validation rooms, with their 3D boxes."""
    train = SceneFrames(count, size, 2 * seed, TILTED_FRACTION)
    val = SceneFrames(math.ceil(count / 4), size, 2 * seed + 1, TILTED_FRACTION)
    export_frames({"train": train, "val": val}, directory, boxes=True)


def export_sets(
    directory: Path, count: int, size: tuple[int, int], seed: int, training_sets: Sequence[str] = ()
) -> None:
    """Write a directory with a val split for each of `SCENE_SETS`. `training_sets` also get a train split."""
    for name in create_progress_bar(SCENE_SETS, unit="set"):
        train, val = generate_scene_set(name, size, (count, math.ceil(count / 4)), seed)
        splits = {"train": train, "val": val} if name in (training_sets or TRAINING_SETS) else {"val": val}
        export_frames(splits, directory / name)


def export_frames(splits: Mapping[str, FrameDataset], directory: Path, boxes: bool = False) -> None:
    """Write rgb/, depth/, labels/ and <split>.txt; with `boxes`, also Omni3D/scenes_<split>.json. Resumable."""
    _claim_directory(directory, {split: [len(frames), frames.get_fingerprint(0)] for split, frames in splits.items()})
    write_text(directory / DEPTH_SCALE_FILE, f"{DEPTH_SCALE}\n")
    first_image_id = 0
    for split, frames in splits.items():
        names = [f"{split}_{frames.get_frame_id(index)}" for index in range(len(frames))]
        _write_images(frames, names, directory)
        write_text(directory / f"{split}.txt", "".join(f"{name}\n" for name in names))
        if boxes:
            files = [
                {"file_path": f"rgb/{name}.png", "depth_path": f"depth/{name}.png", "depth_scale": DEPTH_SCALE}
                for name in names
            ]
            content = encode_omni3d(frames.get_annotations(), files, first_image_id)
            write_text(directory / "Omni3D" / f"scenes_{split}.json", json.dumps(content))
        first_image_id += len(frames)
    intrinsics = frames.read_frame(0).resolve_intrinsics().tolist()
    write_text(directory / "classes.txt", "".join(f"{name}\n" for name in frames.info.class_names))
    write_text(directory / "intrinsics.txt", "".join(" ".join(map(str, row)) + "\n" for row in intrinsics))


def _claim_directory(directory: Path, splits: dict[str, list[object]]) -> None:
    """Record `splits` in an empty `directory`, or check that it contains an export of the same splits."""
    record = {"format_version": FORMAT_VERSION, "splits": splits}
    record_path = directory / RECORD_FILE
    if record_path.is_file():
        stored_record = read_json(record_path)
        version = stored_record.get("format_version") if isinstance(stored_record, dict) else None
        check_format_version(version, FORMAT_VERSION, directory)
        require(
            stored_record == record,
            f"{directory} holds other scenes: {RECORD_FILE} has {stored_record.get('splits')}, got {splits}. "
            "Choose an empty directory.",
        )
    else:
        require(not any(directory.glob("[!.]*")), f"{directory} holds other files. Choose an empty directory.")
        write_json(record_path, record)


def _write_images(frames: FrameDataset, names: list[str], directory: Path) -> None:
    def write_frame(index: int) -> None:
        file_name = f"{names[index]}.png"
        if (directory / "labels" / file_name).is_file():  # Labels are written last, so the frame is complete.
            return
        frame = frames.read_frame(index)
        assert frame.labels is not None
        millimetres = (frame.depth[0] * DEPTH_SCALE).round().numpy().astype(np.uint16)
        arrays = {"rgb": frame.rgb.permute(1, 2, 0).numpy(), "depth": millimetres, "labels": frame.labels.numpy()}
        for subdirectory, array in arrays.items():
            with write_atomically(directory / subdirectory / file_name) as temporary_path:
                Image.fromarray(array).save(temporary_path, compress_level=1)

    for _ in read_in_parallel(write_frame, len(frames)):
        pass
