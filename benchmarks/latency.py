"""Batch-1 latency of the encoder, the segmenter and the detector, in torch and in onnxruntime.

python benchmarks/latency.py

The weights are random, so the detector returns its full 100 boxes. Every model takes 224×294.
"""

import tempfile
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
from untrained import create_untrained_detector, create_untrained_encoder, create_untrained_segmenter

from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.encoders.config import DEFAULT_BACKBONE
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.export.onnx import export_onnx
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.serialisation.markdown import format_markdown_table

SIZE = (224, 294)
ROUND_COUNT = 20


def measure_milliseconds(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each function's minimum latency. The calls are interleaved, so that background load affects all equally."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            durations[name].append(timeit.timeit(function, number=1))
    return {name: 1000 * min(seconds) for name, seconds in durations.items()}


def create_onnx_runner(model: Any, inputs: str, arrays: dict[str, Any]) -> Callable[[], object]:
    """Export `model`, and return a function that runs it in onnxruntime on `arrays`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Otherwise idle sessions busy-wait.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        export_onnx(model, path, inputs, SIZE)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {node.name: arrays[node.name] for node in session.get_inputs()})


@torch.no_grad()
def main() -> None:
    configure_threads()
    frame = SceneFrames(1, SIZE)[0]
    tensors = {
        "rgb": frame.rgb[None].contiguous() / 255,
        "depth": frame.depth[None],
        "intrinsics": frame.intrinsics[None],
    }
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    encoder = create_untrained_encoder()
    models = {
        "encoder, colour": (encoder, "colour"),
        "encoder, both": (encoder, "both"),
        "segmenter": (create_untrained_segmenter(), "both"),
        "detector": (create_untrained_detector(), "both"),
    }
    backbone = timm.create_model(DEFAULT_BACKBONE, dynamic_img_size=True).eval()
    torch_runners = {"timm backbone, colour": partial(backbone.forward_features, tensors["rgb"])}
    for name, (model, inputs) in models.items():
        forward = encoder.forward_features if model is encoder else model
        rgb, depth = select_modalities(inputs, tensors["rgb"], tensors["depth"])
        torch_runners[name] = partial(forward, rgb, depth, tensors["intrinsics"])
    latencies = {"torch": measure_milliseconds(torch_runners)}
    onnx_runners = {name: create_onnx_runner(model, inputs, arrays) for name, (model, inputs) in models.items()}
    latencies["onnxruntime"] = measure_milliseconds(onnx_runners)

    rows: dict[str, dict[str, float]] = {name: {} for name in torch_runners}
    for runtime, runtime_latencies in latencies.items():
        for name, milliseconds in runtime_latencies.items():
            rows[name][f"{runtime}, ms"] = milliseconds
            rows[name][f"{runtime}, × colour"] = milliseconds / runtime_latencies["encoder, colour"]
    print("\n".join(format_markdown_table(rows)))


if __name__ == "__main__":
    main()
