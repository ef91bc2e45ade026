"""Linear layers and attention that are faster or use less memory on a CPU. Other devices get torch's operators."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rgbd_ssl.compat import has_hooks

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD implements SSE4a.
MIN_RECOMPUTED_ROWS = 512
"""From this many tokens in a batch, a linear layer recomputes its input in the backward pass."""
MIN_CONVOLVED_WEIGHTS = 2**16
"""From this many weights, a linear layer runs as a 1×1 convolution."""
MAX_UNFUSED_TOKENS = 1024
"""Up to this many keys, bf16 attention uses plain matrix products."""
MIN_CONVOLVED_TOKENS = 512
"""From this many queries, float32 attention at inference runs as 1×1 convolutions."""
QUERY_CHUNK_SIZE = 1600
DILATION = (2, 2)
"""It has no effect on a 1×1 kernel, but makes torch dispatch to oneDNN even with one thread."""


def apply_linear_after(pre_layer: nn.Module, linear: Any, inputs: Tensor) -> Tensor:
    """`linear(pre_layer(inputs))` for (B, N, C) `inputs`. `pre_layer` is a norm, an activation or the identity."""
    if not _is_eager_cpu(inputs) or type(linear) is not nn.Linear or has_hooks(linear):
        return linear(pre_layer(inputs))
    if inputs.shape[:2].numel() >= MIN_RECOMPUTED_ROWS:
        return RecomputedLinear.apply(pre_layer, inputs, linear.weight, linear.bias, *pre_layer.parameters())
    return _compute_linear(pre_layer(inputs), linear.weight, linear.bias)


class WideLinear(nn.Linear):
    """An `nn.Linear` that runs as a 1×1 convolution where that is faster."""

    def forward(self, inputs: Tensor) -> Tensor:
        if _is_eager_cpu(inputs) and _should_convolve(self.weight):
            return _compute_linear(inputs, self.weight, self.bias)
        return super().forward(inputs)


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Scaled dot-product attention on (B, heads, N, C) tensors."""
    scale = query.shape[3] ** -0.5
    if value.is_cpu and value.dtype == torch.bfloat16 and key.shape[2] <= MAX_UNFUSED_TOKENS:
        # In bf16, a CPU trains four times faster on matrix products than on the fused kernel.
        return ((query * scale) @ key.mT).softmax(3) @ value
    is_float32_inference = _is_eager_cpu(value) and value.dtype == torch.float32 and not torch.is_grad_enabled()
    if not (is_float32_inference and HAS_AVX512 and IS_AMD and query.shape[2] >= MIN_CONVOLVED_TOKENS):
        return F.scaled_dot_product_attention(query, key, value)
    output = torch.empty_like(query)
    for index in itertools.product(*map(range, query.shape[:2])):  # (sample, head)
        scaled_keys = key[index] * scale
        transposed_values = value[index].T.contiguous()
        chunks = zip(query[index].split(QUERY_CHUNK_SIZE), output[index].split(QUERY_CHUNK_SIZE), strict=True)
        for query_chunk, output_chunk in chunks:
            output_chunk.copy_(_convolve_rows(_convolve_rows(query_chunk, scaled_keys).softmax(1), transposed_values))
    return output


class RecomputedLinear(torch.autograd.Function):
    """Recomputes `pre_layer` in the backward pass instead of saving its output, which is 40% of a block's memory."""

    @staticmethod
    def forward(
        ctx: Any, pre_layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None, *_parameters: Tensor
    ) -> Tensor:
        """`_parameters` are those of `pre_layer`, passed so that autograd accepts their gradients."""
        ctx.pre_layer = pre_layer
        ctx.save_for_backward(inputs, weight)
        return _compute_linear(pre_layer(inputs), weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        leaves = [inputs.detach().requires_grad_(), *ctx.pre_layer.parameters()]
        with torch.enable_grad():
            hidden = ctx.pre_layer(leaves[0])
        grad_hidden, grad_weight = _compute_linear_gradients(grad_output, hidden, weight, ctx.needs_input_grad[2])
        gradients = iter(torch.autograd.grad(hidden, [leaf for leaf in leaves if leaf.requires_grad], grad_hidden))
        grad_inputs, *grad_parameters = (next(gradients) if leaf.requires_grad else None for leaf in leaves)
        grad_bias = grad_output.flatten(0, -2).sum(0) if ctx.needs_input_grad[3] else None
        return None, grad_inputs, grad_weight, grad_bias, *grad_parameters


def _is_eager_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def _should_convolve(weight: Tensor) -> bool:
    """Matrix products use MKL, which leaves AVX-512 unused on AMD. Convolutions use oneDNN, twice as fast there."""
    return HAS_AVX512 and weight.numel() >= MIN_CONVOLVED_WEIGHTS and weight.dtype == torch.float32


def _reshape_to_image(rows: Tensor) -> Tensor:
    """(..., C) to a channels-last (1, C, N, 1)."""
    return rows.reshape(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)


def _reshape_to_rows(image: Tensor, reference: Tensor) -> Tensor:
    """(1, C, N, 1) to (..., C), with the leading dimensions of `reference`."""
    return image.permute(0, 2, 3, 1).reshape(*reference.shape[:-1], -1)


def _convolve_rows(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` as a 1×1 convolution."""
    image = F.conv2d(_reshape_to_image(inputs), weight[..., None, None], bias, dilation=DILATION)
    return _reshape_to_rows(image, inputs)


def _compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _should_convolve(weight) and inputs.numel():
        return _convolve_rows(inputs, weight, bias)
    # With more outputs than inputs, MKL is up to 1.6× faster on a column-major copy of the weight.
    if weight.shape[0] > weight.shape[1] and inputs.shape[:2].numel() >= MIN_RECOMPUTED_ROWS:
        weight = weight.T.contiguous().T
    return F.linear(inputs, weight, bias)


def _compute_linear_gradients(
    grad_output: Tensor, inputs: Tensor, weight: Tensor, is_trained: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `inputs` and, if `is_trained`, of `weight`."""
    if not _should_convolve(weight):
        return grad_output @ weight, grad_output.flatten(0, -2).T @ inputs.flatten(0, -2) if is_trained else None
    grad_image, grad_weight, _ = torch.ops.aten.convolution_backward(
        _reshape_to_image(grad_output),
        _reshape_to_image(inputs),
        weight[..., None, None],
        None,
        stride=(1, 1),
        padding=(0, 0),
        dilation=DILATION,
        transposed=False,
        output_padding=(0, 0),
        groups=1,
        output_mask=(True, is_trained, False),
    )
    return _reshape_to_rows(grad_image, inputs), grad_weight.flatten(1) if is_trained else None
