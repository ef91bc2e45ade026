"""Time and memory of opening 10,000 and 100,000 pairs, against listing the same files with os.walk.

python benchmarks/opening.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

FRAMES_PER_SCENE = 10_000


def add_scene(root: Path, scene_index: int) -> None:
    for modality, pixels in (("color", np.zeros((6, 8, 3), np.uint8)), ("depth", np.full((6, 8), 1500, np.uint16))):
        directory = root / f"scene{scene_index}" / modality
        directory.mkdir(parents=True)
        Image.fromarray(pixels).save(directory / "frame_000000.png")
        for index in range(1, FRAMES_PER_SCENE):
            os.link(directory / "frame_000000.png", directory / f"frame_{index:06d}.png")


def measure_opening(root: str) -> None:
    """Runs in a new process, so that the resident memory is that of one dataset."""
    from rgbd_ssl import open_dataset

    start_time = time.perf_counter()
    file_count = sum(len(names) for _, _, names in os.walk(root))
    walk_end_time = time.perf_counter()
    frames = open_dataset(root)
    seconds = time.perf_counter() - walk_end_time
    walk_seconds = walk_end_time - start_time
    assert file_count == 2 * len(frames)
    megabytes = psutil.Process().memory_info().rss / 1e6
    print(f"{len(frames)} pairs: {seconds:.2f} s, {seconds / walk_seconds:.0f}× os.walk, {megabytes:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for scene_index in range(10):
            add_scene(Path(root), scene_index)
            if scene_index in (0, 9):
                subprocess.run([sys.executable, __file__, root], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_opening(sys.argv[1])
    else:
        main()
