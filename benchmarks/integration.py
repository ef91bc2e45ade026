"""The cost of each way to call the default encoder from another project, against a plain call.

python benchmarks/integration.py

It runs on one thread and reports CPU time, which other processes disturb less than wall time.
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
import transformers
from torch.utils.data import default_collate
from untrained import create_untrained_encoder

import rgbd_ssl.timm_models
import rgbd_ssl.transformers_models
from rgbd_ssl.export import export_onnx
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.serialisation.markdown import format_markdown_table

SIZE = (168, 224)
ROUND_COUNT = 5

type Call = Callable[[], object]


def create_onnx_call(directory: str, dynamic: bool, inputs: dict[str, torch.Tensor]) -> Call:
    path = Path(directory, "encoder.onnx")
    export_onnx(rgbd_ssl.load_encoder(directory), path, size=SIZE, dynamic=dynamic)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {name: tensor.numpy() for name, tensor in inputs.items()})


def measure_calls(factories: dict[str, Callable[[], Call]]) -> dict[str, dict[str, Any]]:
    """The seconds to create and first run each call, its minimum milliseconds, and its ratio to the first call."""
    rows: dict[str, dict[str, Any]] = {}
    for name, create_call in factories.items():
        start = time.process_time()
        call = create_call()
        call()
        setup_seconds = time.process_time() - start
        seconds = min(timeit.repeat(call, timer=time.process_time, number=1, repeat=ROUND_COUNT))
        rows[name] = {"setup s": setup_seconds, "ms": 1000 * seconds}
        rows[name]["ratio"] = rows[name]["ms"] / next(iter(rows.values()))["ms"]
    return rows


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    frames = list(SceneFrames(2, SIZE))
    batch = rgbd_ssl.collate_frames(frames)
    rgb = batch.rgb / 255
    depth = batch.depth
    stacked = torch.cat([rgb, depth], dim=1)
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    with tempfile.TemporaryDirectory() as directory:
        encoder = rgbd_ssl.load_encoder(create_untrained_encoder().save_pretrained(directory))
        encoder_calls: dict[str, Callable[[], Call]] = {
            "forward_features": lambda: partial(encoder.forward_features, rgb, depth),
            "(B, T) input": lambda: partial(encoder.forward_features, rgb[None], depth[None]),
            "quarter-size depth": lambda: partial(encoder.forward_features, rgb, depth[..., ::4, ::4]),
            "timm": lambda: partial(timm.create_model(f"local-dir:{directory}").eval().forward_features, stacked),
            "AutoModel": lambda: partial(transformers.AutoModel.from_pretrained(directory), stacked),
            "torch.compile": lambda: partial(torch.compile(encoder.forward_features, fullgraph=True), rgb, depth),
            "torch.export, dynamic": lambda: partial(
                torch.export.export(encoder, (rgb, depth), dynamic_shapes=(axes, axes)).module(), rgb, depth
            ),
            "ONNX": lambda: create_onnx_call(directory, False, {"rgb": rgb, "depth": depth}),
            "ONNX, dynamic": lambda: create_onnx_call(directory, True, {"rgb": rgb, "depth": depth}),
        }
        print(*format_markdown_table(measure_calls(encoder_calls)), "", sep="\n")
    samples = [(frame.rgb, frame.depth, frame.intrinsics, frame.labels) for frame in frames] * 16
    collate_calls: dict[str, Callable[[], Call]] = {
        "default_collate": lambda: partial(default_collate, samples),
        "collate_frames": lambda: partial(rgbd_ssl.collate_frames, frames * 16),
    }
    print(*format_markdown_table(measure_calls(collate_calls)), sep="\n")


if __name__ == "__main__":
    main()
