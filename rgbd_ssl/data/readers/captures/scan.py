"""The state that the capture readers share while they search a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rgbd_ssl.data.decoders.depth import is_applicable, read_samples
from rgbd_ssl.data.decoders.stated_units import StatedUnit, find_stated_units
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.readers.recording import Recording, matches_camera


@dataclass
class CaptureScan:
    root: Path
    """The directory that names are relative to."""
    unit: DepthUnit | None
    """The unit that the caller specified."""
    cameras: Sequence[str]
    recordings: list[Recording] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    used_paths: list[Path] = field(default_factory=list)
    camera_names: list[str] = field(default_factory=list)
    """The names that `is_selected` was asked about."""

    def is_selected(self, name: str) -> bool:
        """For formats with one camera per capture, whose recording's `name` identifies the camera."""
        self.camera_names.append(name)
        return not self.cameras or any(matches_camera(name, camera) for camera in self.cameras)

    def apply_stated_unit(
        self, recording: Recording, depth_directory: str, statement: StatedUnit | None = None
    ) -> None:
        """Set the recording's unit from `statement`, or else from a file beside or above `depth_directory`."""
        if self.unit or not len(recording):
            return
        statement = statement or find_stated_units(self.root, [depth_directory]).get(depth_directory)
        if statement:
            self.used_paths.append(statement.path)
            samples = read_samples(recording.read_stored_depth, range(len(recording)))
            recording.unit = statement.unit if is_applicable(statement, list(samples.values())) else None

    def apply_calibration_files(self, recording: Recording, colour_path: str, depth_path: str) -> None:
        """Calibrate the recording as a colour and a depth file at these paths, which are relative to `root`."""
        recording.image_paths = (self.root / colour_path, self.root / depth_path)

    def report_dropped(self, source: object, colour_count: int, depth_count: int) -> None:
        if colour_count or depth_count:
            self.notes.append(
                f"{source}: dropped {colour_count} colour and {depth_count} depth frames that have no partner."
            )
