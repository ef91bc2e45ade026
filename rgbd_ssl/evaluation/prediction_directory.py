"""The directory that `predict` writes: where it may be, and which files in it are predictions."""

import itertools
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.labels import CLASSES_FILE
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.output_directories import has_predicted_masks
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import contains_words, read_json
from rgbd_ssl.outputs import MARKER_FILE, replace_output_directory
from rgbd_ssl.visualisation.images import get_image_path

MASKS_DIRECTORY = "masks"
OVERLAYS_DIRECTORY = "overlays"
BOX_IMAGES_DIRECTORY = "pictures"
PREDICTIONS_FILE = "predictions.json"
VIDEOS_DIRECTORY = "overlay_videos"
POINT_CLOUDS_DIRECTORY = "point_clouds"
ENTRY_NAMES = (
    MASKS_DIRECTORY,
    OVERLAYS_DIRECTORY,
    BOX_IMAGES_DIRECTORY,
    PREDICTIONS_FILE,
    VIDEOS_DIRECTORY,
    POINT_CLOUDS_DIRECTORY,
)


def check_outside_dataset(output_directory: Path, dataset_path: str) -> None:
    """Reject a directory shared with frames: masks/ would become their labels, and the marker would hide them.

    A directory of predictions alone may be inside a dataset, whose listing skips it.
    """
    if not output_directory.is_dir():
        return
    other_entries = [
        entry
        for entry in output_directory.glob("[!.]*")
        if entry.name not in ENTRY_NAMES and not (entry / MARKER_FILE).exists()
    ]
    resolved_output = output_directory.resolve()
    dataset = Path(dataset_path).expanduser().resolve()
    is_shared = resolved_output == dataset or (other_entries and resolved_output.is_relative_to(dataset))
    has_depth_directory = any(entry.is_dir() and "depth" in entry.name.lower() for entry in other_entries)
    require(
        not is_shared and not has_depth_directory,
        f"--output {output_directory} holds a dataset's files, and predictions there would be read as its frames "
        f"or labels. Choose a new directory, such as {output_directory / 'predictions'}.",
    )


def replace_predictions(
    directory: Path, frames: FrameDataset, entry_names: Collection[str]
) -> AbstractContextManager[Path]:
    """Yield a staging directory whose `entry_names` replace the earlier predictions in `directory`."""
    return replace_output_directory(directory, entry_names, partial(_list_legacy_files, frames=frames))


def reserve_frame_path(directory: Path, frame_id: str, suffix: str) -> Path:
    """Create a frame's empty file. Ids such as a:b and a/b share a name, as A and a do on some file systems."""
    for attempt in itertools.count(1):
        path = get_image_path(directory, frame_id, suffix if attempt == 1 else f"~{attempt}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    if attempt > 1:
        logger.warning(f"Frame {frame_id!r} has another frame's file name, and is written as {path.name}.")
    return path


def _list_legacy_files(directory: Path, frames: FrameDataset) -> set[str]:
    """The prediction files in a `directory` without a marker file, as releases up to 0.4.0 wrote it."""
    paths = []
    if has_predicted_masks(directory / MASKS_DIRECTORY):
        masks_directory = directory / MASKS_DIRECTORY
        mask_paths = list(masks_directory.rglob("*.png"))
        paths += [masks_directory / CLASSES_FILE, *mask_paths]
        paths += [
            directory / OVERLAYS_DIRECTORY / path.relative_to(masks_directory).with_suffix(".jpg")
            for path in mask_paths
        ]
    frame_ids = _read_predicted_frame_ids(directory / PREDICTIONS_FILE)
    if frame_ids is not None:
        # A frame without detections has an image but no entry.
        frame_ids.update(map(frames.get_frame_id, range(len(frames))))
        paths.append(directory / PREDICTIONS_FILE)
        paths += [get_image_path(directory / BOX_IMAGES_DIRECTORY, frame_id, ".jpg") for frame_id in frame_ids]
    return {path.relative_to(directory).as_posix() for path in paths}


def _read_predicted_frame_ids(path: Path) -> set[str] | None:
    """None unless `predict` wrote `path`: each entry then has a "frame" key, unlike other detectors' entries."""
    if not path.is_file() or not contains_words(path, "[", "\n]"):
        return None
    with suppress(InputError):
        frame_ids = read_json(path, lambda entry: "category_name" in entry and entry.get("frame"))
        if isinstance(frame_ids, list) and all(isinstance(frame_id, str) for frame_id in frame_ids):
            return set(frame_ids)
    return None
