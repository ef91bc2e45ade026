"""RGB-D self-supervised pretraining: create, load and export encoders for colour and depth."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.data import Frame, collate_frames, open_dataset, read_colour, read_depth
    from rgbd_ssl.detection import load_detector
    from rgbd_ssl.encoders import Encoder, create_encoder, load_encoder
    from rgbd_ssl.geometry.agreement import compute_agreement
    from rgbd_ssl.live import predict_frame
    from rgbd_ssl.segmentation import load_segmenter
    from rgbd_ssl.visualisation.video import VideoWriter

__version__ = "0.8.0"
__all__ = [
    "Encoder",
    "Frame",
    "VideoWriter",
    "collate_frames",
    "compute_agreement",
    "create_encoder",
    "load_detector",
    "load_encoder",
    "load_segmenter",
    "open_dataset",
    "predict_frame",
    "read_colour",
    "read_depth",
]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "data": ("Frame", "collate_frames", "open_dataset", "read_colour", "read_depth"),
        "detection": ("load_detector",),
        "encoders": ("Encoder", "create_encoder", "load_encoder"),
        "geometry.agreement": ("compute_agreement",),
        "live": ("predict_frame",),
        "segmentation": ("load_segmenter",),
        "visualisation.video": ("VideoWriter",),
    },
)


def __dir__() -> list[str]:
    return __all__
