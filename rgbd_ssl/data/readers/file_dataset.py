"""Frames stored as one colour file and one depth file each. Layouts subclass `FileDataset`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.colour import ColourDecoder
from rgbd_ssl.data.decoders.depth import align_to_colour, read_samples, read_stored_depth
from rgbd_ssl.data.decoders.labels import decode_labels, read_classes
from rgbd_ssl.data.decoders.sidecars import read_depth_kind
from rgbd_ssl.data.decoders.stated_units import read_recorded_unit
from rgbd_ssl.data.decoders.units import (
    DepthUnit,
    check_frame_scale,
    convert_to_metres,
    describe_unit,
    infer_unit,
    subsample_indices,
)
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset, UnitSource
from rgbd_ssl.data.readers.camera_index import CameraIndex
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.frame_calibration import FrameCalibration, RawFrame, get_size
from rgbd_ssl.data.readers.pairing import NoPairsError, Pair, pair_by_name
from rgbd_ssl.data.readers.split_selection import select_split
from rgbd_ssl.data.readers.unit_resolution import (
    NON_LINEAR_UNITS,
    DepthUnits,
    compute_median_m,
    has_metric_scale,
    resolve_units,
)
from rgbd_ssl.data.readers.unused_files import count_unused_files
from rgbd_ssl.errors import InputError, UnreadableFileError

CALIBRATED_LAYOUTS = ("folders", "manifest", "TUM")
"""The layouts that users record in, whose depth may be raw."""
_DIGITS = re.compile(r"[0-9]+")


def _get_natural_sort_key(pair: Pair) -> str:
    return _DIGITS.sub(lambda match: match[0].zfill(20), pair.id)


class FileDataset(FrameDataset):
    """The generic layout, which pairs files by name. A subclass overrides `can_read` and `find_pairs`."""

    layout = "folders"
    layout_unit: DepthUnit | None = None
    """The depth unit that the layout defines, if any."""
    ignore_label = 255

    def __init__(self, root: Path) -> None:
        self.root = root
        self.cameras = CameraIndex()
        self.frame_units: dict[str, DepthUnit] = {}
        """Units that an index file states, by frame id."""
        self.index_files: list[Path] = []
        self.used_paths: set[str] = set()
        """Files that the layout or any split uses, relative to `root`. Cleared once unused files are counted."""
        self._tree: DirectoryIndex | None = None
        self._median_m: float | None = None

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return True

    def load_directory(self, tree: DirectoryIndex, split: str | None, unit: DepthUnit | None) -> "FileDataset":
        self._tree = tree
        pairs, unpaired = self.find_pairs(tree)
        return self.set_pairs(pairs, unpaired, split, unit)

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        """Return the pairs and the unpaired files, and populate `cameras`."""
        self.find_cameras(tree)
        return pair_by_name(tree)

    def find_cameras(self, tree: DirectoryIndex) -> None:
        for directory, file_names in tree.others.items():
            self.cameras.read_directory(self.root, directory, file_names)

    def mark_used(self, pairs: Sequence[Pair]) -> None:
        for field in ("colour", "depth", "labels"):
            self.used_paths.update(map(attrgetter(field), pairs))

    def select_split(self, pairs: list[Pair], split: str) -> list[Pair]:
        return select_split(pairs, self.root, split)

    def set_pairs(
        self, pairs: list[Pair], unpaired: Sequence[str], split: str | None, unit: DepthUnit | None
    ) -> "FileDataset":
        """Initialise the dataset with the `pairs` that are in `split`. Sorts `pairs` in place."""
        if not pairs:
            example = f" {len(unpaired)} files have no partner, such as {unpaired[0]}." if unpaired else ""
            raise NoPairsError(
                f"Found no colour and depth pairs in {self.root}.{example} Give both files one name, in rgb/ "
                "and depth/, or list them in a CSV file. For colour alone, run rgbd-ssl add-depth."
            )
        pairs.sort(key=_get_natural_sort_key)
        self.mark_used(pairs)
        colour_samples = [self.root / pairs[index].colour for index in subsample_indices(len(pairs))]
        self.colour_decoder = ColourDecoder(self.root, colour_samples)
        if split:
            pairs = self.select_split(pairs, split)
        self._store_pairs(pairs)
        self.units = self._resolve_units(pairs, unit)
        if unit or not self.layout_unit:
            self._estimate_median(pairs)
        self.info = self._create_info(split, unpaired)

        self._find_calibration(pairs)
        self.used_paths.update(self.cameras.paths, self.units.paths, unpaired)
        self.used_paths.update([f"{split}.txt", *(path.name for path in self.index_files)])
        self.info.unused_files = self.count_unused_files()
        self.used_paths = set()
        self._tree = None
        return self

    def _find_calibration(self, pairs: list[Pair]) -> None:
        """Public layouts state their cameras and hold registered depth, so no files are searched for them."""
        has_cameras = self.cameras.intrinsics or type(self).get_intrinsics is not FileDataset.get_intrinsics
        is_searched = self.layout in CALIBRATED_LAYOUTS or not has_cameras
        self.frame_calibration = FrameCalibration(self.root if is_searched else None)
        if index := self.frame_calibration.index:
            for directory in {path.rpartition("/")[0] for pair in pairs for path in (pair.colour, pair.depth)}:
                index.list_files(directory)
            self.used_paths.update(index.get_relative_paths())

    def _store_pairs(self, pairs: list[Pair]) -> None:
        """Store one byte buffer: reference counting would copy a list of strings into every forked worker."""
        rows = [os.fsencode("\0".join(pair)) for pair in pairs]
        self._pair_buffer = b"".join(rows)
        self._pair_offsets = np.cumsum([0, *map(len, rows)])

    def _create_info(self, split: str | None, unpaired: Sequence[str]) -> DatasetInfo:
        units = self.units.collect_units()
        class_names, ignore_label, class_colours = read_classes(self.root)
        if ignore_label is None:
            ignore_label = 255 if class_names else self.ignore_label
        return DatasetInfo(
            source=f"{self.root}, split {split}" if split else str(self.root),
            layout=self.layout,
            depth_unit=", ".join(sorted(map(describe_unit, units))),
            depth_kind="relative" if "relative" in units else read_depth_kind(self.root),
            class_names=class_names,
            ignore_label=ignore_label,
            class_colours=class_colours,
            unpaired=list(unpaired),
            unit_source=self.units.source,
        )

    def count_unused_files(self) -> dict[str, int]:
        try:
            return count_unused_files(self._tree or DirectoryIndex(self.root), self.used_paths)
        except InputError:  # Pairs from an index file do not require a listable directory.
            return {}

    def _resolve_units(self, pairs: list[Pair], specified_unit: DepthUnit | None) -> DepthUnits:
        if specified_unit:
            return DepthUnits(specified_unit, "specified", override=specified_unit)
        if self.layout_unit:
            recorded_unit = read_recorded_unit(self.root)
            return DepthUnits(recorded_unit or self.layout_unit, "stated", override=recorded_unit)
        return resolve_units(
            self.root, pairs, self.frame_units, self.index_files, self.read_stored_depth, self.infer_unit
        )

    def infer_unit(self, samples: list[np.ndarray]) -> tuple[DepthUnit, UnitSource]:
        """The unit of the frames for which no file states one."""
        return infer_unit(samples, self.root), "assumed"

    def _estimate_median(self, pairs: list[Pair]) -> None:
        """Set the median depth against which `read_metres` checks every frame, and check the sampled frames."""
        if self.units.default in NON_LINEAR_UNITS:
            return
        with suppress(UnreadableFileError):
            samples = read_samples(self.read_stored_depth, range(len(pairs)))
            self._median_m = compute_median_m(
                (stored, self.get_depth_unit(pairs[index])) for index, stored in samples.items()
            )
            for index, stored in samples.items():
                self._check_scale(pairs[index], stored)

    def _check_scale(self, pair: Pair, stored: np.ndarray) -> None:
        unit = self.get_depth_unit(pair)
        if self._median_m and has_metric_scale(stored, unit):
            check_frame_scale(stored, unit, self._median_m, self.root / pair.depth)

    def __len__(self) -> int:
        return len(self._pair_offsets) - 1

    def get_pair(self, index: int) -> Pair:
        row = self._pair_buffer[self._pair_offsets[index] : self._pair_offsets[index + 1]]
        return Pair(*os.fsdecode(row).split("\0"))

    def get_frame_id(self, index: int) -> str:
        return self.get_pair(index).id

    def get_recording(self, index: int) -> str:
        return self.get_pair(index).recording

    def has_labels(self, index: int) -> bool | None:
        return bool(self.get_pair(index).labels)

    def read_stored_depth(self, index: int) -> np.ndarray:
        return read_stored_depth(self.root / self.get_pair(index).depth)

    def get_depth_unit(self, pair: Pair) -> DepthUnit:
        return self.units.get_unit(pair)

    def get_intrinsics(self, pair: Pair) -> Tensor | None:
        return self.cameras.get_intrinsics(pair)

    def read_metres(self, index: int) -> np.ndarray:
        """(H, W) depth in metres, at the resolution of the depth file."""
        pair = self.get_pair(index)
        stored = self.read_stored_depth(index)
        self._check_scale(pair, stored)
        return convert_to_metres(stored, self.get_depth_unit(pair), self.root / pair.depth)

    def read_colour(self, pair: Pair) -> Tensor:
        return self.colour_decoder.decode_file(self.root / pair.colour)

    def get_paths(self, index: int) -> tuple[str, str]:
        pair = self.get_pair(index)
        return pair.colour, pair.depth

    def check_first_camera(self) -> None:
        if self.cameras.sources:
            with suppress(UnreadableFileError):
                self.cameras.check_image_size(self.get_pair(0), get_size(self.read_colour(self.get_pair(0))))

    def read_raw_frame(self, index: int) -> RawFrame:
        pair = self.get_pair(index)
        rgb = self.read_colour(pair)
        self.cameras.check_image_size(pair, get_size(rgb))
        depth_m = torch.from_numpy(self.read_metres(index))[None]
        return RawFrame((pair.colour, pair.depth), rgb, depth_m, self.get_intrinsics(pair))

    def read_frame(self, index: int) -> Frame:
        pair = self.get_pair(index)
        raw_frame = self.read_raw_frame(index)
        size = get_size(raw_frame.rgb)
        depth, intrinsics = self.frame_calibration.register_depth(raw_frame)
        depth = align_to_colour(depth, size, self.root / pair.depth)
        frame = Frame(pair.id, raw_frame.rgb, depth, pair.recording, intrinsics)
        frame.depth_kind = self.info.depth_kind
        if pair.labels:
            labels = decode_labels(self.root / pair.labels, self.info.class_colours)
            frame.labels = align_to_colour(labels, size, self.root / pair.labels)
        return frame

    def get_fingerprint(self, index: int) -> str:
        pair = self.get_pair(index)
        intrinsics = self.get_intrinsics(pair)
        parts: list[object] = [
            self.layout,
            *pair,
            self.get_depth_unit(pair),
            self.colour_decoder.stated_white_level,
            None if intrinsics is None else intrinsics.tolist(),
        ]
        parts += self.info.class_colours.items()
        parts += filter(None, [self.frame_calibration.get_fingerprint(pair.colour, pair.depth)])
        for name in filter(None, (pair.colour, pair.depth, pair.labels)):
            try:
                # ctime changes even when a copy preserves mtime.
                status = os.stat(os.path.join(self.root, name))
                parts += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            except OSError:
                parts.append("missing")
        return repr(parts)
