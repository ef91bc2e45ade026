"""Record3D's export as an EXR and JPG sequence."""

import posixpath

from rgbd_ssl.data.readers.captures.record3d import LAYOUT, Record3DMetadata
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.layouts.frame_cameras import FrameCameraDataset
from rgbd_ssl.data.readers.pairing import Pair, pair_by_name
from rgbd_ssl.files import contains_words, read_text

METADATA_FILE = "metadata.json"


def _find_exports(tree: DirectoryIndex) -> list[str]:
    return [
        directory
        for directory in tree.find_directories_with(METADATA_FILE)
        if any(name.endswith(".exr") for name in tree.media.get(join_path(directory, "depth"), ()))
        if contains_words(tree.root / directory / METADATA_FILE, '"K"', '"w"', '"h"', '"fps"')
    ]


class Record3DExportDataset(FrameCameraDataset):
    layout = LAYOUT

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return bool(_find_exports(tree))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs, unpaired = pair_by_name(tree)
        metadata = {}
        for directory in _find_exports(tree):
            path = self.root / directory / METADATA_FILE
            metadata[join_path(directory, "depth")] = Record3DMetadata(read_text(path), path)
            self.used_paths.add(join_path(directory, METADATA_FILE))
        for pair in pairs:
            directory, name = posixpath.split(pair.depth)
            if directory in metadata and get_stem(name).isdecimal():
                self.frame_cameras[pair.id] = metadata[directory].get_camera(int(get_stem(name)))
                self.frame_units[pair.id] = "m"
        return pairs, unpaired
