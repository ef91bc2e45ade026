"""Every private library API that rgbd-ssl uses. `tests/test_compat.py` checks each against the installed version."""

from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as module_internals


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` or one of its submodules runs a forward or backward hook."""
    return bool(
        module_internals._global_forward_hooks
        or module_internals._global_forward_pre_hooks
        or module_internals._global_backward_hooks
        or module_internals._global_backward_pre_hooks
    ) or _has_own_hooks(module)


def _has_own_hooks(module: nn.Module) -> bool:
    """Recursive, because torch.compile cannot call `modules()` on a module that the traced code created."""
    has_any = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(has_any) or any(_has_own_hooks(child) for child in module._modules.values() if child is not None)


def copy_module(
    module: nn.Module, map_child: Callable[[nn.Module], nn.Module], map_parameter: Callable[[Tensor], Tensor]
) -> Any:
    """A shallow copy of `module` with mapped children and parameters. The parameters may become plain tensors."""
    children = {name: None if child is None else map_child(child) for name, child in module._modules.items()}
    parameters = {name: None if value is None else map_parameter(value) for name, value in module._parameters.items()}
    return _copy_with_attributes(module, {"_modules": children, "_parameters": parameters})


def _copy_with_attributes(module: nn.Module, attributes: dict[str, Any]) -> Any:
    copied = object.__new__(type(module))  # torch.compile cannot trace copy.copy.
    # A compiled call is bound to the original.
    copied.__dict__.update(dict(module.__dict__) | {"_compiled_call_impl": None} | attributes)
    return copied


def override_attributes(module: nn.Module, overrides: dict[str, Any]) -> Any:
    """A shallow copy of `module` with `overrides`, by dotted name. Only the submodules on their paths are copied."""
    attributes: dict[str, Any] = {"_modules": dict(module._modules)}
    nested: dict[str, dict[str, Any]] = {}
    for path, value in overrides.items():
        name, _, remainder = path.partition(".")
        if remainder:
            nested.setdefault(name, {})[remainder] = value
        elif name in module._modules:
            attributes["_modules"][name] = value
        else:
            attributes[name] = value
    for name, child_overrides in nested.items():
        attributes["_modules"][name] = override_attributes(module.get_submodule(name), child_overrides)
    return _copy_with_attributes(module, attributes)


def is_fake_tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def compute_each_norm(tensors: Sequence[Tensor]) -> Tensor:
    """(N,) L2 norms, in one kernel launch per dtype."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def multiply_each_(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """Multiply `tensors[i]` by `factors[i]` in place."""
    torch._foreach_mul_(list(tensors), factors.unbind())


def multiply_all_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply every tensor by the scalar `factor` in place."""
    torch._foreach_mul_(list(tensors), factor)


def interpolate_each_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """`tensors[i].lerp_(ends[i], weight)`, in one kernel launch per dtype."""
    torch._foreach_lerp_(list(tensors), list(ends), weight)


def set_skip_flag(optimiser: torch.optim.Optimizer, found_inf: Tensor) -> None:
    """Make a fused optimiser skip its step on the device while `found_inf` is 1, as GradScaler does."""
    vars(optimiser).update(found_inf=found_inf, grad_scale=None)


def get_worker_sentinels(loader_iterator: Any) -> list[int]:
    """Handles of a DataLoader iterator's workers, for `multiprocessing.connection.wait`."""
    return [worker.sentinel for worker in loader_iterator._workers]


def stop_workers(loader_iterator: Any) -> None:
    loader_iterator._shutdown_workers()


def reset_accelerator_state() -> None:
    """Let the next `Accelerator` of this process choose its own precision."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def embed_positions(vision_transformer: Any, patches: Tensor) -> Tensor:
    """(B, N, C) tokens of timm's ViT: its prefix tokens, then the (B, h, w, C) `patches` with their positions."""
    return vision_transformer._pos_embed(patches)


def get_table_fingerprint(table: Any) -> str:
    """Changes whenever the content of a `datasets.Dataset` does."""
    return table._fingerprint


def open_dataset_file(url: str) -> IO[bytes]:
    """Open a URL of a streamed `datasets` row, with the user's Hub credentials."""
    from datasets.utils.file_utils import xopen

    return xopen(url, "rb")
