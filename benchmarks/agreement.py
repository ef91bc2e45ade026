"""How well `compute_agreement` separates intact frames from those with faulty depth, and what it costs.

    python benchmarks/agreement.py DATASET [--split test]

Frozen depth is that of the preceding frame.
"""

import argparse
import math
import time
from collections import defaultdict

import torch.nn.functional as F
from scipy.stats import mannwhitneyu
from torch import Tensor

from rgbd_ssl import compute_agreement, open_dataset
from rgbd_ssl.console import format_table

GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def shift_depth(depth: Tensor, fraction: float, angle: float) -> Tensor:
    """The border is replicated, so that no strip of holes reveals the shift."""
    x, y = (round(fraction * depth.shape[-1] * component) for component in (math.cos(angle), math.sin(angle)))
    return F.pad(depth, (x, -x, y, -y), mode="replicate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="registered frames of one size")
    parser.add_argument("--split")
    options = parser.parse_args()
    frames = open_dataset(options.dataset, options.split)
    scores = defaultdict(list)
    seconds = 0.0
    previous_depth = frames[-1].depth
    for index, frame in enumerate(frames):
        depths = {
            "intact": frame.depth,
            **{
                f"shifted by {percent}%": shift_depth(frame.depth, percent / 100, index * GOLDEN_ANGLE)
                for percent in (1, 2, 5)
            },
            "frozen": previous_depth,
            "another frame's": frames[(index + len(frames) // 2) % len(frames)].depth,
        }
        previous_depth = frame.depth
        start_time = time.process_time()
        for name, depth in depths.items():
            scores[name].append(float(compute_agreement(frame.rgb[None], depth[None])))
        seconds += (time.process_time() - start_time) / len(depths)
    rows = {
        name: {
            "AUROC": float(mannwhitneyu(scores["intact"], values).statistic) / len(frames) ** 2,
            "below 0, %": 100 * sum(value < 0 for value in values) / len(frames),
            "median": sorted(values)[len(values) // 2],
        }
        for name, values in scores.items()
    }
    print(f"{format_table(rows)}\n\n{len(frames)} frames, {1000 * seconds / len(frames):.1f} ms of CPU time each")


if __name__ == "__main__":
    main()
