import importlib
import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import rgbd_ssl
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.segmenter import Segmenter

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
TWO_PROCESSES = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
TINY = {
    "vit": ("vit_small_patch16_224", {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}),
    "dinov2": ("vit_small_patch14_dinov2", {"embed_dim": 32, "depth": 4, "num_heads": 2}),
    "registers": ("vit_small_patch14_reg4_dinov2", {"embed_dim": 32, "depth": 4, "num_heads": 2}),
    "swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": [2, 2, 1, 1], "num_heads": [1, 1, 2, 2]}),
    "dla": ("dla34", {}),
}


def create_tiny_encoder(kind="vit", **options):
    name, timm_options = TINY[kind]
    encoder = rgbd_ssl.create_encoder(name, pretrained=False, timm_options=timm_options, **options)
    for parameter_name, parameter in encoder.named_parameters():
        if parameter_name.endswith("gamma"):  # DINOv2's layer scale starts near 0 and would hide the blocks.
            parameter.data.fill_(0.5)
    return encoder.eval()


def create_inputs(count=2, height=45, width=61):
    return torch.rand(count, 3, height, width), 1 + torch.rand(count, 1, height, width).mul(0.1).cumsum(2)


def save_array(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(array)).save(path, **options)
    return path


def create_colour(value=100, size=(6, 8)):
    return np.full((*size, 3), value, np.uint8)


def create_millimetres(value=1500, size=(6, 8)):
    return np.full(size, value, np.uint16)


def write_dataset(root, count, val=0):
    ids = [f"{index:04d}" for index in range(count)]
    for index, name in enumerate(ids):
        frame = SceneFrames(count, (48, 64) if index % 3 else (60, 72))[index]
        save_array(root / "rgb" / f"{name}.png", frame.rgb.permute(1, 2, 0))
        save_array(root / "depth" / f"{name}.png", (frame.depth[0] * 1000).round().numpy().astype(np.uint16))
        save_array(root / "labels" / f"{name}.png", frame.labels)
    (root / "classes.txt").write_text("\n".join(CLASS_NAMES))
    if val:
        (root / "train.txt").write_text("\n".join(ids[:-val]))
        (root / "val.txt").write_text("\n".join(ids[-val:]))
    return root


SMALL = {
    "barlow": {"barlow.width": 64},
    "dino": {"dino.prototypes": 32, "dino.hidden_width": 32, "views.local_size": 16},
    "mae": {"mae.decoder_width": 32, "mae.decoder_depth": 1},
    "distill": {},
    "data2vec": {},
}


def build_recipe_flags(recipe, dataset, start, output, **overrides):
    """A recipe's flags for a tiny run. In `overrides`, __ stands for a dot and None leaves a flag out."""
    settings = {"data.path": dataset, "encoder.name": start, "output": output, "views.size": 32, "anchor.side": 48}
    settings |= {"train.steps": 4, "train.batch_size": 4, "train.log_every": 1, "probe.side": 48, **SMALL[recipe]}
    settings |= {name.replace("__", "."): value for name, value in overrides.items()}
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def run_script(module, arguments):
    with mock.patch.object(sys, "argv", [module, *map(str, arguments)]):
        importlib.import_module(f"rgbd_ssl.{module}").main()


def run_recipe(recipe, dataset, start, output, **overrides):
    run_script(f"recipes.{recipe}", build_recipe_flags(recipe, dataset, start, output, **overrides))
    return output


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def has_same_weights(first, second):
    actual, expected = (load_file(directory / "encoder" / "model.safetensors") for directory in (first, second))
    return actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in actual)


def create_tiny_segmenter(kind="vit", side=48, inputs="both", adapter_rank=0):
    classes = {"class_names": list(CLASS_NAMES), "label_values": list(range(len(CLASS_NAMES)))}
    config = SegmenterConfig(side=side, width=16, inputs=inputs, adapter_rank=adapter_rank, **classes)
    segmenter = Segmenter(create_tiny_encoder(kind), config)
    for layer in (segmenter.network.linear[-1], segmenter.network.correction[-1]):
        layer.reset_parameters()  # They start near 0, where every class ties.
    return segmenter.eval()


def build_segmenter_flags(dataset, start, output, *overrides):
    data = [f"--data.path={dataset}"] if dataset else []
    return [
        *data,
        *([f"--encoder.name={start}"] if start else []),
        f"--output={output}",
        "--segmenter.side=48",
        "--segmenter.width=16",
        *overrides,
    ]


def wait_until(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.001)


def count_logged_steps(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def build_torchrun_command(port):
    return [*TWO_PROCESSES, f"--master-port={port}"]
