"""Frozen teachers for feature distillation. They receive colour alone."""

import copy

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.data import Frame
from rgbd_ssl.encoders import Encoder, create_encoder
from rgbd_ssl.encoders.backbone_factory import create_timm_model, get_family
from rgbd_ssl.encoders.checkpoints import remove_source_prefix
from rgbd_ssl.encoders.loading import is_export
from rgbd_ssl.errors import require
from rgbd_ssl.files import is_hub_id
from rgbd_ssl.geometry.resize import fit_size_to_stride

ENCODER_FAMILIES = ("vision_transformer", "deit", "swin_transformer", "dla")
"""These timm families teach as an `Encoder`. The others need no separable stem."""


class Teacher:
    """A frozen `Encoder`. `short_side` is that of its input, in pixels."""

    def __init__(self, encoder: Encoder, short_side: int, has_pooled_map: bool = False) -> None:
        """With `has_pooled_map`, the pooled output is the final map's mean, so that both have one width."""
        self.has_pooled_map = has_pooled_map
        self.model: torch.nn.Module = encoder.eval().requires_grad_(False)
        self.encoder = encoder
        self.short_side = short_side

    def get_input_size(self, frame: Frame) -> tuple[int, int]:
        return fit_size_to_stride(frame.size, self.short_side, self.encoder.stride)

    def describe_settings(self) -> str:
        """What determines the features, besides the weights and the image."""
        config = self.encoder.config
        names = ("name", "timm_options", "colour_mean", "colour_std", "shift_last_stage", "antialias_positions")
        return str([config.dropout_placement, config.fusion, *(getattr(config, name) for name in names)])

    def __call__(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """The final map (B, C, h, w) and the pooled output (B, C) for (B, 3, H, W) uint8 colour."""
        features = self.encoder.encode(rgb, None)
        if self.has_pooled_map:
            return features.final, features.final.mean((2, 3))
        return features.final, features.pooled


class TimmTeacher(Teacher):
    """Any other timm model with a feature map."""

    def __init__(self, name: str, short_side: int) -> None:
        self.timm_model = create_timm_model(name, pretrained=True).eval().requires_grad_(False)
        self.model = self.timm_model
        require(
            hasattr(self.model, "forward_intermediates"),
            f"anchor.teacher {name} returns no feature map. Choose a timm model that has forward_intermediates.",
        )
        pretrained_config = self.timm_model.pretrained_cfg
        self.mean = torch.tensor(pretrained_config["mean"]).view(3, 1, 1)
        self.std = torch.tensor(pretrained_config["std"]).view(3, 1, 1)
        self.short_side = short_side
        is_dynamic = getattr(self.model, "dynamic_img_size", False) or not pretrained_config.get("fixed_input_size")
        self.fixed_size = None if is_dynamic else tuple(pretrained_config["input_size"][1:])
        self.stride = self.timm_model.feature_info[-1]["reduction"]

    def get_input_size(self, frame: Frame) -> tuple[int, int]:
        return self.fixed_size or fit_size_to_stride(frame.size, self.short_side, self.stride)

    def describe_settings(self) -> str:
        return str(self.timm_model.pretrained_cfg)

    def __call__(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        normalised = (rgb / 255 - self.mean.to(rgb.device)) / self.std.to(rgb.device)
        (final,) = self.timm_model.forward_intermediates(normalised, indices=1, norm=True, intermediates_only=True)
        return final, F.adaptive_avg_pool2d(final, 1).flatten(1)


def create_teacher(name: str | None, student: Encoder, short_side: int) -> Teacher:
    """`name` is anything that `create_encoder` takes, or another timm model; None freezes a copy of the student."""
    if name is None:
        return Teacher(copy.deepcopy(student), short_side)
    return load_teacher(name, short_side)


def load_teacher(name: str, short_side: int) -> Teacher:
    if is_export(name) or not timm.is_model(name) or (get_family(name) in ENCODER_FAMILIES and "distilled" not in name):
        encoder = create_encoder(name)
        return Teacher(encoder, short_side, has_pooled_map=encoder.head_hidden_size != encoder.num_features)
    return TimmTeacher(name, short_side)


def describe_teacher(name: str, teacher: Teacher) -> str:
    """For a model card: the timm name or the Hub id `name`, or for a local path the model that it derives from."""
    source = remove_source_prefix(name)
    if not is_export(name) or is_hub_id(source):
        return source.partition("@")[0]
    config = teacher.encoder.config
    return f"a model based on {config.base_model or config.name}"
