"""TUM RGB-D: `rgb.txt` and `depth.txt` list each file's timestamp."""

from pathlib import Path

import numpy as np

from rgbd_ssl.data.decoders.calibration import parse_intrinsics
from rgbd_ssl.data.decoders.unit_evidence import (
    MAX_SENSOR_MEDIAN_MM,
    MIN_VGA_MILLIMETRE_STEP,
    estimate_step_coefficient,
    has_submillimetre_steps,
)
from rgbd_ssl.data.decoders.units import DEPTH_UNIT_REMEDY, DepthUnit, is_measured
from rgbd_ssl.data.frame import Frame, UnitSource
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, match_times
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import read_text
from rgbd_ssl.geometry.cameras import crop_intrinsics

CAMERAS = {
    "freiburg1": "517.3 516.5 318.6 255.3",
    "freiburg2": "520.9 521.0 325.1 249.7",
    "freiburg3": "535.4 539.2 320.1 247.6",
}
"""The published fx, fy, cx, cy in pixels, at `SENSOR_SIZE`."""
SENSOR_SIZE = (480, 640)
UNITS_PER_METRE = 5000.0
MIN_KINECT_RANGE_M = 0.4


class TumDataset(FileDataset):
    layout = "TUM"
    is_freiburg = False

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return bool(tree.find_directories_with("rgb.txt", "depth.txt"))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs = []
        existing_paths = set(tree.iter_paths())
        for directory in tree.find_directories_with("rgb.txt", "depth.txt"):
            header = read_text(self.root / directory / "rgb.txt")[:200] + (self.root / directory).name
            for camera, camera_text in CAMERAS.items():
                if camera in header:
                    self.cameras.intrinsics[directory] = parse_intrinsics(camera_text, camera)
                    self.is_freiburg = True
            colours = self._read_timestamps(directory, "rgb.txt", existing_paths)
            depths = self._read_timestamps(directory, "depth.txt", existing_paths)
            for colour, depth in match_times(colours, depths):
                pairs.append(Pair(join_path(directory, Path(colour).stem), colour, depth, "", directory))
        self.find_cameras(tree)
        return pairs, find_unpaired(existing_paths, pairs)

    def infer_unit(self, samples: list[np.ndarray]) -> tuple[DepthUnit, UnitSource]:
        """Other recorders write TUM's lists beside millimetres, so the lists alone do not state the unit."""
        integer_samples = [stored for stored in samples if stored.dtype.kind != "f" and stored.dtype.itemsize > 1]
        if not integer_samples:
            return super().infer_unit(samples)
        images = [(stored[is_measured(stored)], stored.shape[1]) for stored in integer_samples]
        images = [(values, width) for values, width in images if values.size]
        if not images or any(has_submillimetre_steps(values, width) for values, width in images):
            return UNITS_PER_METRE, "stated"
        median = float(np.median([np.median(values) for values, _ in images]))
        coefficients = [estimate_step_coefficient(values) or 0 for values, _ in images]
        if np.median(coefficients) < MIN_VGA_MILLIMETRE_STEP:
            if self.is_freiburg and median >= MIN_KINECT_RANGE_M * UNITS_PER_METRE:
                return UNITS_PER_METRE, "stated"
            if median > MAX_SENSOR_MEDIAN_MM:
                return UNITS_PER_METRE, "assumed"
        raise InputError(
            f"{self.root} has TUM's rgb.txt and depth.txt, but its values do not confirm TUM's unit: the median "
            f"depth is {median / UNITS_PER_METRE:.2f} m at 5000 per metre, and {median / 1000:.2f} m in "
            f"millimetres. {DEPTH_UNIT_REMEDY} to 5000 or mm."
        )

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        is_published_camera = frame.recording in self.cameras.intrinsics and frame.recording not in self.cameras.sources
        if frame.intrinsics is not None and is_published_camera and frame.size != SENSOR_SIZE:
            frame.intrinsics = crop_intrinsics(frame.intrinsics, (0, 0, *SENSOR_SIZE), frame.size)
        return frame

    def _read_timestamps(self, directory: str, name: str, existing_paths: set[str]) -> dict[str, float]:
        """Seconds by path, for the listed files that are in `existing_paths`."""
        path = self.root / directory / name
        times = {}
        for line_number, line in enumerate(read_text(path).splitlines(), start=1):
            if line.strip() and not line.lstrip().startswith("#"):
                try:
                    time, file = line.split(maxsplit=1)
                    times[join_path(directory, file.strip().replace("\\", "/").removeprefix("./"))] = float(time)
                except ValueError as error:
                    raise InputError(
                        f"{path}, line {line_number}: write a time, a space and a file name, got {line[:80]!r}."
                    ) from error
        return {file: time for file, time in times.items() if file in existing_paths}
