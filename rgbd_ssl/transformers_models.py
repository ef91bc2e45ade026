"""Import this module to load an encoder's export with `transformers.AutoModel`. No code comes from the export."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.encoders import Encoder, EncoderConfig, load_encoder
from rgbd_ssl.encoders.inputs import split_modalities
from rgbd_ssl.encoders.storage import TIMM_FIELDS
from rgbd_ssl.errors import InputError, import_extra, require
from rgbd_ssl.files import PathLike
from rgbd_ssl.serialisation.storage import CONFIG_FILE, WEIGHTS_FILE

transformers: Any = import_extra("transformers", "transformers")

DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
AUTO_MODEL_OPTIONS = ("_from_auto", "_commit_hash", "_from_pipeline", "adapter_kwargs", "trust_remote_code")
"""`AutoModel` adds these to every call. None applies to an export."""


class RgbdEncoderConfig(transformers.PreTrainedConfig):
    """Has the fields of the export's `config.json` as attributes, and the pooled output's `hidden_size`."""

    model_type = TIMM_FIELDS["architecture"]


class RgbdEncoderModel(transformers.PreTrainedModel):
    """An `Encoder` with the interface of transformers. `load_encoder` reads its weights, so loading is strict."""

    config_class = RgbdEncoderConfig
    base_model_prefix = "encoder"
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: RgbdEncoderConfig, encoder: Encoder | None = None) -> None:
        super().__init__(config)
        require(encoder is not None, "A config alone does not create an RGB-D encoder. Use AutoModel.from_pretrained.")
        assert encoder is not None
        self.encoder = encoder
        config.hidden_size = encoder.head_hidden_size
        self.post_init()

    def init_weights(self) -> None:
        """The encoder already has its weights."""

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        config: RgbdEncoderConfig | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: torch.device | str | int | None = None,
        **options: Any,
    ) -> "RgbdEncoderModel":
        """`source` is an export's directory or Hub id. `device_map` is one device, or "auto"."""
        legacy_dtype = options.pop("torch_dtype", None)
        for name, value in options.items():
            require(
                name in DOWNLOAD_OPTIONS + AUTO_MODEL_OPTIONS or value is None,
                f"An RGB-D encoder does not support {name}={value!r}. Leave it out.",
            )
        require(not isinstance(device_map, dict), f'device_map must be one device or "auto", got {device_map}.')
        download_options = {name: value for name, value in options.items() if name in DOWNLOAD_OPTIONS}
        transformers.utils.cached_file(source, WEIGHTS_FILE, **download_options)
        config_path = Path(transformers.utils.cached_file(source, CONFIG_FILE, **download_options))
        encoder = load_encoder(config_path.absolute().parent)
        stored_fields = asdict(encoder.config)
        for field in fields(EncoderConfig):
            value = getattr(config, field.name, stored_fields[field.name])
            require(
                value == stored_fields[field.name],
                f"{source} was saved with {field.name} = {stored_fields[field.name]}, which cannot change to {value}.",
            )
        model = cls(config or RgbdEncoderConfig(**stored_fields), encoder)
        dtype = dtype or legacy_dtype
        if dtype not in (None, "auto"):
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        if device_map is not None:
            model.to(get_default_device() if device_map == "auto" else device_map)
        return model.eval()

    def save_pretrained(self, save_directory: PathLike, is_main_process: bool = True, **_: Any) -> None:
        """Write an export, which both `AutoModel` and `load_encoder` read."""
        if is_main_process:
            self.encoder.save_pretrained(save_directory)

    def push_to_hub(self, repo_id: str, private: bool = True, token: str | None = None) -> str:
        """`Encoder.push_to_hub`. The inherited method would also upload the digests of the training frames."""
        return self.encoder.push_to_hub(repo_id, private, token)

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        self.encoder.set_grad_checkpointing(True)

    def gradient_checkpointing_disable(self) -> None:
        self.encoder.set_grad_checkpointing(False)

    def forward(
        self,
        pixel_values: Tensor | None = None,
        depth: Tensor | None = None,
        intrinsics: Tensor | None = None,
        keep: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """`pixel_values` is the encoder's `rgb`, or (B, 4, H, W) with metres as the last channel.

        Returns `last_hidden_state` (B, C, h, w), `pooler_output` (B, C) and the `hidden_states` of `feature_info`.
        """
        if pixel_values is not None and pixel_values.shape[-3:-2] == (4,):
            require(depth is None, "pixel_values has a fourth channel of depth, so depth must be None.")
            pixel_values, depth = split_modalities(pixel_values)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        levels = self.encoder.backbone.default_levels if output_hidden_states else ()
        features = self.encoder.encode(pixel_values, depth, intrinsics, keep, levels)
        output = transformers.modeling_outputs.BaseModelOutputWithPoolingAndNoAttention(
            last_hidden_state=features.final,
            pooler_output=features.pooled,
            hidden_states=tuple(features.intermediates) or None,
        )
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class TimmWrapperConfig(transformers.TimmWrapperConfig):
    """transformers reads every `config.json` that has a `pretrained_cfg` as timm's, so exports are diverted here.

    It has its base class's name, by which the auto classes look up the models of a config.
    """

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        if config_dict.get("architecture") != RgbdEncoderConfig.model_type:
            return transformers.TimmWrapperConfig.from_dict(config_dict, **options)
        if "format_version" not in config_dict:
            raise InputError("This config.json of an rgbd_encoder has no format_version. Restore it from the export.")
        return RgbdEncoderConfig.from_dict(config_dict | {"model_type": RgbdEncoderConfig.model_type}, **options)


transformers.AutoConfig.register(TimmWrapperConfig.model_type, TimmWrapperConfig, exist_ok=True)
transformers.AutoConfig.register(RgbdEncoderConfig.model_type, RgbdEncoderConfig, exist_ok=True)
transformers.AutoModel.register(RgbdEncoderConfig, RgbdEncoderModel, exist_ok=True)
