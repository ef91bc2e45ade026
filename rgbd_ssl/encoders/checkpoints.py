"""Starting weights that timm or `transformers` saved, in a directory or on the Hub. Only safetensors files are read."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.encoders.config import TIMM_OPTIONS, Architecture
from rgbd_ssl.encoders.transformers_checkpoints import ALIASED_MODEL_TYPES, convert_config, convert_weights
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import PathLike, is_hub_id, read_json, read_text
from rgbd_ssl.serialisation.storage import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE

PREPROCESSOR_FILE = "preprocessor_config.json"
SOURCE_PREFIXES = ("local-dir:", "hf-hub:", "hf_hub:")
IGNORED_MODEL_ARGS = (
    *("dynamic_img_size", "dynamic_img_pad", "strict_img_size"),
    *("num_classes", "in_chans", "drop_rate", "drop_path_rate"),
)
"""The encoder sets these itself."""


@dataclass(frozen=True)
class Checkpoint:
    """Another library's model, in timm's terms."""

    source: str
    """The directory or the Hub id."""
    name: str
    """The timm architecture, with its tag if known."""
    timm_options: dict[str, Any]
    weights: dict[str, Tensor]
    colour_mean: list[float]
    colour_std: list[float]
    licence: str
    antialias_positions: bool = True

    @property
    def base_model(self) -> str:
        """For the model card, which must not show a local path."""
        return self.source.partition("@")[0] if is_hub_id(self.source) else self.name


def remove_source_prefix(name: str) -> str:
    """timm's spellings of a directory or a Hub id, as the plain one."""
    return next((name.removeprefix(prefix) for prefix in SOURCE_PREFIXES if name.startswith(prefix)), name)


def is_checkpoint(source: str, cache_dir: PathLike | None = None) -> bool:
    """Whether the directory or Hub id `source` has a config of timm or `transformers`, and not of an export."""
    try:
        fields = read_json(_locate_file(source, CONFIG_FILE, cache_dir))
    except (InputError, OSError):
        return False  # Loading it as an export reports the error.
    if not isinstance(fields, dict) or "format_version" in fields:
        return False
    return bool(fields.keys() & {"architecture", "model_type"}) and "rgbd_" not in str(fields.get("architecture"))


def read_checkpoint(source: str, cache_dir: PathLike | None = None) -> Checkpoint:
    fields = read_json(_locate_file(source, CONFIG_FILE, cache_dir))
    read_config = _read_timm_config if "architecture" in fields else _read_transformers_config
    try:
        checkpoint = read_config(source, fields, cache_dir)
        Architecture(checkpoint.name, timm_options=checkpoint.timm_options)  # Validates them.
        statistics = (checkpoint.colour_mean, checkpoint.colour_std)
        require(
            all(len(values) == 3 for values in statistics) and min(checkpoint.colour_std) > 0,
            f"the colour mean and std must have 3 values, with a std above 0, got {statistics}.",
        )
        weights = load_file(_locate_file(source, WEIGHTS_FILE, cache_dir))
        return replace(checkpoint, weights=weights if "architecture" in fields else convert_weights(weights, fields))
    except InputError as error:
        raise InputError(f"Cannot start from {source}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot start from {source}: its config or weights are incomplete or damaged "
            f"({type(error).__name__}: {get_first_line(error)}). Save it again."
        ) from error


def _read_timm_config(source: str, fields: dict[str, Any], cache_dir: PathLike | None) -> Checkpoint:
    """Without weights. timm's older configs have the fields of `pretrained_cfg` at the top level."""
    pretrained_cfg = fields.get("pretrained_cfg", fields)
    name = fields["architecture"]
    require(timm.is_model(name) and ":" not in name, f"{name} is not a model of timm {timm.__version__}.")
    options = {key: value for key, value in (fields.get("model_args") or {}).items() if key not in IGNORED_MODEL_ARGS}
    unsupported = sorted(options.keys() - set(TIMM_OPTIONS))
    require(not unsupported, f"model_args may have {', '.join(TIMM_OPTIONS)}, got {', '.join(unsupported)}.")
    tagged_name = f"{name}.{pretrained_cfg.get('tag')}"
    name = tagged_name if tagged_name in timm.list_pretrained(f"{name}.*") else name
    registered_cfg = timm.get_pretrained_cfg(name)
    size = list(pretrained_cfg.get("input_size", ()))[1:]
    if pretrained_cfg.get("fixed_input_size") and registered_cfg and size != list(registered_cfg.input_size[1:]):
        options = {"img_size": size} | options
    mean, std = ([float(value) for value in pretrained_cfg[key]] for key in ("mean", "std"))
    licence = pretrained_cfg.get("license") or _read_licence(source, cache_dir)
    return Checkpoint(source, name, options, {}, mean, std, str(licence))


def _read_transformers_config(source: str, fields: dict[str, Any], cache_dir: PathLike | None) -> Checkpoint:
    """Without weights. DINO and ResNet always use ImageNet's colour statistics, but ViTs differ."""
    name, options = convert_config(fields)
    mean, std = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    try:
        preprocessor_path = _locate_file(source, PREPROCESSOR_FILE, cache_dir)
    except InputError as error:
        require(fields["model_type"] != "vit", f"{error} It states the colour mean and std: save the image processor.")
        logger.warning(f"Assuming ImageNet's colour mean and std for {source}: {error}")
    else:
        preprocessor = read_json(preprocessor_path)
        is_normalised = preprocessor.get("do_normalize", True)
        mean, std = (preprocessor["image_mean"], preprocessor["image_std"]) if is_normalised else ((0,) * 3, (1,) * 3)
    licence = _read_licence(source, cache_dir)
    is_antialiased = fields["model_type"] not in ALIASED_MODEL_TYPES
    return Checkpoint(source, name, options, {}, list(map(float, mean)), list(map(float, std)), licence, is_antialiased)


def _read_licence(source: str, cache_dir: PathLike | None) -> str:
    """From the model card's front matter; "other" if it states none."""
    from huggingface_hub import ModelCard
    from yaml import YAMLError

    with suppress(ValueError, TypeError, YAMLError):
        card = ModelCard(read_text(_locate_file(source, CARD_FILE, cache_dir)), ignore_metadata_errors=True)
        if isinstance(licence := card.data.get("license"), str):
            return licence
    return "other"


def _locate_file(source: str, filename: str, cache_dir: PathLike | None) -> Path:
    if not is_hub_id(source):
        path = Path(source).expanduser() / filename
        remedy = " Save the weights as one safetensors file; pickles are not read." if filename == WEIGHTS_FILE else ""
        require(path.is_file(), f"{path} is missing.{remedy}")
        return path
    from huggingface_hub import hf_hub_download

    repo_id, _, revision = source.partition("@")
    cache_path = Path(cache_dir) if cache_dir else None
    try:
        return Path(hf_hub_download(repo_id, filename, revision=revision or None, cache_dir=cache_path))
    except Exception as error:  # Network and Hub errors have no common base class.
        raise InputError(f"{filename} did not load from the Hub: {get_first_line(error)}") from error
