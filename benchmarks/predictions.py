"""What overlay videos and point clouds add to `predict`, against the same run without them.

python benchmarks/predictions.py DATASET [--count 100]

The weights are random, so the masks are noisier, and slower to draw and to encode, than a trained model's.
"""

import argparse
import tempfile
import time
from pathlib import Path

from untrained import create_untrained_segmenter

from rgbd_ssl import open_dataset
from rgbd_ssl.cli.inference import DEFAULT_POINT_CLOUD_COUNT, DEFAULT_VIDEO_FRAME_COUNT
from rgbd_ssl.devices.memory import tune_allocator
from rgbd_ssl.evaluation.prediction_media import NO_MEDIA, MediaSettings
from rgbd_ssl.segmentation import InferenceSettings
from rgbd_ssl.segmentation.masks import predict_masks
from rgbd_ssl.serialisation.markdown import format_markdown_table

OUTPUTS = {
    "masks and overlay images": NO_MEDIA,
    "with video": MediaSettings(video_frame_count=DEFAULT_VIDEO_FRAME_COUNT),
    "with video and point clouds": MediaSettings(DEFAULT_VIDEO_FRAME_COUNT, DEFAULT_POINT_CLOUD_COUNT),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--count", type=int, default=100, help="the number of frames")
    options = parser.parse_args()
    tune_allocator()
    frames = open_dataset(options.dataset)[: options.count]
    segmenter = create_untrained_segmenter()

    def measure_run(frame_count: int, media: MediaSettings) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as directory:
            start_s = time.process_time()
            predict_masks(segmenter, frames[:frame_count], Path(directory), "both", InferenceSettings(), 1000, media)
            duration_s = time.process_time() - start_s
            byte_count = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())
        return {"CPU seconds": duration_s, "MB": byte_count / 1e6}

    measure_run(8, MediaSettings(8, 1))  # Warm-up.
    rows = {name: measure_run(len(frames), media) for name, media in OUTPUTS.items()}
    baseline_s = rows["masks and overlay images"]["CPU seconds"]
    for row in rows.values():
        row["ratio"] = row["CPU seconds"] / baseline_s
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
