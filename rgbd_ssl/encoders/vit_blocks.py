"""A fast path for timm's ViT block that skips unused computation, and window attention."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from rgbd_ssl.devices.cpu_kernels import apply_linear_after, compute_attention
from rgbd_ssl.devices.selection import prefers_static_shapes


def supports_fast_path(block: Any) -> bool:
    """Whether `run_block` computes the same as the block's own `forward`."""
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.mlp) is Mlp
        and getattr(block.attn, "gate", None) is None
        and isinstance(block.attn.norm, nn.Identity)
        and isinstance(block.mlp.norm, nn.Identity)
    )


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def compute_window_length(length: int, window_size: int) -> int:
    """The length of the fewest equal windows of at most `window_size` patches that cover `length` patches."""
    return divide_rounding_up(length, divide_rounding_up(length, window_size))


def run_block(block: Any, tokens: Tensor, query_count: int | None, is_compiled: bool) -> Tensor:
    """The block's output for (B, N, C) `tokens`: (B, N, C), or (B, query_count, C) for the first tokens alone."""
    drop_probability = getattr(block.drop_path1, "drop_prob", 0.0) if block.training else 0.0
    branch_scales = None
    if drop_probability:
        keep_probability = 1 - drop_probability
        # (2, B): stochastic depth of the attention branch and of the MLP branch.
        keep_mask = torch.rand(2, len(tokens), device=tokens.device) >= drop_probability
        # A GPU and a compiled graph need static shapes; a CPU gains by skipping the dropped samples.
        is_static = prefers_static_shapes(tokens.device) or torch.compiler.is_compiling()
        if not is_static and keep_mask.any(1).all():
            scale = 1 / keep_probability
            tokens = _add_residual(tokens, keep_mask[0], lambda kept: _run_attention(block, kept, query_count), scale)
            return _add_residual(tokens, keep_mask[1], lambda kept: _run_mlp(block, kept), scale)
        branch_scales = keep_mask[..., None, None] / keep_probability
    run_dense = _compile_dense_block() if is_compiled and block.training else _run_dense_block
    return run_dense(block, tokens, query_count, branch_scales)


def run_in_windows(block: Callable[[Tensor], Tensor], tokens: Tensor, grid: Sequence[int], window_size: int) -> Tensor:
    """ViTDet's window attention on (B, prefix + h * w, C) `tokens`, where `grid` is (h, w).

    Windows span at most `window_size` patches per axis. Each gets a copy of the prefix (class and register) tokens,
    and the copies are averaged afterwards.
    """
    height, width = grid
    row_count = divide_rounding_up(height, window_size)
    column_count = divide_rounding_up(width, window_size)
    window_height = compute_window_length(height, window_size)
    window_width = compute_window_length(width, window_size)
    prefix_count = tokens.shape[1] - height * width

    prefix, patches = tokens.split([prefix_count, height * width], dim=1)
    padding = (0, 0, 0, column_count * window_width - width, 0, row_count * window_height - height)
    patches = F.pad(patches.unflatten(1, grid), padding)
    windows = patches.unflatten(2, (column_count, window_width)).unflatten(1, (row_count, window_height))
    windows = windows.transpose(2, 3).flatten(3, 4)  # (B, rows, columns, patches per window, C)

    output = block(torch.cat([prefix.repeat_interleave(row_count * column_count, 0), windows.flatten(0, 2)], dim=1))

    output = output.unflatten(0, (len(tokens), row_count, column_count))
    prefix, windows = output.split([prefix_count, window_height * window_width], dim=3)
    patches = windows.unflatten(3, (window_height, window_width)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    patches = patches[:, :height, :width]
    return torch.cat([prefix.mean((1, 2)), patches.flatten(1, 2)], dim=1)


def _add_residual(tokens: Tensor, keep_mask: Tensor, branch: Callable[[Tensor], Tensor], scale: float) -> Tensor:
    """`tokens + scale * branch(tokens)`, running `branch` only on the samples in the (B,) `keep_mask`."""
    indices = keep_mask.nonzero()[:, 0]
    keeps_all = len(indices) == len(tokens)
    update = branch(tokens if keeps_all else tokens.index_select(0, indices)).to(tokens.dtype)
    shortcut = tokens[:, : update.shape[1]]
    return shortcut.add(update, alpha=scale) if keeps_all else shortcut.index_add(0, indices, update, alpha=scale)


def _run_dense_block(block: Any, tokens: Tensor, query_count: int | None, branch_scales: Tensor | None) -> Tensor:
    """Runs every sample. The (2, B, 1, 1) `branch_scales` are 0 where a branch is dropped."""
    shortcut = tokens[:, :query_count] if query_count else tokens
    update = _run_attention(block, tokens, query_count)
    tokens = shortcut + update if branch_scales is None else torch.addcmul(shortcut, update, branch_scales[0])
    update = _run_mlp(block, tokens)
    return tokens + update if branch_scales is None else torch.addcmul(tokens, update, branch_scales[1])


@cache
def _compile_dense_block() -> Callable[..., Tensor]:
    return torch.compile(_run_dense_block, dynamic=False)


def _run_attention(block: Any, tokens: Tensor, query_count: int | None) -> Tensor:
    attention = block.attn
    qkv = apply_linear_after(block.norm1, attention.qkv, tokens).unflatten(-1, (3, attention.num_heads, -1))
    query, key, value = (projection.transpose(1, 2) for projection in qkv.unbind(2))
    if query_count:
        query = query[:, :, :query_count]
    attended = compute_attention(attention.q_norm(query), attention.k_norm(key), value)
    return block.ls1(apply_linear_after(attention.norm, attention.proj, attended.transpose(1, 2).flatten(2)))


def _run_mlp(block: Any, tokens: Tensor) -> Tensor:
    hidden = apply_linear_after(block.norm2, block.mlp.fc1, tokens)
    return block.ls2(apply_linear_after(block.mlp.act, block.mlp.fc2, hidden))
