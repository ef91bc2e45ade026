"""The ViT fast paths against timm's own blocks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import create_inputs, create_tiny_encoder

from rgbd_ssl.encoders import backbones, vit_blocks


@pytest.mark.parametrize("has_static_shapes", [False, True])
@pytest.mark.parametrize("query_count", [None, 1])
def test_run_block_matches_timm_outputs_and_gradients_under_drop_path(query_count, has_static_shapes, monkeypatch):
    monkeypatch.setattr(vit_blocks, "prefers_static_shapes", lambda _device: has_static_shapes)
    block = create_tiny_encoder("dinov2", drop_path=0.5).backbone.model.blocks[-1].double().train()
    tokens = torch.randn(16, 70, 32, dtype=torch.float64, requires_grad=True)
    torch.manual_seed(3)
    scales = 2.0 * (torch.rand(2, 16) >= 0.5)[..., None, None]
    expected = tokens + scales[0] * block.ls1(block.attn(block.norm1(tokens)))
    expected = (expected + scales[1] * block.ls2(block.mlp(block.norm2(expected))))[:, :query_count]
    torch.manual_seed(3)
    actual = vit_blocks.run_block(block, tokens, query_count, is_compiled=False)
    torch.testing.assert_close(actual, expected)
    leaves = [tokens, *block.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(F.softplus(actual).sum(), leaves), torch.autograd.grad(F.softplus(expected).sum(), leaves)
    )


@pytest.mark.parametrize("kind", ["vit", "registers"])
@pytest.mark.parametrize("chunk_tokens", [30, 10_000])
@pytest.mark.parametrize("windows", [{}, {0: 3}])
def test_fast_backbone_matches_timm_blocks(kind, chunk_tokens, windows, monkeypatch):
    monkeypatch.setattr(backbones, "CPU_CHUNK_TOKENS", chunk_tokens)
    encoder = create_tiny_encoder(kind).double()
    encoder.backbone.window_sizes = windows
    rgb, depth = create_inputs(3)

    def compute_outputs_and_gradients():
        pooled = encoder(rgb, depth)
        features = encoder.encode(rgb, depth, levels=(0, 1))
        loss = sum(F.softplus(output).sum() for output in (pooled, features.final, *features.intermediates))
        return pooled, features, torch.autograd.grad(loss, list(encoder.parameters()))

    assert encoder.backbone.has_fast_path
    actual = compute_outputs_and_gradients()
    encoder.backbone.has_fast_path = False
    torch.testing.assert_close(actual, compute_outputs_and_gradients())
