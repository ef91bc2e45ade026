"""Converting the config and the weights of a `transformers` model to those of timm's equivalent."""

import re
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.errors import require

VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}
RESNET_NAMES = {"basic": "resnet18", "bottleneck": "resnet50"}
SUPPORTED_VALUES: dict[str, dict[str, Any]] = {
    "vit": {"hidden_act": "gelu"},
    "dinov2": {"hidden_act": "gelu", "layer_norm_eps": 1e-6},
    "dinov2_with_registers": {"hidden_act": "gelu", "layer_norm_eps": 1e-6},
    "dinov3_vit": {"layer_norm_eps": 1e-5, "rope_theta": 100, "key_bias": False},
    "resnet": {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}
"""By `model_type`: the fields that change the outputs but no tensor's shape, at their defaults, which timm has too."""
ALIASED_MODEL_TYPES = ("vit", "dinov2")
"""They resample their position embedding without antialiasing."""

VIT_RENAMES = (
    (r"^(vit|dinov2|dinov2_with_registers|dinov3_vit)\.", ""),
    (r"^embeddings\.patch_embeddings\.(projection\.)?", "patch_embed.proj."),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.", ""),
    (r"^(encoder\.|model\.)?layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(attention\.)?([qkv])(uery|ey|alue|_proj)\.", r".attn.\2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in|mlp\.up_proj)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
)
DINOV3_RENAMES = ((r"\.ls(\d)\.gamma", r".gamma_\1"), (r"\.attn\.([qv])\.bias", r".attn.\1_bias"))
GATED_MLP_RENAMES = ((r"\.mlp\.fc1\.", ".mlp.fc1_x."), (r"\.mlp\.gate_proj\.", ".mlp.fc1_g."))
RESNET_RENAMES = (
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution\.", "conv1."),
    (r"^embedder\.embedder\.normalization\.", "bn1."),
    (r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"layer{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.convolution\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.normalization\.", lambda match: f".bn{int(match[1]) + 1}."),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
)
UNUSED_PREFIXES = ("mask_token", "pooler.", "classifier.")


def convert_config(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The timm architecture and the `timm_options` for the `fields` of a `transformers` config."""
    model_type = fields["model_type"]
    require(
        model_type in SUPPORTED_VALUES,
        f"model_type must be one of {', '.join(SUPPORTED_VALUES)}, got {model_type!r}. Use the model's timm name.",
    )
    supported_values = SUPPORTED_VALUES[model_type]
    if model_type == "dinov3_vit":
        supported_values = supported_values | {"hidden_act": "silu" if fields["use_gated_mlp"] else "gelu"}
    for key, expected in supported_values.items():
        actual = fields.get(key, expected)
        require(actual == expected, f"{key} must be {expected}, as in timm's model, got {actual}.")
    if model_type == "resnet":
        expansion = 4 if fields["layer_type"] == "bottleneck" else 1
        channel_counts = [width // expansion for width in fields["hidden_sizes"]]
        return RESNET_NAMES[fields["layer_type"]], {"layers": fields["depths"], "channels": channel_counts}

    options = {
        "img_size": fields["image_size"],
        "patch_size": fields["patch_size"],
        "embed_dim": fields["hidden_size"],
        "depth": fields["num_hidden_layers"],
        "num_heads": fields["num_attention_heads"],
    }
    size = VIT_SIZES.get(fields["hidden_size"], "small")
    if model_type == "vit":
        return f"vit_{size}_patch16_224", options
    size = "small" if size == "tiny" else size
    if model_type == "dinov3_vit":
        size = "small_plus" if fields["use_gated_mlp"] else size
        bias_suffix = "_qkvb" if fields["query_bias"] else ""
        return f"vit_{size}_patch16_dinov3{bias_suffix}", options | {"global_pool": "token"}
    size = "giant" if fields["use_swiglu_ffn"] else size
    return f"vit_{size}_patch14{'' if model_type == 'dinov2' else '_reg4'}_dinov2", options


def convert_weights(weights: dict[str, Tensor], fields: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of `model.safetensors` under timm's names."""
    model_type = fields["model_type"]
    renames: list[tuple[str, Any]] = list(RESNET_RENAMES if model_type == "resnet" else VIT_RENAMES)
    if model_type == "dinov3_vit":
        renames += DINOV3_RENAMES + (GATED_MLP_RENAMES if fields["use_gated_mlp"] else ())
    converted = {}
    for name, tensor in weights.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if not name.startswith(UNUSED_PREFIXES):
            converted[name] = tensor
    for name in [name for name in converted if ".attn.q." in name]:
        projections = [converted.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        converted[name.replace(".q.", ".qkv.")] = torch.cat(projections)
    if model_type == "dinov2_with_registers":  # timm's has no position for the class token.
        converted["cls_token"] = converted["cls_token"] + converted["pos_embed"][:, :1]
        converted["pos_embed"] = converted["pos_embed"][:, 1:]
    return converted
