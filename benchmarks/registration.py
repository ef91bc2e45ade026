"""Time of registering one frame's depth, against decoding that frame's JPEG colour and 16-bit PNG depth, on one thread.

python benchmarks/registration.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from rgbd_ssl import read_colour, read_depth
from rgbd_ssl.geometry.registration import Calibration, Camera, Registration
from rgbd_ssl.scenes import SceneFrames

REPETITIONS = 21


def create_camera(focal_length: float, size: tuple[int, int], distortion: tuple[float, ...] = ()) -> Camera:
    return Camera(
        np.array([[focal_length, 0, size[1] / 2], [0, focal_length, size[0] / 2], [0, 0, 1]]), size, distortion
    )


RIGS = {
    "RealSense D435, 640×480": (create_camera(608, (480, 640)), create_camera(383, (480, 640)), 0.015),
    "RealSense D455, 1280×720": (create_camera(640, (720, 1280)), create_camera(645, (720, 1280)), -0.059),
    "Kinect, 640×480": (create_camera(525, (480, 640)), create_camera(585, (480, 640)), 0.025),
    "Azure Kinect, 1280×720 and 640×576": (
        create_camera(612, (720, 1280), (0.72, -2.89, 0, 0, 1.63, 0.60, -2.72, 1.57)),
        create_camera(504, (576, 640), (3.13, 2.32, 0, 0, 0.13, 3.46, 3.35, 0.66)),
        -0.032,
    ),
}
"""Typical colour and depth cameras, and the baseline in metres."""


def measure_ms(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return 1000 * (time.process_time() - start_time)


def measure_rig(name: str, directory: Path) -> None:
    colour, depth, baseline_m = RIGS[name]
    assert colour.size and depth.size
    frame = SceneFrames(1, (240, 320))[0]
    generator = np.random.default_rng(0)
    # Sensor noise makes the files as large as real ones, and so as slow to decode.
    pixels = frame.resize_frame(colour.size).rgb.permute(1, 2, 0).numpy() + generator.normal(0, 2, (*colour.size, 3))
    millimetres = frame.resize_frame(depth.size).depth[0].numpy() * 1000 + generator.normal(0, 2, depth.size)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / "colour.jpg", quality=90)
    Image.fromarray(millimetres.clip(0).astype(np.uint16)).save(directory / "depth.png")

    def decode_frame() -> tuple[torch.Tensor, torch.Tensor]:
        return read_colour(directory / "colour.jpg"), read_depth(directory / "depth.png", "mm")[None]

    transform = np.eye(4)
    transform[:3, 3] = baseline_m, 0.001, 0.002
    registration = Registration(Calibration(colour, depth, transform))
    images = decode_frame()
    first_ms = measure_ms(lambda: registration.register_frame(*images))
    times = [
        (measure_ms(decode_frame), measure_ms(lambda: registration.register_frame(*images))) for _ in range(REPETITIONS)
    ]
    decoding_ms, registration_ms = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name}: {registration_ms:.1f} ms, {registration_ms / decoding_ms:.2f}× decoding ({decoding_ms:.1f} ms); "
        f"first frame {first_ms:.0f} ms"
    )


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        for name in RIGS:
            measure_rig(name, Path(directory))


if __name__ == "__main__":
    main()
