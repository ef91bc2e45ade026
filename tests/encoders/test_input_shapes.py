"""Leading batch dimensions, low-resolution depth, and compiled and exported graphs."""

import numpy as np
import pytest
import torch
from helpers import create_inputs, create_tiny_encoder, create_tiny_segmenter
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rgbd_ssl import create_encoder
from rgbd_ssl.compat import override_attributes
from rgbd_ssl.encoders.symbolic_shifts import run_with_tensor_shifts
from rgbd_ssl.errors import InputError
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.geometry.resize import compute_fitted_grid, fit_size_to_stride, resize_depth, resize_nearest


@pytest.mark.parametrize(("kind", "fusion"), [("vit", "early"), ("swin", "late_shared")])
@torch.no_grad()
def test_leading_dimensions_match_a_loop_over_time(kind, fusion):
    encoder = create_tiny_encoder(kind, fusion=fusion)
    rgb, depth = (images.unflatten(0, (2, 2)) for images in create_inputs(4, 24, 32))
    intrinsics = torch.stack([create_centred_intrinsics(24, 32, degrees) for degrees in (40, 100)])
    keep = torch.tensor([[[True, True], [False, True]], [[True, False], [True, True]]])
    actual = encoder.encode(rgb, depth, intrinsics[:, None], keep, levels=[0, 1])
    for step in range(2):
        expected = encoder.encode(rgb[:, step], depth[:, step], intrinsics, keep[:, step], levels=[0, 1])
        torch.testing.assert_close(
            [tensor[:, step] for tensor in (*actual[:2], *actual.intermediates)],
            [*expected[:2], *expected.intermediates],
            atol=1e-4,
            rtol=1e-4,
        )
    assert encoder(None, depth[None]).shape == (1, 2, 2, encoder.num_features)


def test_ambiguous_batch_dimensions_are_rejected():
    encoder = create_tiny_encoder()
    rgb, depth = (images.unflatten(0, (2, 2)) for images in create_inputs(4, 16, 16))
    with pytest.raises(InputError, match=r"intrinsics\[:, None\]"):
        encoder(rgb, depth, torch.eye(3).repeat(2, 1, 1))
    with pytest.raises(InputError, match="keep must have the shape"):
        encoder(rgb, depth, keep=torch.ones(2, 2, dtype=torch.bool))
    with pytest.raises(InputError, match="same batch dimensions"):
        encoder(rgb, depth.flatten(0, 1))


@pytest.mark.parametrize("create_model", [create_tiny_encoder, create_tiny_segmenter])
def test_low_resolution_depth_equals_depth_upsampled_by_pillow(create_model):
    model = create_model()
    rgb, _ = create_inputs(1, 45, 60)
    _, depth = create_inputs(1, 15, 20)
    depth[..., 3:6, 4:9] = torch.nan
    upsampled = np.array(Image.fromarray(depth[0, 0].numpy()).resize((60, 45), Image.Resampling.NEAREST))
    assert torch.equal(model(rgb, depth), model(rgb, torch.from_numpy(upsampled)[None, None]))


@pytest.mark.parametrize("size", [(20, 15), (15, 15), (45, 59), (90, 120), (0, 0)])
def test_depth_of_another_aspect_ratio_or_a_higher_resolution_is_rejected(size):
    with pytest.raises(InputError, match="same aspect ratio"):
        create_tiny_encoder()(torch.rand(1, 3, 45, 60), torch.ones(1, 1, *size))


@given(st.tuples(*[st.integers(1, 40)] * 4))
def test_depth_is_resized_as_the_readers_resize_it(lengths):
    depth = torch.rand(1, 1, *lengths[:2])
    assert torch.equal(resize_depth(depth, lengths[2:]), resize_nearest(depth, lengths[2:]))


@given(st.tuples(st.integers(1, 2000), st.integers(1, 2000)), st.integers(8, 500), st.sampled_from([8, 14, 32]))
def test_fitted_grid_matches_the_fitted_size(size, short_side, stride):
    expected = fit_size_to_stride(size, short_side, stride, 16)
    for source_size in (size, expected):
        grid = compute_fitted_grid(torch.tensor(source_size), short_side, stride, 16)
        assert (stride * grid).tolist() == list(expected)


@pytest.mark.parametrize(("size", "shifts"), [((7, 5), (0, 0)), ((8, 7), (3, 0)), ((2, 15), (0, 3)), ((14, 9), (3, 3))])
@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"])
def test_tensor_shifts_match_timm(name, size, shifts):
    options = {"embed_dim": 4, "depths": [1, 1, 1, 2], "num_heads": [1, 1, 1, 2], "window_size": 7, "img_size": 224}
    encoder = create_encoder(name, False, timm_options=options).eval()
    block = encoder.backbone.model.layers[-1].blocks[1]
    torch.nn.init.ones_(block.norm1.weight)  # SwinV2 starts with zeros, which would hide the attention.
    feature_map = torch.randn(2, *size, 32)
    expected = override_attributes(block, {"shift_size": shifts})(feature_map)
    torch.testing.assert_close(run_with_tensor_shifts(block, feature_map), expected)


def test_training_step_compiles_without_graph_breaks():
    encoder = create_tiny_encoder(drop_path=1e-9).train()
    rgb, depth = create_inputs(4, 24, 32)
    inputs = rgb.unflatten(0, (2, 2)), depth[..., ::2, ::2].unflatten(0, (2, 2))
    compiled = torch.compile(encoder, fullgraph=True, backend="eager")
    weight = encoder.depth_embedding.proj.weight
    actual, expected = (torch.autograd.grad(model(*inputs)[..., 0].sum(), weight) for model in (compiled, encoder))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_exported_program_takes_other_sizes():
    timm_options = {"embed_dim": 16, "depth": 1, "num_heads": 2}
    encoder = create_encoder("vit_small_patch16_dinov3", False, timm_options=timm_options).eval()
    for parameter in (encoder.backbone.model.blocks[0].gamma_1, encoder.backbone.model.blocks[0].attn.qkv.weight):
        torch.nn.init.normal_(parameter)  # Otherwise the rotary embedding barely affects the output.
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(encoder, create_inputs(), dynamic_shapes=(axes, axes)).module()
    for shape in ((1, 32, 32), (3, 70, 19)):
        rgb, depth = create_inputs(*shape)
        torch.testing.assert_close(program(rgb, depth), encoder(rgb, depth), atol=1e-4, rtol=1e-4)
