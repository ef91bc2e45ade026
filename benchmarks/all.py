"""Run every benchmark in sequence.

python benchmarks/all.py [--nyuv2 DIRECTORY] [--pytorch3d PYTHON]
"""

import argparse
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nyuv2", help="a directory with rgb/, depth/ and train.txt; four of the benchmarks need it")
    parser.add_argument("--pytorch3d", help="a Python interpreter with PyTorch3D, for the 3D IoU comparison")
    options = parser.parse_args()
    runs = [[name] for name in ("features", "latency", "segmenters", "detection", "scoring", "opening", "scene_sets")]
    runs += [[name] for name in ("recordings", "registration", "backbones", "integration")]
    runs += [[name] for name in ("checkpointing", "training_options")]
    runs.append(["iou", "--peer", options.pytorch3d] if options.pytorch3d else ["iou"])
    if options.nyuv2:
        runs += [[name, options.nyuv2] for name in ("views", "pretraining", "predictions", "agreement")]
    for name, *arguments in runs:
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments], check=True)


if __name__ == "__main__":
    main()
