"""Inference speed of the default segmenter against the comparison models, on the same input.

python benchmarks/segmenters.py [--device cuda] [--batch 1]
"""

import argparse
import timeit
from functools import partial

import torch
from torch import Tensor
from untrained import create_untrained_segmenter

from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.segmentation import Segmenter
from rgbd_ssl.serialisation.markdown import format_markdown_table

MODELS = ("cmx_b2", "pyramid", "segformer_b2", "tokenfusion_b2", "dformer_base")
"""Speedups are relative to the first."""
SIZES = ((128, 128), (224, 298), (480, 640))


@torch.no_grad()
def run_inference(model: Segmenter, rgb: Tensor, depth: Tensor) -> float:
    """Reads one logit, which synchronises the device."""
    return float(model.compute_coarse_logits(rgb, depth)[0, 0, 0, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1, help="the batch size")
    options = parser.parse_args()
    configure_threads()
    rows: dict[str, dict[str, str]] = {}
    baseline_seconds: dict[tuple[int, int], float] = {}
    for name in MODELS:
        model = create_untrained_segmenter(name).to(options.device)
        rows[name] = {}
        for size in SIZES:
            model.config.side = min(size)
            rgb, depth = (1e-3 + torch.rand(options.batch, 4, *size, device=options.device)).split([3, 1], dim=1)
            seconds = min(timeit.repeat(partial(run_inference, model, rgb, depth), number=1, repeat=4))
            speedup = baseline_seconds.setdefault(size, seconds) / seconds
            rows[name][f"frames/s at {size[0]}×{size[1]}"] = f"{options.batch / seconds:.1f}, {speedup:.2f}×"
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
