"""Each CPU kernel against the torch operator that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rgbd_ssl.devices import cpu_kernels


def compute_output_and_gradients(output, leaves):
    return output, torch.autograd.grad(F.softplus(output).sum(), leaves)


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("token_count", [7, 300])
def test_linear_outputs_and_gradients_match_torch(has_avx512, token_count, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "HAS_AVX512", has_avx512)
    norm = nn.LayerNorm(200)
    linear = nn.Linear(200, 400)
    wide_linear = cpu_kernels.WideLinear(400, 200)
    inputs = torch.randn(2, token_count, 200, requires_grad=True)
    actual = wide_linear(cpu_kernels.apply_linear_after(norm, linear, inputs).flatten(0, 1))
    expected = F.linear(linear(norm(inputs)).flatten(0, 1), wide_linear.weight, wide_linear.bias)
    leaves = [inputs, *norm.parameters(), *linear.parameters(), *wide_linear.parameters()]
    torch.testing.assert_close(
        compute_output_and_gradients(actual, leaves),
        compute_output_and_gradients(expected, leaves),
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize("has_avx512", [False, True])
def test_frozen_linear_computes_only_the_input_gradient(has_avx512, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "HAS_AVX512", has_avx512)
    linear = nn.Linear(200, 400).requires_grad_(False)
    inputs = torch.randn(2, 300, 200, requires_grad=True)
    output = cpu_kernels.apply_linear_after(nn.Identity(), linear, inputs)
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    assert counter.get_total_flops() == 2 * 600 * 200 * 400
    torch.testing.assert_close(inputs.grad, linear.weight.sum(0).expand_as(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pre_layer_type", ["identity", "activation", "frozen_norm"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_recomputed_linear_matches_torch_without_trainable_pre_layer(pre_layer_type, has_bias):
    pre_layers = {"identity": nn.Identity(), "activation": nn.GELU(), "frozen_norm": nn.LayerNorm(8)}
    pre_layer = pre_layers[pre_layer_type].requires_grad_(False).double()
    linear = nn.Linear(8, 16, bias=has_bias).double()
    inputs = torch.randn(1, cpu_kernels.MIN_RECOMPUTED_ROWS, 8, dtype=torch.float64, requires_grad=True)
    actual = cpu_kernels.apply_linear_after(pre_layer, linear, inputs)
    assert actual.grad_fn.name() == "RecomputedLinearBackward"
    leaves = [inputs, *linear.parameters()]
    torch.testing.assert_close(
        compute_output_and_gradients(actual, leaves), compute_output_and_gradients(linear(pre_layer(inputs)), leaves)
    )


def test_hooked_linear_runs_its_own_forward():
    linear = nn.Linear(8, 16)
    linear.register_forward_hook(lambda _module, _arguments, output: torch.zeros_like(output))
    inputs = torch.randn(1, cpu_kernels.MIN_RECOMPUTED_ROWS, 8)
    assert not cpu_kernels.apply_linear_after(nn.Identity(), linear, inputs).any()


@pytest.mark.parametrize("query_count", [512, 1700])
@torch.no_grad()
def test_convolved_attention_matches_torch(query_count, monkeypatch):
    query, key, value = (torch.randn(2, count, 3, 16).transpose(1, 2) for count in (query_count, 530, 530))
    expected = F.scaled_dot_product_attention(query, key, value)
    monkeypatch.setattr(cpu_kernels, "HAS_AVX512", True)
    monkeypatch.setattr(cpu_kernels, "IS_AMD", True)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    torch.testing.assert_close(cpu_kernels.compute_attention(query, key, value), expected)


def test_unfused_bf16_attention_matches_torch(monkeypatch):
    leaves = [torch.randn(2, 3, 40, 16).bfloat16().requires_grad_() for _ in range(3)]
    reference = F.scaled_dot_product_attention(*(leaf.float() for leaf in leaves))
    expected = compute_output_and_gradients(reference, leaves)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    actual = compute_output_and_gradients(cpu_kernels.compute_attention(*leaves).float(), leaves)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)
