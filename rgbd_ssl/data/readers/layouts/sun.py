"""SUN RGB-D: one directory per frame, with bit-rotated depth."""

import posixpath

from rgbd_ssl.data.decoders.matlab import read_variable
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired
from rgbd_ssl.data.split_names import match_split_names
from rgbd_ssl.errors import require


def _is_frame_directory(tree: DirectoryIndex, directory: str) -> bool:
    has_marker = any(join_path(directory, name) in tree.media for name in ("depth_bfx", "extrinsics"))
    if not has_marker and "SUNRGBD" not in (tree.root / directory).parts:
        return False
    return all(len(tree.media.get(join_path(directory, name), ())) == 1 for name in ("image", "depth"))


def _find_frame_directories(tree: DirectoryIndex) -> list[str]:
    parents = (posixpath.dirname(directory) for directory in tree.media if posixpath.basename(directory) == "image")
    return [directory for directory in parents if _is_frame_directory(tree, directory)]


def _get_single_file(tree: DirectoryIndex, directory: str) -> str:
    return join_path(directory, tree.media[directory][0])


class SunDataset(FileDataset):
    """Uses the sensor's `depth/`, holes included, and not the in-painted `depth_bfx/`."""

    layout = "SUN RGB-D"
    layout_unit = "sun"

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return bool(_find_frame_directories(tree))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        self.find_cameras(tree)
        pairs = []
        for directory in _find_frame_directories(tree):
            colour = _get_single_file(tree, join_path(directory, "image"))
            depth = _get_single_file(tree, join_path(directory, "depth"))
            pairs.append(Pair(directory or self.root.name, colour, depth, "", directory))
        files = (path for path in tree.iter_paths() if path.split("/")[-2:-1] in (["image"], ["depth"]))
        return pairs, find_unpaired(files, pairs)

    def select_split(self, pairs: list[Pair], split: str) -> list[Pair]:
        candidates = (
            parent / subdirectory / "allsplit.mat"
            for parent in (self.root, self.root.parent)
            for subdirectory in ("", "SUNRGBDtoolbox/traintestSUNRGBD")
        )
        split_file = next((path for path in candidates if path.is_file()), None)
        names = match_split_names(split, ("train", "test"))
        if split_file is None or not names:
            return super().select_split(pairs, split)
        listed_directories = {_strip_dataset_root(str(path)) for path in read_variable(split_file, f"all{names[0]}")}
        selected = [
            pair for pair in pairs if _strip_dataset_root((self.root / pair.recording).as_posix()) in listed_directories
        ]
        require(selected, f"{split_file} lists none of the frames in {self.root}. Keep the directory named SUNRGBD.")
        return selected


def _strip_dataset_root(path: str) -> str:
    return posixpath.normpath(path).rpartition("SUNRGBD/")[2]
