import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from rgbd_ssl.devices.gradients import clip_gradients


def create_parameters():
    """Gradient norms of about 0.003, 3 and 60, one non-contiguous gradient, and a parameter without a gradient."""
    generator = torch.Generator().manual_seed(0)
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in ((7,), (3, 4), (2, 3, 2, 3), (5,))]
    parameters[0].grad = 1e-3 * torch.randn(7, generator=generator)
    parameters[1].grad = torch.randn(4, 3, generator=generator).T
    parameters[2].grad = 10 * torch.randn(2, 3, 2, 3, generator=generator)
    return parameters


def get_gradients(parameters):
    return [parameter.grad for parameter in parameters]


@pytest.mark.parametrize("max_norm", [0.5, 1000.0])
def test_global_clipping_matches_torch(max_norm):
    actual = create_parameters()
    expected = create_parameters()
    torch.testing.assert_close(clip_gradients(actual, max_norm, per_tensor=False), clip_grad_norm_(expected, max_norm))
    torch.testing.assert_close(get_gradients(actual), get_gradients(expected), atol=0, rtol=1e-5)


@pytest.mark.parametrize("max_norm", [0.5, 10.0, 1000.0])
def test_per_tensor_clipping_matches_torch_on_each_tensor(max_norm):
    actual = create_parameters()
    expected = create_parameters()
    expected_norms = torch.stack([clip_grad_norm_(parameter, max_norm) for parameter in expected])
    torch.testing.assert_close(clip_gradients(actual, max_norm, per_tensor=True), expected_norms.norm())
    torch.testing.assert_close(get_gradients(actual), get_gradients(expected), atol=0, rtol=1e-5)


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.0])
def test_disabled_clipping_returns_norm_and_preserves_gradients(max_norm, per_tensor):
    actual = create_parameters()
    expected_norm = clip_grad_norm_(create_parameters(), 1.0)
    torch.testing.assert_close(clip_gradients(actual, max_norm, per_tensor), expected_norm)
    torch.testing.assert_close(get_gradients(actual), get_gradients(create_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_non_finite_gradient_gives_non_finite_norm(value, per_tensor):
    parameters = create_parameters()
    parameters[0].grad[0] = value
    assert not clip_gradients(parameters, 1.0, per_tensor).isfinite()
