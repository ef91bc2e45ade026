"""The base class of layouts whose index file states each frame's camera."""

from pathlib import Path

import torch
from torch import Tensor

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.geometry.calibration import Camera


class FrameCameraDataset(FileDataset):
    """Depth is registered to colour, and the intrinsics follow resized images."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.frame_cameras: dict[str, Camera] = {}
        """By frame id."""

    def get_intrinsics(self, pair: Pair) -> Tensor | None:
        camera = self.frame_cameras.get(pair.id)
        return torch.from_numpy(camera.intrinsics).float() if camera else super().get_intrinsics(pair)

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        camera = self.frame_cameras.get(frame.id)
        if camera and not self.frame_calibration.override:
            try:
                frame.intrinsics = torch.from_numpy(camera.resize_camera(frame.size).intrinsics).float()
            except InputError as error:
                raise UnreadableFileError(f"{self.root / self.get_pair(index).colour}: {error}") from error
        return frame

    def get_fingerprint(self, index: int) -> str:
        return f"{super().get_fingerprint(index)} {self.frame_cameras.get(self.get_frame_id(index))}"
