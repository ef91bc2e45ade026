"""`rgbd-ssl score` on many images, against the time that `json.loads` alone takes for the same two files.

python benchmarks/scoring.py [--images 20000]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rgbd_ssl.data.decoders.omni3d import encode_omni3d
from rgbd_ssl.detection.predictions import write_predictions
from rgbd_ssl.scenes import SceneFrames

DETECTIONS_PER_IMAGE = 30
DISTINCT_SCENE_COUNT = 200
JSON_PARSE_SCRIPT = "import json, sys; [json.loads(open(path).read()) for path in sys.argv[1:]]"


def generate_predictions(ground_truth: dict[str, Any], prediction_count: int) -> Iterator[dict[str, Any]]:
    """Every prediction is a jittered ground-truth box, so each has at least one 3D overlap to compute."""
    generator = np.random.default_rng(0)
    annotations = ground_truth["annotations"]
    for index in range(prediction_count):
        annotation = annotations[index % len(annotations)]
        left, top, right, bottom = (annotation["bbox2D_trunc"] + generator.normal(0, 1, 4)).round(6).tolist()
        corners = (annotation["bbox3D_cam"] + generator.normal(0, 0.1, 3)).round(6).tolist()
        yield {key: annotation[key] for key in ("image_id", "category_id", "center_cam", "dimensions")} | {
            "score": generator.random(),
            "bbox": [left, top, right - left, bottom - top],
            "bbox3D": corners,
            "pose": annotation["R_cam"],
        }


def measure_subprocess(*python_arguments: object) -> str:
    """The wall time of one Python subprocess, and the peak memory over all subprocesses so far."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, python_arguments)], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start_time
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    return f"{seconds:.1f} s, {peak_gb:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000, help="the number of images (%(default)s)")
    image_count = parser.parse_args().images
    scenes = SceneFrames(DISTINCT_SCENE_COUNT, tilted=0.3)
    annotations = scenes.get_annotations().select_images(np.arange(image_count) % DISTINCT_SCENE_COUNT)
    ground_truth = encode_omni3d(annotations, [{}] * image_count)
    with tempfile.TemporaryDirectory() as directory:
        ground_truth_path = Path(directory, "truth.json")
        predictions_path = Path(directory, "predictions.json")
        ground_truth_path.write_text(json.dumps(ground_truth))
        write_predictions(predictions_path, generate_predictions(ground_truth, image_count * DETECTIONS_PER_IMAGE))
        paths = (ground_truth_path, predictions_path)
        print(f"{image_count} images, {sum(path.stat().st_size for path in paths) / 1e6:.0f} MB of JSON")
        print("rgbd-ssl score:", measure_subprocess("-m", "rgbd_ssl.cli", "score", *paths))
        print("json.loads, and the larger peak of the two:", measure_subprocess("-c", JSON_PARSE_SCRIPT, *paths))


if __name__ == "__main__":
    main()
