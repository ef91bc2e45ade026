"""`iou3d` on 100 × 100 mostly overlapping boxes and one thread, against PyTorch3D's `box3d_overlap`.

    python benchmarks/iou.py [--peer PYTHON_WITH_PYTORCH3D] [--device cuda] [--count 100]

PyTorch3D pins the torch version, so it runs in another environment; conda-forge has a build.
"""

import argparse
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

from rgbd_ssl.geometry.boxes import compute_corners
from rgbd_ssl.geometry.iou import iou3d
from rgbd_ssl.geometry.rotations import decode_rotation_6d

PYTORCH3D_SCRIPT = """
import sys, timeit, numpy, torch
from pytorch3d.ops import box3d_overlap
torch.set_num_threads(1)
a, b = torch.from_numpy(numpy.load(sys.argv[1])).float()
print(min(timeit.repeat(lambda: box3d_overlap(a, b, eps=1e-3), number=1, repeat=3)))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python interpreter with PyTorch3D")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=100, help="boxes in each of the two sets")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pair_count = options.count**2
    centres, sizes, rotations = torch.rand(2 * options.count, 12, dtype=torch.float64).split([3, 3, 6], dim=1)
    corners = compute_corners(centres, 0.7 + sizes, decode_rotation_6d(rotations - 0.5)).unflatten(0, (2, -1))
    corners_a, corners_b = corners.to(options.device)
    seconds = min(timeit.repeat(lambda: iou3d(corners_a, corners_b).cpu(), number=1, repeat=5))
    overlap_fraction = (iou3d(corners_a, corners_b) > 0).float().mean()
    print(f"rgbd-ssl: {pair_count / seconds:,.0f} pairs/s; {overlap_fraction:.0%} overlap")
    if options.peer:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "corners.npy")
            np.save(path, corners.numpy())
            baseline_seconds = float(subprocess.check_output([options.peer, "-c", PYTORCH3D_SCRIPT, path]))
        speedup = baseline_seconds / seconds
        print(f"PyTorch3D: {pair_count / baseline_seconds:,.0f} pairs/s; rgbd-ssl is {speedup:.1f}× as fast")


if __name__ == "__main__":
    main()
