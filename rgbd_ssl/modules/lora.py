"""LoRA (low-rank adaptation) of a ViT's linear layers, applied only to images without colour."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.eva import EvaAttention
from torch import Tensor, nn

from rgbd_ssl.compat import copy_module, has_hooks
from rgbd_ssl.devices.cpu_kernels import apply_linear_after
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.backbones import VitBackbone

LAST_BLOCK_SCALE = 0.3
"""The LoRA updates are scaled down because they are trained with the head's learning rate."""
SCALE_DECAY = 0.25
"""The scale decays geometrically towards the input, by this factor over the whole backbone."""


def supports_lora(encoder: Encoder) -> bool:
    return isinstance(encoder.backbone, VitBackbone) and encoder.config.fusion == "early"


class DepthLora(nn.Module):
    """LoRA weights for depth-only input. Training the encoder itself on that input degrades its colour features.

    down: (rank, in_features) per linear layer, from the last block to the first.
    up: (out_features, rank) per linear layer, initially zero.
    """

    def __init__(self, encoder: Encoder, rank: int) -> None:
        super().__init__()
        layers = [layer for layer, _ in _list_scaled_layers(encoder)]
        self.down = nn.ParameterList(
            torch.randn(rank, layer.in_features) * (3 * layer.in_features) ** -0.5 for layer in layers
        )
        self.up = nn.ParameterList(torch.zeros(layer.out_features, rank) for layer in layers)

    def forward(self, encoder: Encoder, sample_mask: Tensor | None = None) -> Encoder:
        """A view of `encoder` with LoRA applied. Gradients reach only the LoRA weights.

        An exported graph cannot split its batch, so the (B,) bool `sample_mask` selects the images that get LoRA.
        """
        replacements = {}
        for (layer, scale), up, down in zip(_list_scaled_layers(encoder), self.up, self.down, strict=True):
            lora_layer = LoraLinear(_create_view(layer, {}), up, down, scale, sample_mask)
            replacements[layer] = _apply_layer_hooks(lora_layer) if has_hooks(layer) else lora_layer
        return _create_view(encoder, replacements)


class LoraLinear(nn.Module):
    """`layer` with the weight `layer.weight + scale * up @ down`, for the samples in `sample_mask` or for all."""

    def __init__(self, layer: nn.Linear, up: Tensor, down: Tensor, scale: float, sample_mask: Tensor | None) -> None:
        super().__init__()
        self.layer = layer
        self.up = scale * up
        self.down = down
        self.sample_mask = sample_mask

    def forward(self, tokens: Tensor) -> Tensor:
        low_rank = self.project_down(tokens)
        return apply_linear_after(nn.Identity(), self.layer, tokens) + F.linear(low_rank, self.up)

    def project_down(self, tokens: Tensor) -> Tensor:
        """(B, N, in_features) to (B, N, rank), zero outside `sample_mask`."""
        low_rank = F.linear(tokens, self.down)
        return low_rank if self.sample_mask is None else low_rank * self.sample_mask[:, None, None]


def _apply_layer_hooks(lora_layer: LoraLinear) -> nn.Module:
    """An equivalent of `lora_layer` in which the wrapped layer's hooks see, and may replace, the output with LoRA."""

    def forward_with_lora(tokens: Tensor) -> Tensor:
        return lora_layer.layer.forward(tokens) + F.linear(lora_layer.project_down(tokens), lora_layer.up)

    hooked_layer = _create_view(lora_layer.layer, {})
    hooked_layer.forward = forward_with_lora
    return hooked_layer


def _create_view(module: nn.Module, replacements: Mapping[Any, nn.Module]) -> Any:
    """A copy that shares the hooks and the detached weights. Unlike replacing layers in place, it is thread-safe."""
    if module in replacements:
        return replacements[module]
    view = copy_module(module, lambda child: _create_view(child, replacements), Tensor.detach)
    if isinstance(view, EvaAttention):
        view.qkv_bias_separate = True  # Otherwise it reads `qkv.weight` instead of calling the layer.
    return view


def _list_scaled_layers(encoder: Encoder) -> list[tuple[nn.Linear, float]]:
    """Each linear layer of the blocks with its LoRA scale, from the last block to the first."""
    blocks = encoder.backbone.get_blocks()
    return [
        (layer, LAST_BLOCK_SCALE * SCALE_DECAY ** (index_from_last / len(blocks)))
        for index_from_last, block in enumerate(reversed(blocks))
        for layer in block.modules()
        if isinstance(layer, nn.Linear)
    ]
