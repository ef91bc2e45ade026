"""The parameter groups that timm's optimiser factory asks a model for, taken from the timm backbone."""

import re
from collections.abc import Callable
from typing import Any

from timm.models import group_parameters
from torch import nn

BACKBONE_PREFIXES = ("backbone.model.", "depth_backbone.model.")
HEAD_NAME = "_"
"""A parameter name that no backbone's matcher knows, which timm therefore assigns to the classifier's layer."""


class _ParameterNames(nn.Module):
    """Presents `names` to `group_parameters`, which reads only the names."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def named_parameters(self, *_: Any, **__: Any) -> Any:
        return ((name, None) for name in self.names)


def create_group_matcher(timm_model: Any, coarse: bool, prefix: str = "") -> Callable[[str], int]:
    """Maps a parameter name to its layer index, for an encoder whose names start with `prefix`.

    Both backbones have the layers of `timm_model`. The depth embedding is in the first layer, with the colour
    embedding, and every parameter outside the encoder is in the classifier's.
    """
    names = [name for name, _ in timm_model.named_parameters()]
    matcher = timm_model.group_matcher(coarse=coarse)
    layer_indices = group_parameters(_ParameterNames([*names, HEAD_NAME]), matcher, reverse=True)
    backbone_pattern = re.compile("|".join(f"^{re.escape(prefix + name)}" for name in BACKBONE_PREFIXES))

    def get_layer_index(name: str) -> int:
        if name.startswith(f"{prefix}depth_embedding."):
            return 0
        timm_name, match_count = backbone_pattern.subn("", name)
        return layer_indices[timm_name if match_count and timm_name in layer_indices else HEAD_NAME]

    return get_layer_index


def list_undecayed_names(timm_model: Any, prefix: str = "") -> set[str]:
    """The `no_weight_decay` names or patterns of `timm_model`, in both backbones of an encoder under `prefix`."""
    names = timm_model.no_weight_decay() if hasattr(timm_model, "no_weight_decay") else ()
    return {f"{prefix}{backbone_prefix}{name}" for backbone_prefix in BACKBONE_PREFIXES for name in names}
