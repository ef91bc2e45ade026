"""Converting the encoders of a model to float16. Depth encoding, heads, inputs and outputs stay float32."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from rgbd_ssl.encoders.backbones import Features
from rgbd_ssl.encoders.encoder import Encoder
from rgbd_ssl.errors import require
from rgbd_ssl.modules.lora import DepthLora

MAX_FLOAT16 = torch.finfo(torch.float16).max


def check_float16_range(model: nn.Module, inputs: Mapping[str, Tensor]) -> None:
    """Reject a float32 `model` whose encoder would overflow. onnxruntime's CPU kernels hide that, by using float32."""

    def check_output(name: str, _module: nn.Module, _arguments: object, output: object) -> None:
        magnitude = float(output.abs().max()) if isinstance(output, Tensor) and output.numel() else 0
        require(
            magnitude <= MAX_FLOAT16,
            f"{name} gives values up to {magnitude:.3g}, above float16's {MAX_FLOAT16:.0f}. Leave out --fp16.",
        )

    encoders = [module for module in model.modules() if isinstance(module, Encoder)]
    require(encoders, "fp16 applies to a model's encoder, and a comparison model has none. Leave out --fp16.")
    handles = [
        module.register_forward_hook(partial(check_output, name))
        for encoder in encoders
        for name, module in encoder.named_modules()
    ]
    try:
        model(**inputs)
    finally:
        for handle in handles:
            handle.remove()


def convert_to_float16(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Encoder | DepthLora):
            module.half()
        if isinstance(module, Encoder):
            for backbone in filter(None, (module.backbone, module.depth_backbone)):
                backbone.register_forward_hook(_cast_features)


def _cast_features(_backbone: nn.Module, _arguments: object, features: Features) -> Features:
    intermediates = [feature_map.float() for feature_map in features.intermediates]
    return Features(features.pooled.float(), features.final.float(), intermediates)
