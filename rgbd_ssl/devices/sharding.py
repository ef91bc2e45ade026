"""FSDP: transformer blocks whose parameters, gradients and optimiser state are divided among the processes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # A DTensor. Importing that class takes half a second.


def get_local_shard(tensor: Any) -> Tensor:
    """The part that this process stores; all of a plain tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_tensor(tensor: Any) -> Tensor:
    """A plain tensor. For a sharded one, every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def copy_like(value: Tensor, template: Any) -> Tensor:
    """`value` with the memory layout of `template`, or with its sharding."""
    if is_sharded(template):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value, template.device_mesh, template.placements, src_data_rank=None)
    return torch.empty_like(template, dtype=value.dtype, device=value.device).copy_(value)


class BlockSharding:
    """Replaces the `blocks` of each of `models` with sharded copies. All other parameters stay replicated.

    Without models it does nothing.
    """

    def __init__(self, models: Sequence[Any], device: torch.device) -> None:
        self.models = models
        self.plain_blocks = [model.blocks for model in models]
        if not models:
            return
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for model, plain_blocks in zip(models, self.plain_blocks, strict=True):
            model.blocks = copy.deepcopy(plain_blocks)
            for block in model.blocks:
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
            plain_blocks.to("meta")

    def average_replicated_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """FSDP has averaged the blocks' gradients during the backward pass."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        gradients = [gradient for gradient in gradients if not is_sharded(gradient)]
        total = torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
        dist.all_reduce(total)
        for gradient, mean in zip(gradients, total.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))

    def allow_plain_scalars(self) -> AbstractContextManager[Any]:
        """A fused optimiser passes its step count and skip flag beside the sharded tensors."""
        if not self.models:
            return nullcontext()
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    def restore_blocks(self) -> None:
        """Give each model plain blocks with the current weights. Every process must call this."""
        for model, plain_blocks in zip(self.models, self.plain_blocks, strict=True):
            weights = {name: gather_tensor(tensor) for name, tensor in model.blocks.state_dict().items()}
            plain_blocks.load_state_dict(weights, assign=True)
            model.blocks = plain_blocks.train(model.blocks.training)

    @contextmanager
    def use_plain_blocks(self) -> Iterator[None]:
        """Inside, a process may run the models without the others."""
        sharded_blocks = [model.blocks for model in self.models]
        self.restore_blocks()
        yield
        for model, blocks in zip(self.models, sharded_blocks, strict=True):
            model.blocks.to("meta")
            model.blocks = blocks
