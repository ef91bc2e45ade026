"""Encoders for colour, depth or both, on timm's backbones."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.encoders.config import EncoderConfig, EncoderSettings
    from rgbd_ssl.encoders.dropout import DropoutMix
    from rgbd_ssl.encoders.encoder import Encoder
    from rgbd_ssl.encoders.loading import create_encoder, load_encoder, resolve_encoder_settings

__all__ = [
    "DropoutMix",
    "Encoder",
    "EncoderConfig",
    "EncoderSettings",
    "create_encoder",
    "load_encoder",
    "resolve_encoder_settings",
]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "config": ("EncoderConfig", "EncoderSettings"),
        "dropout": ("DropoutMix",),
        "encoder": ("Encoder",),
        "loading": ("create_encoder", "load_encoder", "resolve_encoder_settings"),
    },
)
