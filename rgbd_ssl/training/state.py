"""The training checkpoint: model and optimiser state in one safetensors file that is replaced atomically."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from rgbd_ssl.devices.sharding import copy_like, gather_tensor, is_sharded
from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.files import write_tensors
from rgbd_ssl.formats.migrations import migrate_state_name, migrate_state_weights
from rgbd_ssl.formats.versions import STATE_VERSION, parse_version

STATE_FILE = "state.safetensors"


def collect_state(task: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """With sharded parameters, every process must call this."""
    tensors = {f"model/{name}": tensor for name, tensor in task.state_dict().items()}
    for name, parameter in task.named_parameters():
        tensors |= {f"optimiser/{name}/{key}": value for key, value in optimiser.state.get(parameter, {}).items()}
    return {name: gather_tensor(tensor).cpu() if is_sharded(tensor) else tensor for name, tensor in tensors.items()}


def save_state(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, Any]) -> None:
    write_tensors(path, tensors, {"rgbd_ssl": json.dumps(metadata | {"format_version": STATE_VERSION})})


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{path} is damaged or from another script ({get_first_line(error)}). Delete it to start this run again."
        ) from error


def read_state_metadata(path: Path) -> dict[str, Any]:
    """The saved metadata, and the stored "format_version". No tensor is read."""
    with _report_damage(path), safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["rgbd_ssl"])
        return metadata | {"format_version": parse_version(metadata["format_version"], STATE_VERSION, path)}


def load_state(
    path: Path, task: nn.Module, optimiser: torch.optim.Optimizer, frames_digest: str | None = None
) -> dict[str, Any]:
    """Restore `task` and `optimiser`, and return the metadata. A `frames_digest` must equal the saved one."""
    metadata = read_state_metadata(path)
    require(
        frames_digest is None or metadata.get("frames") == frames_digest,
        f"Frames were added or removed since {path} was saved. Restore them, or choose another --output.",
    )
    optimised_parameters = (parameter for group in optimiser.param_groups for parameter in group["params"])
    parameter_indices = {parameter: index for index, parameter in enumerate(optimised_parameters)}
    parameters = dict(task.named_parameters())
    weights: dict[str, torch.Tensor] = {}
    optimiser_state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    with _report_damage(path):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                section, name, *state_names = key.split("/")
                name = migrate_state_name(name, metadata["format_version"])
                if section == "model":
                    weights[name] = file.get_tensor(key)
                else:
                    parameter = parameters[name]
                    value = file.get_tensor(key)
                    # A fused optimiser assumes that a moment has the memory layout of its parameter.
                    value = copy_like(value, parameter if value.shape == parameter.shape else value)
                    optimiser_state[parameter_indices[parameter]][state_names[0]] = value
        weights = migrate_state_weights(weights, metadata["format_version"])
        sharded_names = [name for name, parameter in parameters.items() if is_sharded(parameter)]
        task.load_state_dict(weights | {name: copy_like(weights[name], parameters[name]) for name in sharded_names})
    optimiser.load_state_dict({"state": optimiser_state, "param_groups": optimiser.state_dict()["param_groups"]})
    return metadata
