"""The reader of image directories. It lists the files once, and selects a layout from that listing."""

from collections.abc import Sequence

from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.captures.reader import find_captures, has_marked_captures, open_captures
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.disparity import check_disparity_files
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.layouts.bop import BopDataset
from rgbd_ssl.data.readers.layouts.dformer import DFormerDataset
from rgbd_ssl.data.readers.layouts.hypersim import HypersimDataset
from rgbd_ssl.data.readers.layouts.kitti import KittiDataset
from rgbd_ssl.data.readers.layouts.nerfstudio import NerfstudioDataset
from rgbd_ssl.data.readers.layouts.record3d_export import Record3DExportDataset
from rgbd_ssl.data.readers.layouts.replica import NiceSlamDataset, SemanticNerfDataset
from rgbd_ssl.data.readers.layouts.scannet import ScanNetDataset
from rgbd_ssl.data.readers.layouts.sun import SunDataset
from rgbd_ssl.data.readers.layouts.tum import TumDataset
from rgbd_ssl.data.readers.pairing import NoPairsError
from rgbd_ssl.data.readers.paths import resolve_path
from rgbd_ssl.data.readers.unpaired_directory import open_without_pairs
from rgbd_ssl.files import PathLike

DIRECTORY_LAYOUTS: tuple[type[FileDataset], ...] = (
    TumDataset,
    BopDataset,
    KittiDataset,
    SunDataset,
    HypersimDataset,
    ScanNetDataset,
    DFormerDataset,
    NerfstudioDataset,
    Record3DExportDataset,
    NiceSlamDataset,
    SemanticNerfDataset,
    FileDataset,
)
"""In order of precedence. `FileDataset` accepts any directory."""


def can_read(path: PathLike) -> bool:
    return resolve_path(path).is_dir()


def open_dataset(
    path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str] = ()
) -> FrameDataset:
    """`cameras` applies only to captures, which give a `RecordingDataset`."""
    root = resolve_path(path)
    tree = DirectoryIndex(root)
    if has_marked_captures(tree):
        return open_captures(root, find_captures(tree), split, unit, cameras)
    dataset_class = next(layout for layout in DIRECTORY_LAYOUTS if layout.can_read(tree))
    try:
        frames = dataset_class(root).load_directory(tree, split, unit)
    except NoPairsError:
        if captures := find_captures(tree):
            return open_captures(root, captures, split, unit, cameras)
        if dataset_class is not FileDataset:
            raise
        return open_without_pairs(tree, split)
    if frames.info.unit_source == "assumed":
        check_disparity_files(frames)
    return frames
