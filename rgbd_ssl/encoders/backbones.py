"""The interface that splits a timm model into its input embedding and the rest, and its ViT, Swin and DLA versions."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rgbd_ssl.compat import embed_positions, has_hooks, override_attributes
from rgbd_ssl.devices.selection import uses_cpu_kernels
from rgbd_ssl.encoders.symbolic_shifts import run_with_tensor_shifts
from rgbd_ssl.encoders.vit_blocks import divide_rounding_up, run_block, run_in_windows, supports_fast_path

CPU_CHUNK_TOKENS = 1600
"""On a CPU, a ViT splits the batch into chunks of about this many tokens, so that activations stay in the cache."""
FINAL_MODULES = ("norm", "fc_norm", "attn_pool")
"""The attributes of a timm model that run after its last block."""
BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class Features(NamedTuple):
    pooled: Tensor  # (B, C)
    final: Tensor  # (B, C, h, w); may be empty with `pooled_only`
    intermediates: list[Tensor]  # (B, C, h, w) each, before the final norm


class Backbone(nn.Module, ABC):
    """A timm model whose `forward` starts from an embedding. A level is an index into its `feature_info`."""

    embedding_name = "patch_embed"
    first_convolution_name = "proj"
    """Within the embedding."""
    channels_last = True
    """Whether embeddings are (B, h, w, C) and not (B, C, h, w)."""
    size_divisor: int
    """The input height and width are padded to a multiple of this."""
    freezes_trained_batch_norm = False
    """The default of `is_batch_norm_frozen` for trained weights."""
    is_batch_norm_frozen = False
    """Whether batch norms use their stored statistics in training mode too. Takes effect at the next `train()`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.levels: list[dict[str, Any]] = [dict(level) for level in model.feature_info]
        level_count = len(self.levels)
        self.is_isotropic = len({level["reduction"] for level in self.levels}) == 1
        """Whether all levels have one stride, as in a ViT."""
        self.default_levels = list(range(level_count))[-4:]
        if self.is_isotropic:
            self.default_levels = sorted({max(0, level_count * quarter // 4 - 1) for quarter in (1, 2, 3, 4)})
        self.num_features: int = self.levels[-1]["num_chs"]
        """The width of the final feature map."""
        self.head_hidden_size = self.num_features
        """The width of the pooled output."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_batch_norm_frozen:
            for module in self.modules():
                if isinstance(module, BATCH_NORM_CLASSES):
                    module.training = False
        return self

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_submodule(self.embedding_name)

    def create_embedding(self, channel_count: int, copy_filters: bool) -> nn.Module:
        """A copy of the colour embedding, norm included, for `channel_count` input channels.

        With `copy_filters`, the first three channels get the colour filters and the others zeros.
        """
        embedding = copy.deepcopy(self.embedding)
        source: Any = embedding.get_submodule(self.first_convolution_name)
        has_bias = source.bias is not None
        convolution = nn.Conv2d(
            channel_count, source.out_channels, source.kernel_size, source.stride, source.padding, bias=has_bias
        )
        if copy_filters:
            filters = torch.cat([source.weight, torch.zeros_like(convolution.weight[:, 3:])], dim=1)
            convolution.load_state_dict(source.state_dict() | {"weight": filters})
        embedding.set_submodule(self.first_convolution_name, convolution)
        return embedding

    def _use_channels_last_weights(self) -> None:
        """Convolutions are faster in this memory layout, and pass it on to their outputs."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_blocks(self) -> None:
        """Regional compilation: the repeated blocks compile in seconds, the whole model in minutes."""
        for block in self.get_blocks():
            block.compile()

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.model.set_grad_checkpointing(enable)

    def measure_weight_scale(self) -> float | None:
        """The typical size of a weight, if the default learning rate should follow it."""
        return None

    def get_input_parameters(self) -> list[nn.Parameter]:
        """The parameters before the first block."""
        return [*self.embedding.parameters(), *self.model.parameters(recurse=False)]

    def find_unused_names(self, levels: Sequence[int]) -> list[str]:
        """The names, within `model`, of the parameters that the feature maps at `levels` do not depend on."""
        later_modules = [*(info["module"] for info in self.levels[max(levels) + 1 :]), *FINAL_MODULES]
        prefixes = tuple(f"{name}." for name in later_modules)
        return [name for name, _ in self.model.named_parameters() if name.startswith(prefixes)]

    @abstractmethod
    def get_blocks(self) -> list[nn.Module]:
        """From input to output, the order of layer-wise learning rate decay."""

    @abstractmethod
    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        """`embedded` is an embedding's output. `levels` selects the intermediate feature maps."""


class VitBackbone(Backbone):
    antialiases_positions = True
    """Whether resampling the position embedding is antialiased, as in timm."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.size_divisor = model.patch_embed.patch_size[0]
        self.has_fast_path = all(map(supports_fast_path, model.blocks))
        self.is_compiled = False
        self.window_sizes: dict[int, int] = {}
        """Window size in patches by block index. The other blocks use global attention."""

    def compile_blocks(self) -> None:
        self.is_compiled = True

    def resample_position_embedding(self, grid: tuple[int, int]) -> None:
        """Permanently resample it to the (h, w) patch `grid`; ONNX has no equivalent antialiased resize."""
        self.model.pos_embed = nn.Parameter(self._resample_positions(grid))
        self.model.dynamic_img_size = False

    def _resample_positions(self, grid: Sequence[int]) -> Tensor:
        model = self.model
        prefix_count = 0 if model.no_embed_class else model.num_prefix_tokens
        return resample_abs_pos_embed(
            model.pos_embed, grid, model.patch_embed.grid_size, prefix_count, antialias=self.antialiases_positions
        )

    def get_blocks(self) -> list[nn.Module]:
        return list(self.model.blocks)

    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        model = self.model
        grid = embedded.shape[1:3]

        def reshape_to_map(tokens: Tensor) -> Tensor:
            return tokens[:, model.num_prefix_tokens :].unflatten(1, grid).permute(0, 3, 1, 2)

        if model.dynamic_img_size and not self.antialiases_positions:
            model = override_attributes(model, {"pos_embed": self._resample_positions(grid), "dynamic_img_size": False})
        embedded = embedded.contiguous() if model.dynamic_img_size else embedded.flatten(1, 2)
        tokens = model.norm_pre(embed_positions(model, embedded))
        # The pooled output needs only the class token from the last block.
        last_query_count = 1 if pooled_only and model.global_pool == "token" else None
        # A hook expects the module's own forward, once, on the whole batch.
        is_hooked = has_hooks(model.blocks) or has_hooks(model.norm)
        is_fast = self.has_fast_path and not model.grad_checkpointing and not is_hooked
        is_eager_cpu = uses_cpu_kernels(tokens.device) and not torch.compiler.is_compiling()
        if is_fast and is_eager_cpu and tokens.shape[:2].numel() > CPU_CHUNK_TOKENS:
            chunks = tokens.chunk(divide_rounding_up(tokens.shape[:2].numel(), CPU_CHUNK_TOKENS))
            chunk_outputs = [self._run_blocks(chunk, grid, levels, last_query_count, is_fast) for chunk in chunks]
            tokens, *intermediates = (torch.cat(outputs) for outputs in zip(*chunk_outputs, strict=True))
        else:
            tokens, *intermediates = self._run_blocks(tokens, grid, levels, last_query_count, is_fast)
        final = tokens[:0] if pooled_only else reshape_to_map(tokens)
        return Features(model.forward_head(tokens, pre_logits=True), final, list(map(reshape_to_map, intermediates)))

    def _run_blocks(
        self, tokens: Tensor, grid: Sequence[int], levels: Sequence[int], last_query_count: int | None, is_fast: bool
    ) -> list[Tensor]:
        """The normalised final tokens, then the tokens after each block in `levels`."""
        blocks = self.model.blocks
        intermediates = {}
        for index, block in enumerate(blocks):
            forward_block: Callable[[Tensor], Tensor] = block
            if is_fast:
                query_count = last_query_count if index == len(blocks) - 1 else None
                forward_block = partial(run_block, block, query_count=query_count, is_compiled=self.is_compiled)
            elif self.model.grad_checkpointing:
                forward_block = partial(checkpoint, block, use_reentrant=False)
            if index in self.window_sizes:
                tokens = run_in_windows(forward_block, tokens, grid, self.window_sizes[index])
            else:
                tokens = forward_block(tokens)
            if index in levels:
                intermediates[index] = tokens
        return [self.model.norm(tokens), *(intermediates[level] for level in levels)]


class SwinBackbone(Backbone):
    """Swin and SwinV2."""

    shifts_last_stage = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.size_divisor = model.patch_embed.patch_size[0]

    def get_blocks(self) -> list[nn.Module]:
        return [block for stage in self.model.layers for block in (stage.downsample, *stage.blocks)]

    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        feature_maps = []
        for stage in self.model.layers:
            embedded = (_restore_window_shifts(stage, embedded) if self.shifts_last_stage else stage)(embedded)
            feature_maps.append(embedded.permute(0, 3, 1, 2))
        final = self.model.norm(embedded).permute(0, 3, 1, 2)
        return Features(final.mean((2, 3)), final, [feature_maps[level] for level in levels])


def _restore_window_shifts(stage: Any, stage_input: Tensor) -> Any:
    """`stage`, shifting its windows along each axis on which its map exceeds one window.

    timm decides that once, for the `img_size` that it was built with, where the last stage is a single window.
    """
    factor = 1 if isinstance(stage.downsample, nn.Identity) else 2
    overrides: dict[str, Any] = {}
    for index, block in enumerate(stage.blocks):
        if any(block.target_shift_size) and not all(block.shift_size):
            if any(isinstance(length, torch.SymInt) for length in stage_input.shape[1:3]):
                overrides[f"blocks.{index}.forward"] = partial(run_with_tensor_shifts, block)
                continue
            axes = zip(block.shift_size, block.window_size, stage_input.shape[1:3], strict=True)
            shifts = tuple(shift or (window // 2 if length > factor * window else 0) for shift, window, length in axes)
            overrides[f"blocks.{index}.shift_size"] = shifts
    return override_attributes(stage, overrides) if overrides else stage


class DlaBackbone(Backbone):
    embedding_name = "base_layer"
    first_convolution_name = "0"
    channels_last = False
    size_divisor = 32
    grad_checkpointing = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._use_channels_last_weights()

    def set_grad_checkpointing(self, enable: bool) -> None:
        self.grad_checkpointing = enable  # timm's DLA does not implement it.

    def get_blocks(self) -> list[nn.Module]:
        return [getattr(self.model, level["module"]) for level in self.levels]

    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        feature_maps = []
        for block in self.get_blocks():
            embedded = run_checkpointed(block, block, embedded) if self.grad_checkpointing else block(embedded)
            feature_maps.append(embedded)
        return Features(embedded.mean((2, 3)), embedded, [feature_maps[level] for level in levels])


def run_checkpointed(block: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
    """Gradient checkpointing of `forward`, whose recomputation leaves the batch norm statistics of `block` alone."""
    if torch.compiler.is_compiling():  # A compiled graph applies each buffer update once.
        return checkpoint(forward, *arguments, use_reentrant=False)
    return checkpoint(
        forward, *arguments, use_reentrant=False, context_fn=lambda: (nullcontext(), _TemporaryBuffers(block))
    )


class _TemporaryBuffers:
    """Replaces the buffers of `block` with copies. Reusable, as every backward pass through a graph enters it."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.originals: list[tuple[nn.Module, str, Tensor]] = []

    def __enter__(self) -> None:
        self.originals = [
            (module, name, buffer)
            for module in self.block.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in self.originals:
            setattr(module, name, buffer.clone())

    def __exit__(self, *exception_info: object) -> None:
        for module, name, buffer in self.originals:
            setattr(module, name, buffer)
