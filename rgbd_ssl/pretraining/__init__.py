"""A pretraining run: data, training, evaluation and export."""

from typing import TYPE_CHECKING

from rgbd_ssl.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rgbd_ssl.pretraining.data import open_pretraining_data
    from rgbd_ssl.pretraining.run import configure_method, create_batches, export_encoder, fit_method, pretrain
    from rgbd_ssl.pretraining.settings import PretrainSettings, resolve_settings

__all__ = [
    "PretrainSettings",
    "configure_method",
    "create_batches",
    "export_encoder",
    "fit_method",
    "open_pretraining_data",
    "pretrain",
    "resolve_settings",
]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "data": ("open_pretraining_data",),
        "run": ("configure_method", "create_batches", "export_encoder", "fit_method", "pretrain"),
        "settings": ("PretrainSettings", "resolve_settings"),
    },
)
