"""Forward hooks and gradient checkpointing on every block of every backbone family."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import create_inputs, create_tiny_encoder
from torch import nn

from rgbd_ssl.encoders import backbones
from rgbd_ssl.modules.lora import DepthLora

BATCH_SIZE = 3
VARIANTS = {
    "vit": ("vit", {}),
    "dinov2": ("dinov2", {}),
    "swin": ("swin", {}),
    "dla": ("dla", {}),
    "late_separate": ("vit", {"fusion": "late_separate"}),
    "late_shared": ("vit", {"fusion": "late_shared"}),
    "lora": ("dinov2", {}),
}


class VariantModel(nn.Module):
    """An encoder, called through its LoRA view in the "lora" variant."""

    def __init__(self, variant, **options):
        super().__init__()
        kind, variant_options = VARIANTS[variant]
        self.encoder = create_tiny_encoder(kind, **variant_options, **options)
        self.lora = None
        if variant == "lora":
            self.lora = DepthLora(self.encoder, rank=2)
            for up in self.lora.up:
                nn.init.normal_(up)

    def forward(self, rgb, depth):
        encoder = self.encoder if self.lora is None else self.lora(self.encoder)
        return encoder(rgb, depth)

    def list_blocks(self):
        encoder_backbones = filter(None, (self.encoder.backbone, self.encoder.depth_backbone))
        return [block for backbone in encoder_backbones for block in backbone.get_blocks()]

    def get_inner_layer(self):
        """The last linear layer of the last block; DLA has convolutions instead."""
        return [module for module in self.list_blocks()[-1].modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]


def record_outputs(module):
    outputs = []
    module.register_forward_hook(lambda _module, _arguments, output: outputs.append(output))
    return outputs


def run_training_step(model, inputs):
    """The gradients by name, and the number of activation values saved for the backward pass."""
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    activation_sizes = []

    def record_size(tensor):
        if tensor.untyped_storage().data_ptr() not in parameter_addresses:
            activation_sizes.append(tensor.numel())
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        loss = F.softplus(model(*inputs)).sum()
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return gradients, sum(activation_sizes)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("target", ["blocks", "inner_layer"])
@pytest.mark.parametrize("chunk_tokens", [20, 10_000])
def test_forward_hook_runs_once_per_pass_on_the_whole_batch(variant, target, chunk_tokens, monkeypatch):
    monkeypatch.setattr(backbones, "CPU_CHUNK_TOKENS", chunk_tokens)
    model = VariantModel(variant)
    inputs = create_inputs(BATCH_SIZE)
    expected = model(*inputs)
    modules = model.list_blocks() if target == "blocks" else [model.get_inner_layer()]
    outputs_by_module = [record_outputs(module) for module in modules]
    torch.testing.assert_close(model(*inputs), expected, atol=1e-4, rtol=1e-4)
    pass_count = 2 if variant == "late_shared" else 1  # One backbone runs on each modality.
    for outputs in outputs_by_module:
        assert [len(output) for output in outputs] == [BATCH_SIZE] * pass_count


def test_forward_hook_on_the_final_norm_sees_every_token(monkeypatch):
    monkeypatch.setattr(backbones, "CPU_CHUNK_TOKENS", 20)
    encoder = create_tiny_encoder()
    outputs = record_outputs(encoder.backbone.model.norm)
    encoder(*create_inputs(BATCH_SIZE, 32, 32))
    assert [output.shape for output in outputs] == [(BATCH_SIZE, 1 + 4 * 4, 32)]


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_forward_hook_replaces_the_output_of_each_block(variant):
    model = VariantModel(variant).train()  # In eval mode, an untrained DLA's activations vanish.
    inputs = create_inputs(BATCH_SIZE)
    original = model(*inputs)
    for module in (*model.list_blocks(), model.get_inner_layer()):
        with module.register_forward_hook(lambda _module, _arguments, output: output + torch.randn_like(output)):
            assert not torch.allclose(model(*inputs), original, atol=1e-3)
    assert torch.equal(model(*inputs), original)


def test_forward_hook_on_a_lora_layer_sees_the_adapted_output():
    model = VariantModel("lora")
    inputs = create_inputs(BATCH_SIZE)
    layer = model.get_inner_layer()
    layer.register_forward_hook(lambda _module, _arguments, output: torch.zeros_like(output))
    expected = model(*inputs)
    model.lora.up[3].data.mul_(10)  # The fourth linear layer of the last block.
    assert torch.equal(model(*inputs), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_checkpointing_saves_fewer_activations_for_equal_gradients_and_buffers(variant):
    model = VariantModel(variant).double().train()
    checkpointed = copy.deepcopy(model)
    checkpointed.encoder.set_grad_checkpointing()
    inputs = create_inputs(BATCH_SIZE)
    expected_gradients, expected_size = run_training_step(model, inputs)
    actual_gradients, actual_size = run_training_step(checkpointed, inputs)
    assert expected_gradients
    torch.testing.assert_close(actual_gradients, expected_gradients)
    torch.testing.assert_close(checkpointed.state_dict(), model.state_dict())  # Includes batch norm statistics.
    assert actual_size < 0.75 * expected_size
    checkpointed.encoder.set_grad_checkpointing(False)
    assert run_training_step(checkpointed, inputs)[1] == expected_size


@pytest.mark.parametrize("variant", ["dinov2", "swin"])
def test_checkpointing_recomputes_with_the_same_drop_path_masks(variant):
    model = VariantModel(variant, drop_path=0.5).double().train()
    checkpointed = copy.deepcopy(model)
    checkpointed.encoder.set_grad_checkpointing()
    model.encoder.backbone.has_fast_path = False  # The ViT fast path samples its masks in another order.
    inputs = create_inputs(BATCH_SIZE)
    torch.testing.assert_close(run_training_step(checkpointed, inputs)[0], run_training_step(model, inputs)[0])


def test_repeated_backward_updates_checkpointed_batch_norms_once():
    encoder = create_tiny_encoder("dla").train()
    encoder.set_grad_checkpointing()
    loss = encoder(*create_inputs()).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert {int(module.num_batches_tracked) for module in encoder.modules() if type(module) is nn.BatchNorm2d} == {1}
