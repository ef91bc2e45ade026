"""Loading Hugging Face SegFormer checkpoints into MiT encoders."""

import re
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn

from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import is_hub_id
from rgbd_ssl.segmentation.networks.segformer import Mit

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
KEY_SUBSTITUTIONS = {
    r"^(segformer\.)?encoder\.": "",
    r"^patch_embeddings\.(\d)": r"stages.\1.downsample",
    r"^layer_norm\.(\d)": r"stages.\1.norm",
    r"^block\.(\d)": r"stages.\1.blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.self": "attn",
    r"\.query\.": ".q.",
    r"layer_norm_?": "norm",
    r"dense(\d)": r"fc\1",
    r"dwconv\.dwconv": "dwconv",
}


def load_segformer_weights(network: nn.Module, source: str) -> None:
    """Load `source` into every MiT in `network`. TokenFusion's per-modality norms get the same weights."""
    weights = _convert_checkpoint(_read_checkpoint(source))
    checkpoint_shapes = {key: tensor.shape for key, tensor in weights.items()}
    for mit in (module for module in network.modules() if isinstance(module, Mit)):
        state = mit.state_dict()
        checkpoint_keys = {name: re.sub(r"(norm\d?)\.[01]\.", r"\1.", name) for name in state}
        expected_shapes = {key: state[name].shape for name, key in checkpoint_keys.items()}
        require(
            checkpoint_shapes == expected_shapes,
            f"start.mit {source} holds no SegFormer encoder of this size. b0 needs mit-b0, and so on.",
        )
        mit.load_state_dict({name: weights[key] for name, key in checkpoint_keys.items()})


def _read_checkpoint(source: str) -> dict[str, Tensor]:
    try:
        directory = Path(source).expanduser()
        if is_hub_id(source):
            repo_id, _, revision = source.partition("@")
            for name in WEIGHT_FILES:
                if not (directory / WEIGHT_FILES[0]).is_file():
                    directory = Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=name))
        path = next((directory / name for name in WEIGHT_FILES if (directory / name).is_file()), None)
        if path:
            return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Network, Hub and decoding errors share no base class.
        raise InputError(f"Cannot read SegFormer weights from start.mit {source}: {get_first_line(error)}") from error
    raise InputError(f"start.mit {source} has no {' or '.join(WEIGHT_FILES)}. Pass a SegFormer's directory or Hub id.")


def _convert_checkpoint(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keep the encoder's tensors under timm's names, with the key and value projections concatenated."""
    converted = {}
    for name, tensor in weights.items():
        for pattern, replacement in KEY_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith("stages."):
            converted[name] = tensor
    for key_name in [name for name in converted if ".key." in name]:
        value_name = key_name.replace(".key.", ".value.")
        if value_name in converted:
            fused = torch.cat([converted.pop(key_name), converted.pop(value_name)])
            converted[key_name.replace(".key.", ".kv.")] = fused
    return converted
