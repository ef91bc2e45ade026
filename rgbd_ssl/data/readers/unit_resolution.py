"""Resolution of the depth unit of each frame in a `FileDataset`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rgbd_ssl.data.decoders.depth import is_applicable, read_samples
from rgbd_ssl.data.decoders.stated_units import find_stated_units
from rgbd_ssl.data.decoders.units import DepthUnit, get_units_per_metre, subsample_measured
from rgbd_ssl.data.frame import UnitSource
from rgbd_ssl.data.readers.pairing import Pair

NON_LINEAR_UNITS = ("relative", "sun")
"""Units that are not a count of stored values per metre."""


@dataclass(frozen=True)
class DepthUnits:
    """In order of precedence: `override`, `by_frame`, `by_directory`, `default`."""

    default: DepthUnit
    source: UnitSource
    """The weakest source of any frame's unit."""
    override: DepthUnit | None = None
    by_frame: dict[str, DepthUnit] = field(default_factory=dict)
    """Units that an index file states, by frame id."""
    by_directory: dict[str, DepthUnit] = field(default_factory=dict)
    """Units that calibration files state, by the directory of the depth files."""
    paths: set[str] = field(default_factory=set)
    """The files that state a unit, relative to the dataset's root."""

    def get_unit(self, pair: Pair) -> DepthUnit:
        directory = pair.depth.rpartition("/")[0]
        return self.override or self.by_frame.get(pair.id) or self.by_directory.get(directory, self.default)

    def collect_units(self) -> set[DepthUnit]:
        return {self.default, *self.by_directory.values(), *self.by_frame.values()}


def resolve_units(
    root: Path,
    pairs: Sequence[Pair],
    frame_units: dict[str, DepthUnit],
    index_files: list[Path],
    read_stored_depth: Callable[[int], np.ndarray],
    infer_unit: Callable[[list[np.ndarray]], tuple[DepthUnit, UnitSource]],
) -> DepthUnits:
    """Use `frame_units`, then the units that files state, and call `infer_unit` on samples of the remaining frames.

    `read_stored_depth` takes an index into `pairs`.
    """

    def sample_depth(indices: list[int]) -> list[np.ndarray]:
        return list(read_samples(read_stored_depth, indices).values())

    indices_by_directory: defaultdict[str, list[int]] = defaultdict(list)
    for index, pair in enumerate(pairs):
        if pair.depth and pair.id not in frame_units:
            indices_by_directory[pair.depth.rpartition("/")[0]].append(index)

    statements = find_stated_units(root, indices_by_directory, index_files)
    directories_by_unit: defaultdict[DepthUnit, list[str]] = defaultdict(list)
    for directory, statement in statements.items():
        directories_by_unit[statement.unit].append(directory)
    directory_units: dict[str, DepthUnit] = {}
    for stated_unit, directories in directories_by_unit.items():
        indices = [index for directory in directories for index in indices_by_directory[directory]]
        if is_applicable(statements[directories[0]], sample_depth(indices)):
            directory_units |= dict.fromkeys(directories, stated_unit)

    unstated_indices = [
        index
        for directory, indices in indices_by_directory.items()
        if directory not in directory_units
        for index in indices
    ]
    source: UnitSource = "stated"
    if unstated_indices:
        default, source = infer_unit(sample_depth(unstated_indices))
    else:
        default = next(iter([*frame_units.values(), *directory_units.values()]), "m")
    paths = {os.path.relpath(statement.path, root) for statement in set(statements.values())}
    return DepthUnits(default, source, by_frame=frame_units, by_directory=directory_units, paths=paths)


def has_metric_scale(stored: np.ndarray, unit: DepthUnit) -> bool:
    """Whether `stored` is comparable with a median in metres, which 8-bit depth is not."""
    return unit not in NON_LINEAR_UNITS and stored.dtype.itemsize > 1


def compute_median_m(samples: Iterable[tuple[np.ndarray, DepthUnit]]) -> float | None:
    """The median of the per-frame medians of (stored depth, unit) samples, or None if none is metric."""
    medians_m = []
    for stored, unit in samples:
        if not has_metric_scale(stored, unit):
            continue
        values = subsample_measured(stored)
        if values.size:
            medians_m.append(float(np.median(values)) / get_units_per_metre(unit))
    return float(np.median(medians_m)) if medians_m else None
