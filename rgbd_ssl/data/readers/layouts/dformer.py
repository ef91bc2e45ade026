"""DFormer's and CMX's directories, whose 8-bit depth has lost its scale."""

import numpy as np

from rgbd_ssl.data.decoders.arrays import read_array
from rgbd_ssl.data.decoders.depth import DEPTH_KEYS, extract_single_channel
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, pair_by_stem
from rgbd_ssl.errors import UnreadableFileError

# matplotlib's Greys_r, which DFormer applied to its depth, at nine evenly spaced inputs.
GREYS_KNOTS = (0, 37, 82, 115, 150, 189, 217, 240, 255)
RELATIVE_DEPTH_RANGE = (1.0, 4.0)
"""The relative depth range assumed for a room, since each image was min-max normalised."""


def _find_depth_files(tree: DirectoryIndex) -> dict[str, str]:
    png_files = {get_stem(name): f"Depth/{name}" for name in tree.media.get("Depth", ()) if name.endswith(".png")}
    return png_files or tree.get_paths_by_stem("HHA")


class DFormerDataset(FileDataset):
    layout = "DFormer/CMX"
    layout_unit = "relative"
    ignore_label = 0

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        has_labels = "Label" in tree.media or "labels" in tree.media
        if not (has_labels and "RGB" in tree.media and _find_depth_files(tree)):
            return False
        for path in list(_find_depth_files(tree).values())[:4]:
            try:
                return read_array(tree.root / path, DEPTH_KEYS).dtype == np.uint8
            except UnreadableFileError:
                continue
        return False

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        self.find_cameras(tree)
        colours = tree.get_paths_by_stem("RGB")
        depths = _find_depth_files(tree)
        labels = tree.get_paths_by_stem("Label") or tree.get_paths_by_stem("labels")
        pairs = [pair._replace(labels=labels.get(pair.id, "")) for pair in pair_by_stem(colours, depths, "")]
        return pairs, find_unpaired([*colours.values(), *depths.values()], pairs)

    def read_stored_depth(self, index: int) -> np.ndarray:
        if self.units.default != "relative":
            return super().read_stored_depth(index)
        path = self.root / self.get_pair(index).depth
        image = read_array(path, DEPTH_KEYS)
        if path.parent.name == "HHA":
            disparity = np.atleast_3d(image)[..., 0].astype(np.float32)
            return np.divide(1, disparity, out=np.zeros_like(disparity), where=disparity > 0)
        # Zero is the nearest point here, not a hole. Only the files that matplotlib wrote have alpha.
        knots = GREYS_KNOTS if image.shape[2:] == (4,) else (0, 255)
        return np.interp(extract_single_channel(image, path), knots, np.linspace(*RELATIVE_DEPTH_RANGE, len(knots)))
