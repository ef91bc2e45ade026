"""Latency of the encoder on colour and depth, against timm's model on colour, for each backbone family.

python benchmarks/backbones.py [--batch-size 1] [--rounds 20] [NAME ...]

The weights are random, and each model takes its native input size, or 224×224. It measures CPU time on one thread, so
other processes affect it little. timm's model gets a normalised image; the encoder's time includes its preprocessing.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial

import timm
import torch

from rgbd_ssl import create_encoder
from rgbd_ssl.devices.memory import tune_allocator
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.serialisation.markdown import format_markdown_table

NAMES = (
    "vit_small_patch14_dinov2",
    "vit_small_patch16_dinov3",
    "eva02_tiny_patch14_224",
    "swin_tiny_patch4_window7_224",
    "swinv2_tiny_window8_256",
    "hiera_tiny_224",
    "convnext_tiny",
    "resnet18",
    "resnet50",
    "efficientnet_b0",
    "mobilenetv4_conv_small",
    "dla34",
)
DEFAULT_SIZE = 224


def measure_milliseconds(functions: Mapping[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Each function's minimum CPU time. The calls are interleaved, so that background load affects all equally."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            start = time.thread_time()
            function()
            durations[name].append(time.thread_time() - start)
    return {name: 1000 * min(seconds) for name, seconds in durations.items()}


@torch.no_grad()
def measure_backbone(name: str, batch_size: int, round_count: int) -> dict[str, float]:
    encoder = create_encoder(name, pretrained=False).eval()
    pretrained_cfg = encoder.backbone.model.pretrained_cfg
    is_vit = isinstance(encoder.backbone, VitBackbone)
    size = pretrained_cfg["input_size"][1] if pretrained_cfg.get("fixed_input_size") and not is_vit else DEFAULT_SIZE
    model = timm.create_model(name, num_classes=0, **({"img_size": size} if is_vit else {})).eval()
    frame = SceneFrames(1, (size, size))[0]
    rgb, depth = (image.repeat(batch_size, 1, 1, 1).contiguous() for image in (frame.rgb / 255, frame.depth))
    functions = {
        "timm, colour, ms": partial(model, (rgb - encoder.colour_mean) / encoder.colour_std),
        "encoder, both, ms": partial(encoder, rgb, depth, frame.intrinsics),
    }
    latencies = measure_milliseconds(functions, round_count)
    return latencies | {"ratio": latencies["encoder, both, ms"] / latencies["timm, colour, ms"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="timm names")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    tune_allocator()  # Otherwise page faults add noise to both.
    torch.set_num_threads(1)
    rows = {name: measure_backbone(name, options.batch_size, options.rounds) for name in options.names}
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
