"""A directory without colour and depth pairs: labelled colour images open without depth, and the rest is explained."""

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.export_names import FrameMatcher
from rgbd_ssl.data.readers.export_search import DEPTH_RECORDING_SUFFIXES, ExportSearch
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.frame_calibration import RawFrame
from rgbd_ssl.data.readers.labelled_dataset import ExportReport
from rgbd_ssl.data.readers.mask_labels import attach_masks
from rgbd_ssl.data.readers.pairing import NoPairsError, Pair
from rgbd_ssl.data.readers.roles import MediaFile, classify_files, group_directories
from rgbd_ssl.data.readers.shape_labels import attach_shapes
from rgbd_ssl.data.readers.unused_files import count_unused_files


class ColourOnlyDataset(FileDataset):
    """Depth is all holes. A pair's `depth` is its colour file, whose directories select the splits."""

    layout = "colour only"
    layout_unit = "m"

    def read_stored_depth(self, index: int) -> np.ndarray:
        return np.zeros(self.read_colour(self.get_pair(index)).shape[1:], np.float32)

    def read_raw_frame(self, index: int) -> RawFrame:
        pair = self.get_pair(index)
        rgb = self.read_colour(pair)
        return RawFrame(self.get_paths(index), rgb, rgb[:1].float().zero_(), self.get_intrinsics(pair))


def open_without_pairs(tree: DirectoryIndex, split: str | None) -> FrameDataset:
    """The colour images, if there is no depth file and an export labels some. Otherwise raises `NoPairsError`."""
    files = [file for directories in group_directories(tree) for file in classify_files(tree, directories)]
    colours, depths = ([file for file in files if file.role == role] for role in ("colour", "depth"))
    pairs = [
        Pair(join_path(file.directory.group, file.stem), file.path, file.path, "", file.directory.group)
        for file in colours
    ]
    search = ExportSearch(tree.root, tree=tree)
    prefix = f"Found no colour and depth pairs in {tree.root}."
    recordings = [paths[0] for suffix in DEPTH_RECORDING_SUFFIXES for paths in search.iter_series(suffix)]
    if recordings and not depths:
        raise NoPairsError(f"{prefix} It holds a recording: pass {tree.root / recordings[0]} itself.")
    if pairs and not depths and any(tree.others.values()):
        frames = ColourOnlyDataset(tree.root).set_pairs(pairs, [], None, None)
        matcher = FrameMatcher(frames, search)
        report = ExportReport(search, is_partial=False)
        if attach_shapes(matcher, report) or attach_masks(matcher, report):
            frames = ColourOnlyDataset(tree.root).set_pairs(pairs, [], split, None) if split else frames
            frames.info.notes.append(
                f"{tree.root} has no depth: train with --inputs colour, or run rgbd-ssl add-depth."
            )
            logger.warning(frames.info.notes[-1])
            return frames
    raise NoPairsError(f"{prefix} {_explain_files(tree, colours, depths)}")


def _explain_files(tree: DirectoryIndex, colours: list[MediaFile], depths: list[MediaFile]) -> str:
    """What the directory holds, and the remedy for that case."""
    summary = f"{len(colours) + len(depths)} files have no partner"
    manifest = "list the pairs in a CSV file with the columns rgb and depth"
    if colours and depths:
        return (
            f"{summary}, such as {colours[0].path} and {depths[0].path}: they differ in name, timestamp, camera or "
            f"scene directory. Make those agree, or {manifest}."
        )
    if depths:
        return f"{summary}, such as {depths[0].path}, and none is named as colour. Add rgb/, or {manifest}."
    if colours:
        return (
            f"{summary}, such as {colours[0].path}, and none is named as depth. If some are depth, move them to "
            f"depth/, or {manifest}. For colour alone, run rgbd-ssl add-depth."
        )
    counts = ", ".join(f"{count} {suffix}" for suffix, count in list(count_unused_files(tree, set()).items())[:6])
    content = f"It holds no colour or depth images, but these files: {counts}." if counts else "It holds no images."
    return f"{content} Pass a recording itself, or the directory above the colour and depth images."
