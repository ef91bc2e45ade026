"""CPU time of a frame's two Barlow Twins views: batched from the frame cache, against per sample from the files.

python benchmarks/views.py NYUV2_DIRECTORY
"""

import argparse
import time
from pathlib import Path

import torch
from lightly_baseline import FileViews
from rgbd_ssl.recipes.barlow import Settings

from rgbd_ssl import open_dataset
from rgbd_ssl.augment import MultiViewTransform
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.data.cache import cache_dataset, get_default_cache_directory
from rgbd_ssl.devices.memory import tune_allocator
from rgbd_ssl.training.batches import BatchDataset, BatchShard

BATCH_SIZE = 32
STEP_COUNT = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="NYUv2 as rgb/, depth/ and train.txt")
    root = parser.parse_args().data
    settings = parse_settings(Settings, ["--config", "barlow_paper"])
    frames = cache_dataset(open_dataset(root, "train"), settings.data.short_side, get_default_cache_directory())
    torch.set_num_threads(1)
    tune_allocator()
    baseline_dataset = FileViews(root, "barlow")
    batches = BatchDataset(frames, MultiViewTransform(settings.views, 2), 0, settings.data.short_side)
    seconds = torch.zeros(3)
    for step, sample_keys in enumerate(batches.iter_sample_keys(BatchShard(BATCH_SIZE, 0, STEP_COUNT + 1))):
        timestamps = [time.process_time()]
        torch.utils.data.default_collate([baseline_dataset[sample_key.key] for sample_key in sample_keys])
        timestamps.append(time.process_time())
        cropped_batch = batches[sample_keys]
        timestamps.append(time.process_time())
        batches.augment_batch(cropped_batch)
        timestamps.append(time.process_time())
        if step > 0:  # Step 0 is the warmup.
            seconds += torch.tensor(timestamps).diff()
    baseline_ms, crop_ms, augment_ms = (seconds * 1000 / (STEP_COUNT * BATCH_SIZE)).tolist()
    total_ms = crop_ms + augment_ms
    print(f"baseline:         {baseline_ms:5.2f} ms per frame")
    print(f"crop and augment: {total_ms:5.2f} ms per frame, {baseline_ms / total_ms:.1f}× the speed")
    print(f"crop (workers):   {crop_ms:5.2f} ms per frame, {baseline_ms / crop_ms:.1f}× the speed")


if __name__ == "__main__":
    main()
