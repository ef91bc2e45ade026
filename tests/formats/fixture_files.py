"""Rebuilds a release's files from a fixture, and runs them. Shared by the test and `generate_fixtures.py`.

A fixture stores no weights: `create_tensor` derives them from each name and shape. The recorded outputs depend on
the tensors, inputs and datasets below, so changing those requires regenerating the fixtures of every commit.
This module also runs under released code, so it uses only the API that every release has.
"""

import importlib
import itertools
import json
import math
import re
import signal
import sys
import zlib
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import rgbd_ssl

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
CLASS_NAMES = ["wall", "crate", "panel"]
SAVED_STEP = 2
FINAL_STEP = 4
SAMPLE_COUNT = 6
DETECTION_COUNT = 2
DTYPES = {"F32": np.float32, "I64": np.int64}


def read_fixtures(path):
    """One dict per variant of a case. Variants with equal tensors share one entry of `headers` in the file."""
    content = json.loads(path.read_text())
    return [variant | {"header": content["headers"][variant["header"]]} for variant in content["variants"]]


def find_fixture(name, commit):
    return next(
        fixture for fixture in read_fixtures(FIXTURE_DIRECTORY / f"{name}.json") if commit in fixture["commits"]
    )


def read_header(path):
    """A safetensors file's brace patterns of names by dtype and shape (such as "F32 8 3"), and its metadata."""
    names = defaultdict(list)
    with safe_open(path, "np") as file:
        for name in sorted(file.keys()):
            tensor = file.get_slice(name)
            names[" ".join([tensor.get_dtype(), *map(str, tensor.get_shape())])].append(name)
        return {signature: compress_names(names[signature]) for signature in sorted(names)}, file.metadata()


def compress_names(names):
    """Merges names that differ in one component: a.0.b and a.1.b become a.{0,1}.b."""
    rows = [tuple(re.split(r"([./])", name)) for name in names]
    for index in reversed(range(0, max(map(len, rows)), 2)):
        groups = defaultdict(list)
        for row in rows:
            groups[row[:index], row[index + 1 :], len(row)].extend(row[index : index + 1])
        rows = [
            (*prefix, *(["{" + ",".join(values) + "}"] if len(values) > 1 else values), *suffix)
            for (prefix, suffix, _), values in groups.items()
        ]
    patterns = ["".join(row) for row in rows]
    assert sorted(expand_patterns(patterns)) == sorted(names)
    return patterns


def expand_patterns(patterns):
    for pattern in patterns:
        alternatives = [part.split(",") for part in re.split(r"[{}]", pattern)]
        yield from map("".join, itertools.product(*alternatives))


def create_tensor(name, shape):
    """Deterministic float32 values at a scale that keeps activations and optimiser updates finite."""
    noise = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 1
    leaf = re.split(r"[./]", name)[-1]
    if leaf in ("step", "num_batches_tracked"):
        mean = SAVED_STEP
        amplitude = 0
    elif leaf == "exp_avg":
        mean = 0
        amplitude = 1e-3
    elif leaf == "exp_avg_sq":
        mean = 2e-6
        amplitude = 1e-6
    elif leaf == "usual_loss":  # The detector skips a step whose loss is far above this running mean.
        mean = 50
        amplitude = 1
    elif leaf in ("running_var", "size_priors", "bases", "weight_g") or (leaf == "weight" and len(shape) == 1):
        mean = 1
        amplitude = 0.2
    elif leaf in ("gamma", "temperature"):
        mean = 0.5
        amplitude = 0.1
    elif len(shape) <= 1 or leaf in ("pos_embed", "cls_token", "reg_token"):
        mean = 0
        amplitude = 0.1
    else:
        mean = 0
        amplitude = math.sqrt(3 / math.prod(shape[1:]))
    return np.asarray(mean + amplitude * noise, np.float32)


def create_tensors(header):
    tensors = {}
    for signature, patterns in header.items():
        dtype, *sizes = signature.split()
        for name in expand_patterns(patterns):
            tensors[name] = create_tensor(name, tuple(map(int, sizes))).astype(DTYPES[dtype], copy=False)
    return tensors


def write_export(fixture, directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(fixture["config"]))
    save_file(create_tensors(fixture["header"]), directory / "model.safetensors", fixture["metadata"])
    return directory


def write_run(fixture, paths):
    """`paths` maps each placeholder to a directory; "<RUN>" is the one that is written."""
    directory = paths["<RUN>"]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(replace_strings(fixture["config"], paths), sort_keys=False))
    save_file(create_tensors(fixture["header"]), directory / "state.safetensors", fixture["metadata"])
    return directory


def replace_strings(value, replacements):
    """A copy of the JSON `value` in which each key of `replacements` is replaced by its value."""
    text = json.dumps(value)
    for old, new in replacements.items():
        text = text.replace(json.dumps(str(old))[1:-1], json.dumps(str(new))[1:-1])
    return json.loads(text)


def create_inputs():
    """45×61 is no model's input size: 0.2.0 also resized an image of that size, and 0.3.0 stopped doing so."""
    generator = np.random.default_rng(0)
    blocks = generator.random((2, 3, 5, 7), np.float32).repeat(9, 2).repeat(9, 3)[..., :61]
    rgb = 0.8 * blocks + 0.2 * generator.random((2, 3, 45, 61), np.float32)
    depth = 1 + blocks[:, :1] + 0.03 * generator.random((2, 1, 45, 61), np.float32).cumsum(2)
    depth[..., 10:14, 20:26] = 0
    return torch.from_numpy(rgb), torch.from_numpy(depth), torch.tensor([[60.0, 0, 30], [0, 60, 22], [0, 0, 1]])


def summarise_tensor(tensor):
    """The shape, the root mean square, and SAMPLE_COUNT elements at seeded indices."""
    values = tensor.double().flatten()
    indices = (np.random.default_rng(1).random(SAMPLE_COUNT) * len(values)).astype(int)
    return [*tensor.shape, values.square().mean().sqrt().item(), *values[indices].tolist()]


@torch.no_grad()
def compute_outputs(kind, model):
    """Lists of numbers by "<inputs>.<output>", for each combination of inputs that `model` accepts."""
    rgb, depth, intrinsics = create_inputs()
    images = {"both": (rgb, depth), "colour": (rgb, None), "depth": (None, depth)}
    trained_inputs = "both" if kind == "encoder" else model.config.inputs
    outputs = {}
    for inputs in images if trained_inputs == "both" else [trained_inputs]:
        output = model(*images[inputs], intrinsics)
        if kind == "encoder":
            outputs[f"{inputs}.pooled"] = summarise_tensor(output)
            outputs[f"{inputs}.features"] = summarise_tensor(model.forward_features(*images[inputs], intrinsics))
        elif kind == "segmenter":
            outputs[f"{inputs}.logits"] = summarise_tensor(output)
        else:
            boxes, scores, bounds = output[0]
            assert len(scores) >= DETECTION_COUNT, f"{inputs} gives only {len(scores)} detections."
            tensors = {name: getattr(boxes, name) for name in ("centres", "sizes", "rotations", "classes")}
            for name, tensor in (tensors | {"scores": scores, "bounds": bounds}).items():
                outputs[f"{inputs}.{name}"] = tensor[:DETECTION_COUNT].flatten().tolist()
    return outputs


def load_model(kind, directory):
    return getattr(rgbd_ssl, f"load_{kind}")(directory)


def write_datasets(root):
    """`unsplit` and `split` have labels, without and with a val split; `boxes` has 3D boxes and a val split."""
    names = [f"{index:04d}" for index in range(20)]
    focal_length = 60
    box_frames = []
    for index, name in enumerate(names):
        generator = np.random.default_rng(index)
        labels = np.zeros((48, 64), np.uint8)
        depth = np.broadcast_to(np.linspace(4, 3, 48)[:, None] + np.linspace(0, 0.5, 64), labels.shape).copy()
        boxes = []
        for label in (1, 2):
            top, left, side = (generator.random(3) * (18, 8, 8) + (2, 30 * label - 29, 16)).astype(int)
            distance = 1.5 + generator.random()
            labels[top : top + side, left : left + side] = label
            depth[top : top + side, left : left + side] = distance
            scale = distance / focal_length
            centre = [(left + side / 2 - 32) * scale, (top + side / 2 - 24) * scale, distance + 0.15]
            box = {"center": centre, "size": [side * scale, side * scale, 0.3], "R": np.eye(3).tolist()}
            boxes.append(box | {"category": CLASS_NAMES[label]})
        rgb = 200 * generator.random((3, 3))[labels] + 55 * generator.random((48, 64, 3))
        images = {"rgb": rgb.astype(np.uint8), "depth": (1000 * depth).astype(np.uint16), "labels": labels}
        for dataset, role in itertools.product(("unsplit", "split", "boxes"), images):
            if (dataset, role) != ("boxes", "labels"):
                (root / dataset / role).mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[role]).save(root / dataset / role / f"{name}.png")
        split = "train" if index < 18 else "val"
        box_frames.append({"rgb": f"rgb/{name}.png", "depth": f"depth/{name}.png", "split": split, "boxes": boxes})
    for dataset in ("unsplit", "split"):
        (root / dataset / "classes.txt").write_text("\n".join(CLASS_NAMES))
    (root / "split" / "train.txt").write_text("\n".join(names[:18]))
    (root / "split" / "val.txt").write_text("\n".join(names[18:]))
    intrinsics = [[focal_length, 0, 31.5], [0, focal_length, 23.5], [0, 0, 1]]
    (root / "boxes" / "boxes.json").write_text(json.dumps({"K": intrinsics, "depth_scale": 1000, "frames": box_frames}))
    return root


def run_script(script, arguments):
    with mock.patch.object(sys, "argv", [script, *arguments]):
        importlib.import_module(f"rgbd_ssl.{script}").main()


@contextmanager
def interrupt_after(step_count):
    """Raises SIGTERM in this process during optimiser step `step_count`. The script must then save and exit."""
    counter = itertools.count(1)

    def count_step(optimiser, *_):
        # L-BFGS fits a linear classifier before the first training step.
        if not isinstance(optimiser, torch.optim.LBFGS) and next(counter) == step_count:
            assert callable(signal.getsignal(signal.SIGTERM)), "The script has installed no SIGTERM handler."
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count_step):
        try:
            yield
        except SystemExit as error:
            if error.code != 128 + signal.SIGTERM:
                raise
        else:
            raise AssertionError(f"The script did not stop after {step_count} optimiser steps.")


def read_metrics(run_directory):
    """The values of step, lr, skipped_steps and each loss in metrics.jsonl, by name."""
    rows = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    names = [name for name in rows[0] if name in ("step", "lr", "skipped_steps") or name.endswith("loss")]
    return {name: [row[name] for row in rows] for name in names}
