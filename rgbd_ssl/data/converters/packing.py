"""Lossless conversion of any dataset to parquet shards."""

import io
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from rgbd_ssl.console import logger
from rgbd_ssl.data.annotations import Annotations
from rgbd_ssl.data.converters.image_metadata import strip_metadata
from rgbd_ssl.data.converters.packed_names import make_portable_names
from rgbd_ssl.data.decoders.arrays import InMemoryFile
from rgbd_ssl.data.decoders.colour import decode_colour
from rgbd_ssl.data.decoders.packed_boxes import ANNOTATIONS_FEATURE, encode_annotations
from rgbd_ssl.data.decoders.units import SENSOR_HOLE, UNITS_PER_METRE, DepthUnit, convert_to_metres
from rgbd_ssl.data.frame import DatasetInfo, FrameDataset, Subset
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.registry import DatasetPaths, Selection, list_paths, open_dataset
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.readers.table_dataset import TableDataset
from rgbd_ssl.data.readers.table_rows import ANNOTATIONS_COLUMN, PACK_FORMAT_VERSION, VERSION_COLUMN
from rgbd_ssl.data.split_names import classify_split_name, get_canonical_split
from rgbd_ssl.data.subsampling import parse_subsampling, subsample_dataset
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.files import PathLike

SHARD_BYTES = 500_000_000
GROUP_ROWS = 32
DEFAULT_SCALES = (1000.0, 5000.0, 256.0, 10000.0)
FEATURES = datasets.Features({
    "id": datasets.Value("string"),
    "recording": datasets.Value("string"),
    "rgb": datasets.Image(),
    "depth": datasets.Image(),
    "depth_scale": datasets.Value("float64"),
    "depth_unit": datasets.Value("string"),
    "unit_source": datasets.Value("string"),
    "depth_kind": datasets.Value("string"),
    "intrinsics": datasets.List(datasets.Value("float32")),
    "labels": datasets.Image(),
    "class_names": datasets.List(datasets.Value("string")),
    "class_colours": datasets.List({"colour": datasets.Value("int32"), "index": datasets.Value("int32")}),
    "ignore_label": datasets.Value("int32"),
    ANNOTATIONS_COLUMN: ANNOTATIONS_FEATURE,
    VERSION_COLUMN: datasets.Value("int32"),
})  # fmt: skip


def pack_dataset(
    path: DatasetPaths,
    output_directory: Path,
    split: str | None,
    unit: DepthUnit | None,
    **selection: Unpack[Selection],
) -> None:
    """Without `split`, each of train, val and test that the dataset has stays a split of its own."""
    for source in list_paths(path):
        _check_output_directory(source, output_directory)
    subsampling = parse_subsampling(selection.pop("subsample", None))
    open_split = partial(open_dataset, path, depth_unit=unit, **selection)
    splits = {Path(split).stem: open_split(split)} if split else _open_splits(list_paths(path), open_split)
    if subsampling:
        splits = {name: subsample_dataset(frames, subsampling) for name, frames in splits.items()}
    for name in splits:
        require(name.replace("_", "").isalnum(), f"split must consist of letters, digits and _, got {name!r}.")
        require(
            not any(output_directory.glob(f"data/{name}-*.parquet")),
            f"{output_directory} has a {name} split. Choose another output directory.",
        )
    (output_directory / "data").mkdir(parents=True, exist_ok=True)
    # Shards are renamed last, so that an interrupted conversion cannot be opened as a smaller dataset.
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".packing") as temporary_directory:
        for name, frames in splits.items():
            frame_count = _write_split(frames, Path(temporary_directory), name)
            logger.info(
                f"{name}: {frame_count} frames, {frames.info.depth_kind} depth read in {frames.info.depth_unit}"
            )
        for name in splits:
            shards = sorted(Path(temporary_directory).glob(f"{name}-*"))
            for shard in shards:
                shard.rename(output_directory / "data" / f"{shard.name}-of-{len(shards):05d}.parquet")
    logger.info(f"datasets.load_dataset({str(output_directory)!r})")


def _check_output_directory(path: PathLike, output_directory: Path) -> None:
    """A directory with parquet under data/ opens as a packed dataset, whatever else it holds."""
    source = Path(path).expanduser().resolve()
    if source.exists():
        root = source if source.is_dir() else source.parent
        require(
            not root.is_relative_to(output_directory.resolve())
            and not (output_directory / "data").resolve().is_relative_to(root / "data"),
            f"Packed files in {output_directory} would hide the frames of {root} when it is opened. "
            "Choose an output directory outside the dataset.",
        )
    for shard in output_directory.glob("data/*.parquet"):
        column_names = []
        with suppress(pa.ArrowInvalid), shard.open("rb") as stream:
            column_names = pq.read_schema(stream).names
        require(
            column_names == list(FEATURES),
            f"{shard} is not of packed format {PACK_FORMAT_VERSION}. Choose another output directory.",
        )


def _open_splits(paths: list[PathLike], open_split: Callable[[str | None], FrameDataset]) -> dict[str, FrameDataset]:
    all_frames = open_split(None)
    splits = {}
    for name in ("train", "val", "test"):
        with suppress(SplitNotFoundError):
            splits[name] = open_split(name)
    if not splits:
        return {_get_directory_split(paths[0], all_frames.info) if len(paths) == 1 else "train": all_frames}
    # A table's splits are disjoint, which saves reading its rows.
    if isinstance(all_frames, TableDataset) and sum(map(len, splits.values())) == len(all_frames):
        return splits
    listed_keys = {key for frames in splits.values() for key in _list_frame_keys(frames)}
    if unlisted_indices := [index for index, key in enumerate(_list_frame_keys(all_frames)) if key not in listed_keys]:
        splits["unlisted" if "train" in splits else "train"] = all_frames[unlisted_indices]
    return splits


def _get_directory_split(path: PathLike, info: DatasetInfo) -> str:
    """The split of a dataset that has none inside it: `path` may itself be one, such as test/."""
    # These layouts qualify the names (test_primesense, scans_test); a user's "robot_test" is no split.
    classify = classify_split_name if info.layout in ("BOP", "ScanNet") else get_canonical_split
    return classify(Path(path).resolve().name) or "train"


def _list_frame_keys(frames: FrameDataset) -> Iterator[object]:
    """Equal for one frame in whichever split it is opened. A table's ids may restart in each split."""
    if isinstance(frames, TableDataset):
        return frames.iter_content_keys()
    return map(frames.get_frame_id, range(len(frames)))


def _write_split(frames: FrameDataset, directory: Path, name: str) -> int:
    annotations = frames.get_annotations() if frames.has_boxes() else None
    rows = skip_unreadable(read_in_parallel(partial(_encode_row, frames, annotations), len(frames)), frames.info.source)
    groups = (pa.Table.from_pylist(list(batch), FEATURES.arrow_schema) for batch in itertools.batched(rows, GROUP_ROWS))
    frame_count = 0
    for shard_index, first_group in enumerate(groups):
        shard = directory / f"{name}-{shard_index:05d}"
        # Arrow cannot open a path that is not UTF-8.
        with shard.open("wb") as stream, pq.ParquetWriter(stream, FEATURES.arrow_schema) as writer:
            for group in itertools.chain([first_group], groups):
                writer.write_table(group)
                frame_count += len(group)
                if stream.tell() > SHARD_BYTES:
                    break
    return frame_count


def _encode_row(frames: FrameDataset, annotations: Annotations | None, index: int) -> dict[str, Any]:
    frame = frames.read_frame(index)
    depth, scale = _quantise_depth(frame.depth[0].numpy(), frames.info)
    root, colour_path = _locate_colour_file(frames, index)
    frame_id, recording = make_portable_names(frame.id, frame.recording, root, colour_path)
    source_image = _read_without_metadata(root / colour_path, frame.rgb) if root else None
    return {
        "id": frame_id,
        "recording": recording,
        "rgb": source_image or _encode_image(frame.rgb.permute(1, 2, 0).numpy()),
        "depth": _encode_image(depth),
        "depth_scale": scale,
        "depth_unit": frames.info.depth_unit,
        "unit_source": frames.info.unit_source,
        "depth_kind": frame.depth_kind,
        "intrinsics": None if frame.intrinsics is None else frame.intrinsics.flatten().tolist(),
        "labels": None if frame.labels is None else _encode_image(frame.labels.numpy()),
        "class_names": frames.info.class_names,
        "class_colours": [{"colour": code, "index": label} for code, label in frames.info.class_colours.items()],
        "ignore_label": frames.info.ignore_label,
        ANNOTATIONS_COLUMN: encode_annotations(annotations, index)
        if annotations is not None and frames.is_annotated(index)
        else None,
        VERSION_COLUMN: PACK_FORMAT_VERSION,
    }


def _quantise_depth(metres: np.ndarray, info: DatasetInfo) -> tuple[np.ndarray, float]:
    """Return (stored depth, units per metre): uint16 if that round-trips `metres` exactly, and otherwise float32."""
    if info.unit_source == "assumed" and info.depth_unit in UNITS_PER_METRE:
        # The source's own values, so that a unit specified later means the same for both.
        scale = UNITS_PER_METRE[info.depth_unit]
        if scale == 1:
            return metres, scale
        values = (metres * scale).round()
        if not np.allclose(values, metres * scale, rtol=1e-6):  # Registration gives fractions of the unit.
            return metres * scale, scale
        return values.astype(np.uint16) if values.max() < SENSOR_HOLE else values, scale
    for scale in DEFAULT_SCALES:
        stored = (metres * scale).round().clip(0, SENSOR_HOLE).astype(np.uint16)
        if np.array_equal(convert_to_metres(stored, scale, "depth"), metres):
            return stored, scale
    return metres, 1.0


def _locate_colour_file(frames: FrameDataset, index: int) -> tuple[Path | None, str]:
    """The dataset's root and the path that it lists, or None and "" if the frame has no file of its own."""
    if isinstance(frames, Subset):
        return _locate_colour_file(frames.frames, int(frames.indices[index]))
    return (frames.root, frames.get_pair(index).colour) if isinstance(frames, FileDataset) else (None, "")


def _read_without_metadata(path: Path, rgb: torch.Tensor) -> dict[str, Any] | None:
    """The file's own compressed pixels, if they are RGB and decode to `rgb` without its metadata."""
    content = strip_metadata(path.read_bytes())
    if content is None:
        return None
    with suppress(UnreadableFileError):
        if torch.equal(decode_colour(InMemoryFile(path.name, content)), rgb):
            with Image.open(io.BytesIO(content)) as image:
                return {"bytes": content, "path": None} if image.mode == "RGB" else None
    return None


def _encode_image(array: np.ndarray) -> dict[str, Any]:
    """A `datasets.Image` cell: PNG for up to 16 bits, and otherwise TIFF."""
    buffer = io.BytesIO()
    if array.dtype.itemsize <= 2:
        Image.fromarray(array).save(buffer, "PNG", compress_level=1)
    else:
        Image.fromarray(array).save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return {"bytes": buffer.getvalue(), "path": None}
