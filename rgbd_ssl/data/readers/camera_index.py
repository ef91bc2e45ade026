"""Lookup of a frame's intrinsics by its id, or by the directories above its colour file."""

import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from rgbd_ssl.data.decoders.calibration import (
    check_intrinsics,
    find_matrix_files,
    read_agreeing_intrinsics,
)
from rgbd_ssl.data.decoders.sidecars import list_text_files
from rgbd_ssl.data.readers.directory_index import iter_ancestors, join_path
from rgbd_ssl.data.readers.pairing import Pair


def are_crops(principal_points: Sequence[Sequence[float]]) -> bool:
    """Whether the frames' rounded (cx, cy) mostly differ. A crop's principal point can lie anywhere."""
    return len(set(map(tuple, principal_points))) > max(1, len(principal_points) / 2)


class CameraIndex:
    """A key is a frame id, or a directory relative to the dataset's root. The most specific key applies."""

    def __init__(self) -> None:
        self.intrinsics: dict[str, Tensor] = {}
        """(3, 3), pixels."""
        self.sources: dict[str, str] = {}
        """The source of each camera that is checked against the image size. A layout's own may be off-centre."""
        self.paths: set[str] = set()
        """The calibration files that were read, relative to the root."""

    def read_directory(self, root: Path, directory: str, file_names: Iterable[str]) -> None:
        if matches := find_matrix_files(root / directory, file_names):
            self.intrinsics[directory] = read_agreeing_intrinsics(root / directory, matches)
            self.sources[directory] = str(root / directory / matches[0])
            self.paths.update(join_path(directory, name) for name in matches)

    def read_ancestors(self, root: Path, pairs: Iterable[Pair]) -> None:
        """Read every directory from `root` down to the colour files of `pairs`."""
        directories = {pair.colour.rpartition("/")[0] for pair in pairs}
        for directory in {parent for name in directories for parent in iter_ancestors(name.lstrip("/"))}:
            self.read_directory(root, directory, list_text_files(root / directory))

    def add_frames(self, cameras: dict[str, tuple[Tensor, str]]) -> None:
        """`cameras` maps a frame id to its intrinsics and their source."""
        self.intrinsics |= {frame_id: intrinsics for frame_id, (intrinsics, _) in cameras.items()}
        if not are_crops([intrinsics[:2, 2].round().tolist() for intrinsics, _ in cameras.values()]):
            self.sources |= {frame_id: source for frame_id, (_, source) in cameras.items()}

    def get_intrinsics(self, pair: Pair) -> Tensor | None:
        key = self._find_key(pair)
        return None if key is None else self.intrinsics[key].clone()

    def check_image_size(self, pair: Pair, size: tuple[int, int]) -> None:
        """Raise if the intrinsics of `pair` do not fit `size`, which is (height, width)."""
        key = self._find_key(pair)
        if key is not None and key in self.sources:
            check_intrinsics(self.intrinsics[key], size, self.sources[key])

    def _find_key(self, pair: Pair) -> str | None:
        keys = (pair.id, *iter_ancestors(posixpath.dirname(pair.colour).lstrip("/")))
        return next((key for key in keys if key in self.intrinsics), None)
