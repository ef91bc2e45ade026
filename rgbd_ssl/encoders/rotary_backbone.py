"""timm's `Eva` class: ViTs with rotary position embeddings (RoPE), such as DINOv3 and EVA-02."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rgbd_ssl.compat import embed_positions
from rgbd_ssl.encoders.backbones import Backbone, Features, VitBackbone
from rgbd_ssl.encoders.symbolic_rope import use_symbolic_rope
from rgbd_ssl.encoders.vit_blocks import compute_window_length, run_in_windows


class RotaryVitBackbone(VitBackbone):
    """A `VitBackbone`, so that it gets a ViT's pyramid, LoRA, window attention and default sizes."""

    def compile_blocks(self) -> None:
        Backbone.compile_blocks(self)

    def resample_position_embedding(self, grid: tuple[int, int]) -> None:
        model = self.model
        if model.pos_embed is not None:
            model.pos_embed = nn.Parameter(self._resample_positions(grid))
            model.patch_embed.grid_size = grid

    def forward(self, embedded: Tensor, levels: Sequence[int] = (), pooled_only: bool = False) -> Features:
        model = self.model
        grid = embedded.shape[1:3]

        def reshape_to_map(tokens: Tensor) -> Tensor:
            return tokens[:, model.num_prefix_tokens :].unflatten(1, grid).permute(0, 3, 1, 2)

        tokens, rope = self._embed_positions(embedded)
        tokens = model.norm_pre(tokens)
        intermediates = {}
        for index, block in enumerate(model.blocks):
            block_rope = rope[index] if getattr(model, "rope_mixed", False) else rope
            forward_block: Callable[..., Tensor] = block
            if model.grad_checkpointing:
                forward_block = partial(checkpoint, block, use_reentrant=False)
            if window_size := self.window_sizes.get(index):
                forward_block = partial(forward_block, rope=_crop_rope(block_rope, grid, window_size))
                tokens = run_in_windows(forward_block, tokens, grid, window_size)
            else:
                tokens = forward_block(tokens, rope=block_rope)
            if index in levels:
                intermediates[index] = reshape_to_map(tokens)
        tokens = model.norm(tokens)
        pooled = model.forward_head(tokens, pre_logits=True)
        return Features(pooled, reshape_to_map(tokens), [intermediates[level] for level in levels])

    def _embed_positions(self, embedded: Tensor) -> Any:
        """The (B, N, C) tokens, and the (..., h · w, D) rotary embedding or None."""
        return embed_positions(use_symbolic_rope(self.model, embedded.shape[1:3]), embedded.contiguous())


def _crop_rope(rope: Tensor | None, grid: Sequence[int], window_size: int) -> Tensor | None:
    """The first window's part of the (..., h · w, D) `rope`. It is relative, so it serves every window."""
    if rope is None:
        return None
    height, width = (compute_window_length(length, window_size) for length in grid)
    return rope.unflatten(-2, grid)[..., :height, :width, :].flatten(-3, -2)
