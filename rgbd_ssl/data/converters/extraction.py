"""Writing diverse frames as images for a labelling tool."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import FrameDataset, Subset
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.data.readers.export_names import create_image_stem
from rgbd_ssl.data.readers.export_search import get_dataset_name
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.mask_labels import EXTRACTED_COMMENT
from rgbd_ssl.data.readers.names import parse_directory
from rgbd_ssl.data.readers.recording import RecordingDataset
from rgbd_ssl.errors import require
from rgbd_ssl.geometry.resize import resize_colour

CANDIDATES_PER_IMAGE = 10
THUMBNAIL_SIZE = (12, 16)


def extract_images(frames: FrameDataset, output_directory: Path, count: int) -> list[Path]:
    """Write the colour of `count` diverse unlabelled frames as PNG, named after their ids. Returns the paths."""
    output_directory = output_directory.resolve()
    source = _get_source(frames)
    _check_output_directory(output_directory, source)
    root = source.root if isinstance(source, FileDataset | RecordingDataset) else Path(frames.info.source)
    indices = select_diverse_frames(frames, count)
    frame_ids = map(frames.get_frame_id, indices)
    is_recording = isinstance(source, RecordingDataset)
    names = [f"{create_image_stem(frame_id, get_dataset_name(root), is_recording)}.png" for frame_id in frame_ids]
    require(len(set(names)) == len(names), f"Frames of {root} have the same id. Extract each dataset on its own.")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", EXTRACTED_COMMENT)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # The directory gets no output marker, since LabelMe saves its files beside the images.
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".extracting") as temporary_directory:
        staging_directory = Path(temporary_directory, "images")
        staging_directory.mkdir()
        for index, name in zip(indices, names, strict=True):
            pixels = frames.read_frame(index).rgb.permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(staging_directory / name, compress_level=3, pnginfo=metadata)
        output_directory.mkdir(exist_ok=True)
        for name in names:
            (staging_directory / name).rename(output_directory / name)
    logger.info(f"Wrote {len(names)} images to {output_directory}. {_describe_export_location(source)}")
    return [output_directory / name for name in names]


def select_diverse_frames(frames: FrameDataset, count: int) -> list[int]:
    """The sorted indices of at most `count` unlabelled frames, by farthest point sampling of their thumbnails.

    The frames that have labels already are the first centres, so that another round adds different views.
    """

    def read_thumbnail(offset: int) -> tuple[int, np.ndarray]:
        rgb = frames.read_frame(indices[offset]).rgb
        return indices[offset], resize_colour(rgb, THUMBNAIL_SIZE).float().flatten().numpy()

    is_labelled = np.array([bool(frames.has_labels(index)) for index in range(len(frames))])
    require(not is_labelled.all(), f"All {len(frames)} frames of {frames.info.source} have labels already.")
    indices: list[int] = []
    for group in (np.flatnonzero(is_labelled), np.flatnonzero(~is_labelled)):
        offsets = np.linspace(0, len(group) - 1, min(len(group), CANDIDATES_PER_IMAGE * count))
        indices += group[offsets.round().astype(int)].tolist()
    indices.sort()  # Videos decode fastest in order.
    thumbnails = dict(skip_unreadable(read_in_parallel(read_thumbnail, len(indices)), frames.info.source))
    candidates = [index for index in thumbnails if not is_labelled[index]]
    require(candidates, f"No unlabelled frame of {frames.info.source} could be read.")
    features = np.stack([thumbnails[index] for index in candidates])
    distances = np.full(len(candidates), np.inf)
    for index in thumbnails.keys() - candidates:
        distances = np.minimum(distances, np.square(features - thumbnails[index]).sum(1))
    selected_indices = []
    for _ in range(min(count, len(candidates))):
        row = int(distances.argmax())
        selected_indices.append(candidates[row])
        distances = np.minimum(distances, np.square(features - features[row]).sum(1))
        distances[row] = -1
    return sorted(selected_indices)


def _get_source(frames: FrameDataset) -> FrameDataset:
    return _get_source(frames.frames) if isinstance(frames, Subset) else frames


def _check_output_directory(directory: Path, source: FrameDataset) -> None:
    require(
        not os.path.lexists(directory) or (directory.is_dir() and not any(directory.glob("[!.]*"))),
        f"{directory} exists and is not an empty directory. Choose another output directory.",
    )
    if isinstance(source, FileDataset) and directory.is_relative_to(source.root):
        require(
            parse_directory(directory.relative_to(source.root).as_posix()).role is None,
            f"Images in {directory} would be paired as part of {source.root}. Choose a name such as to-annotate.",
        )


def _describe_export_location(source: FrameDataset) -> str:
    if isinstance(source, FileDataset):
        return f"Keep their names, and put the labelling tool's export anywhere in {source.root}."
    if isinstance(source, RecordingDataset):
        return f"Keep their names, and put the labelling tool's export in {source.root.parent / 'labels'}."
    return "Exports attach only to local files and recordings: extract from the source of these frames."
