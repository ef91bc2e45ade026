"""Continuing from a trained segmenter or detector (`start.model`), whose classes may differ from the data's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from rgbd_ssl.config.fields import list_settings, replace_values
from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.class_lists import normalise_class_name
from rgbd_ssl.encoders.config import ARCHITECTURE_OPTIONS
from rgbd_ssl.encoders.loading import create_empty_encoder, restore_model
from rgbd_ssl.errors import require
from rgbd_ssl.finetuning.settings import FineTuneSettings
from rgbd_ssl.modules.downstream import DownstreamModel
from rgbd_ssl.serialisation.storage import CONFIG_FILE, locate_export, read_stored_config
from rgbd_ssl.training.inputs_record import hash_weights

PER_CLASS_FIELDS = ("class_names", "label_values", "category_ids")
"""The config fields that need one element per class."""


def load_starting_model[Model: DownstreamModel](settings: FineTuneSettings, model_class: type[Model]) -> Model | None:
    """`start.model`, with the run's stochastic depth; None if that setting is unset."""
    if settings.start.model is None:
        return None
    stored = read_stored_config(locate_export(settings.start.model) / CONFIG_FILE, model_class.kind)
    model = model_class.create_empty(stored.fields, stored.path)
    if model.encoder and settings.encoder.drop_path:
        with torch.device("meta"):
            model = model_class(create_empty_encoder(model.encoder.config, settings.encoder.drop_path), model.config)
    model = restore_model(model, stored)
    if model.trained_frames is None:
        logger.warning(
            f"{settings.start.model} has no record of its training frames, so they cannot be excluded from the "
            "scores. Check that the validation frames are not among them."
        )
    return model


def adopt_architecture[Settings: FineTuneSettings](
    settings: Settings,
    start: DownstreamModel,
    overridable_names: Collection[str],
    other_values: Mapping[str, Any],
) -> Settings:
    """A copy in which the architecture settings that have their default take the values of `start`.

    Any other value must equal the stored one, unless its dotted name is in `overridable_names`. `other_values` add
    to or replace the stored values, by dotted name.
    """
    section = getattr(settings, start.kind)
    stored_values = {f"{start.kind}.{field.name}": getattr(start.config, field.name) for field in fields(section)}
    stored_values |= {"inputs": start.config.inputs, **other_values}
    if start.encoder:
        encoder_names = ("name", *ARCHITECTURE_OPTIONS)
        stored_values |= {f"encoder.{name}": getattr(start.encoder.config, name) for name in encoder_names}
    current_settings = list_settings(settings)
    default_settings = list_settings(type(settings)())
    adopted_values = {}
    for name, stored_value in stored_values.items():
        value = current_settings[name].value
        if isinstance(value, tuple):  # JSON stores tuples as lists.
            stored_value = tuple(stored_value)
        if value == default_settings[name].value:
            adopted_values[name] = stored_value
        elif name not in overridable_names:
            require(
                value == stored_value,
                f"{name} is {value}, but start.model {settings.start.model} has {stored_value}. Leave it out.",
            )
    # A value that was set to its default cannot be told from an unset one, so every replaced value is reported.
    replacements = [
        f"{name} {value} (not {current_settings[name].value})"
        for name, value in adopted_values.items()
        if current_settings[name].value not in (None, value)
    ]
    if replacements:
        logger.info(f"Using the values of start.model, even if set to the default: {', '.join(replacements)}.")
    settings = replace_values(settings, adopted_values)
    inputs = settings.effective_dropout.get_inputs()
    require(
        inputs == start.config.inputs,
        f"dropout selects the inputs {inputs}, but start.model {settings.start.model} was trained on "
        f"{start.config.inputs}. Change dropout.",
    )
    return settings


def describe_starting_model(start: DownstreamModel) -> dict[str, str]:
    """`InputsRecord` metadata, because the weights at `start.model` can change while the run is stopped."""
    return {"starting model's weights": hash_weights(start)}


def match_classes(class_names: Sequence[str], stored_names: Sequence[str]) -> dict[int, int]:
    """For each index into `class_names` that has one, the index of the stored class of that name, ignoring case."""
    if list(class_names) == list(stored_names):
        return {index: index for index in range(len(class_names))}
    stored_keys = [normalise_class_name(name).casefold() for name in stored_names]
    stored_indices = {}
    for index, name in enumerate(class_names):
        key = normalise_class_name(name).casefold()
        match_count = stored_keys.count(key)
        require(
            match_count <= 1,
            f"start.model has {match_count} classes named {name!r}, and classes are matched by name. "
            "Keep its class list unchanged, or rename that class in the data.",
        )
        if match_count:
            stored_indices[index] = stored_keys.index(key)
    return stored_indices


def transfer_weights(start: DownstreamModel, model: DownstreamModel) -> None:
    """Copy the weights of `start` into `model`. The rows of new classes keep their initial values."""
    class_names = model.config.class_names
    stored_names = start.config.class_names
    stored_indices = match_classes(class_names, stored_names)
    weights = start.state_dict()
    initial_weights = model.state_dict()
    for name, row_count in _count_rows_per_class(start).items():
        stored_rows = weights[name]
        rows = initial_weights[name].clone()
        class_rows = rows.split(row_count)
        stored_class_rows = stored_rows.split(row_count)
        for index, stored_index in stored_indices.items():
            class_rows[index].copy_(stored_class_rows[stored_index])
        # Rows after the last class are a detector's background.
        rows[row_count * len(class_names) :] = stored_rows[row_count * len(stored_names) :]
        weights[name] = rows
    model.load_state_dict(weights)

    new_names = [name for index, name in enumerate(class_names) if index not in stored_indices]
    removed_names = [name for index, name in enumerate(stored_names) if index not in stored_indices.values()]
    logger.info(
        f"Continuing from a trained {start.kind}: {len(stored_indices)} classes keep their weights. "
        f"New: {', '.join(new_names) or 'none'}. Removed: {', '.join(removed_names) or 'none'}."
    )


def _count_rows_per_class(model: DownstreamModel) -> dict[str, int]:
    """For each tensor that depends on the classes, how many rows one more class adds to it."""
    config = model.config
    extended_fields = {name: [*values, values[-1]] for name, values in vars(config).items() if name in PER_CLASS_FIELDS}
    with torch.device("meta"):
        extended_weights = type(model)(model.encoder, replace(config, **extended_fields)).state_dict()
    return {
        name: len(extended_weights[name]) - len(tensor)
        for name, tensor in model.state_dict().items()
        if extended_weights[name].shape != tensor.shape
    }
