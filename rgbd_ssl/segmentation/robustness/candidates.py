"""The models under test: a `Segmenter`, or any function from colour and depth to logits."""

import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from rgbd_ssl.data.classes import Classes
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.encoders.dropout import INPUTS, select_modalities
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.evaluation.inference import stack_frames
from rgbd_ssl.evaluation.upsampling import upsample_argmax
from rgbd_ssl.segmentation.segmenter import Segmenter, load_segmenter
from rgbd_ssl.training.run_directory import CONFIG_FILE

LogitsFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps (B, 3, H, W) colour in [0, 1] and (B, 1, H, W) metres to (B, classes, h, w) logits. A missing modality is 0."""
REMAINING_INPUTS = {None: "both", "colour": "depth", "depth": "colour"}
"""By missing modality."""


@dataclass
class Candidate:
    name: str
    """Candidates with equal `name` and `trained_on` are repeats of one model."""
    model: Segmenter | LogitsFunction
    inputs: str = "both"
    """The modalities that the model reads: colour, depth or both."""
    trained_on: str = ""
    """The name of a scene set, for the train × test matrices."""
    cache_key: str | None = None
    """Identifies a function's code and weights, so that its results are cached. It must change when they do."""

    def __post_init__(self) -> None:
        require(self.inputs in INPUTS, f"{self.name}'s inputs must be one of {', '.join(INPUTS)}, got {self.inputs!r}.")
        if isinstance(self.model, Segmenter):
            require(
                self.inputs == self.model.config.inputs,
                f"{self.name} is a segmenter whose inputs are {self.model.config.inputs}, not {self.inputs}. "
                "--colour-only, --depth-only and inputs= describe functions only.",
            )

    @property
    def lineage(self) -> tuple[str, str]:
        """The initial weights and the architecture, which select the single-modality baselines."""
        if not isinstance(self.model, Segmenter):
            return "callable", ""
        if self.model.encoder is None:
            return "", self.model.config.model
        encoder_config = self.model.encoder.config
        return encoder_config.base_model or "", f"{self.model.config.model} {encoder_config.name}"

    @torch.no_grad()
    def compute_logits(self, frames: Sequence[Frame], missing_modality: str | None) -> Tensor:
        """(B, classes, h, w) logits of `frames`, which have one size."""
        model = self.model
        if isinstance(model, Segmenter):
            rgb, depth, intrinsics = stack_frames(frames, model.device, model.get_field_of_view_deg())
            inputs = REMAINING_INPUTS[missing_modality]
            return model.compute_coarse_logits(*select_modalities(inputs, rgb, depth), intrinsics)
        parameters = model.parameters() if isinstance(model, torch.nn.Module) else iter(())
        device = next(parameters, torch.zeros(0)).device
        rgb, depth, _ = stack_frames(frames, device)
        logits = torch.as_tensor(model((rgb / 255).contiguous(), depth))
        if logits.ndim != 4 or len(logits) != len(frames):
            raise InputError(
                f"{self.name} must return logits of the shape (B, classes, h, w) with B = {len(frames)}, "
                f"got {tuple(logits.shape)}."
            )
        return logits

    def predict_classes(self, logits: Tensor, size: Sequence[int], classes: Classes) -> Tensor:
        """Class indices of `size` from (C, h, w) `logits`. A channel without a class maps to the class count."""
        channel_indices = upsample_argmax(logits, size).cpu()
        class_count = len(classes.values)
        if len(logits) == class_count:
            return channel_indices
        if len(logits) != max(classes.values) + 1:
            raise InputError(
                f"{self.name} returns {len(logits)} channels. Return one for each of the {class_count} classes, "
                f"or one for each label value from 0 to {max(classes.values)}."
            )
        class_by_channel = torch.full((len(logits),), class_count, dtype=torch.int16)
        class_by_channel[classes.values] = torch.arange(class_count, dtype=torch.int16)
        return class_by_channel[channel_indices.long()]


def as_candidate(
    name: str,
    model: Segmenter | LogitsFunction,
    inputs: str = "both",
    trained_on: str = "",
    cache_key: str | None = None,
) -> Candidate:
    """`inputs` describes a function; a segmenter's are in its config. A function is cached only with `cache_key`."""
    if isinstance(model, torch.nn.Module):
        model.eval()
    if isinstance(model, Segmenter) and inputs == "both":
        inputs = model.config.inputs
    return Candidate(name, model, inputs, trained_on, cache_key)


def load_candidates(
    entries: Sequence[str], colour_only: Sequence[str] = (), depth_only: Sequence[str] = ()
) -> list[Candidate]:
    """Each of `entries` is SOURCE, NAME=SOURCE or NAME@SET=SOURCE. `colour_only` and `depth_only` hold names."""
    candidates = list(map(_load_candidate, entries))
    inputs_by_name = dict.fromkeys(colour_only, "colour") | dict.fromkeys(depth_only, "depth")
    for name in set(colour_only) & set(depth_only):
        raise InputError(f"{name} is given to both --colour-only and --depth-only. Remove it from one of them.")
    for name in inputs_by_name.keys() - {candidate.name for candidate in candidates}:
        raise InputError(
            f"--{inputs_by_name[name]}-only is {name!r}, but no model has that name. Use --model {name}=SOURCE."
        )
    return [replace(candidate, inputs=inputs_by_name.get(candidate.name, candidate.inputs)) for candidate in candidates]


def _load_candidate(entry: str) -> Candidate:
    label = ""
    source = entry
    if not Path(entry).exists() and "=" in entry:
        label, _, source = entry.partition("=")
    name, _, trained_on = label.partition("@")
    return as_candidate(name or _derive_name(Path(source)), _load_model(source), trained_on=trained_on)


def _derive_name(source: Path) -> str:
    """Every run calls its export "segmenter", so that takes the run's name."""
    is_run_export = source.name == "segmenter" and (source.parent / CONFIG_FILE).is_file()
    return source.absolute().parent.name if is_run_export else source.name


def _load_model(source: str) -> Segmenter | LogitsFunction:
    """`source` is a segmenter's directory or Hub id, FILE.py:FUNCTION or MODULE:FUNCTION."""
    match = re.fullmatch(r"(.+\.py|[\w.]+):(\w+)", source)
    if not match or Path(source).exists():
        return load_segmenter(source).to(get_default_device())
    module, function_name = match.groups()
    is_file = module.endswith(".py")
    sys.path.append(str(Path(module).parent.resolve()) if is_file else os.getcwd())
    try:
        function = runpy.run_path(module).get(function_name) if is_file else pkgutil.resolve_name(source)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot import --model {source}: {get_first_line(error)}. Use FILE.py:FUNCTION.") from error
    if not callable(function):
        raise InputError(f"{module} has no function {function_name}. Check --model {source}.")
    return function
