"""RGB-D datasets. Files are converted once, here: colour to RGB bytes, depth to metres."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.data.collation import FrameBatch, collate_frames
    from rgbd_ssl.data.decoders.colour import read_colour
    from rgbd_ssl.data.decoders.depth import read_depth
    from rgbd_ssl.data.frame import Frame, FrameDataset
    from rgbd_ssl.data.readers.registry import open_dataset

__all__ = ["Frame", "FrameBatch", "FrameDataset", "collate_frames", "open_dataset", "read_colour", "read_depth"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "collation": ("FrameBatch", "collate_frames"),
        "decoders.colour": ("read_colour",),
        "decoders.depth": ("read_depth",),
        "frame": ("Frame", "FrameDataset"),
        "readers.registry": ("open_dataset",),
    },
)
