"""Each private library API against a public equivalent, so that a library upgrade fails here first."""

import multiprocessing
import zipfile
from multiprocessing.connection import wait

import datasets
import pytest
import timm
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from rgbd_ssl import compat


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_has_hooks(kind, is_global, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # Removing a hook leaves it set.
    model = nn.Sequential(nn.Sequential(nn.ReLU()))
    if is_global:
        register_hook = getattr(nn.modules.module, f"register_module_{kind}_hook")
    else:
        register_hook = getattr(model[0][0], f"register_{kind}_hook")
    with register_hook(lambda *_: None):
        assert compat.has_hooks(model)
    assert not compat.has_hooks(model)


def test_copy_module():
    linear = nn.Linear(2, 3, bias=False)
    model = nn.Sequential(linear)
    doubled = compat.copy_module(linear, lambda child: child, lambda parameter: 2 * parameter)
    copied = compat.copy_module(model, lambda _: doubled, lambda parameter: parameter)
    inputs = torch.randn(4, 2)
    torch.testing.assert_close(copied(inputs), 2 * model(inputs))
    assert model[0] is linear


def test_override_attributes_reuses_weights_and_leaves_the_module_unchanged():
    module = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.LeakyReLU(0.5)), nn.Tanh())
    module[1].compile(backend="eager")
    copied = compat.override_attributes(module, {"1.0.negative_slope": 0.25, "2": nn.Identity()})
    assert copied[0] is module[0] and copied[1:](torch.tensor(-4.0)) == -1
    assert module[1][0].negative_slope == 0.5 and isinstance(module[2], nn.Tanh)


def test_is_fake_tensor():
    results = []

    class Recorder(nn.Module):
        def forward(self, tensor):
            results.append(compat.is_fake_tensor(tensor))
            return tensor + 1

    Recorder()(torch.ones(2))
    torch.export.export(Recorder(), (torch.ones(2),), strict=False)
    assert results == [False, True]


def test_compute_each_norm():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(2, 2)]
    assert compat.compute_each_norm(tensors).tolist() == [5, 2]


def test_multiply_each_():
    tensors = [torch.ones(2), torch.ones(1)]
    compat.multiply_each_(tensors, torch.tensor([2.0, 3.0]))
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [3]]


def test_multiply_all_():
    tensors = [torch.ones(2), torch.ones(1)]
    compat.multiply_all_(tensors, torch.tensor(3.0))
    assert [tensor.tolist() for tensor in tensors] == [[3, 3], [3]]


def test_interpolate_each_():
    tensors = [torch.zeros(2), torch.ones(1)]
    compat.interpolate_each_(tensors, [torch.full((2,), 4.0), torch.full((1,), 5.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], [2]]


@pytest.mark.parametrize(("found_inf", "expected"), [(1.0, 1.0), (0.0, 0.9)])
def test_set_skip_flag(found_inf, expected):
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)
    optimiser = torch.optim.AdamW([parameter], lr=0.1, weight_decay=0, fused=True)
    compat.set_skip_flag(optimiser, torch.tensor(found_inf))
    optimiser.step()
    assert parameter.item() == pytest.approx(expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="spawning a worker is slow")
def test_get_worker_sentinels_and_stop_workers():
    iterator = iter(DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
    sentinels = compat.get_worker_sentinels(iterator)
    assert len(sentinels) == 1 and not wait(sentinels, timeout=0)
    compat.stop_workers(iterator)
    assert wait(sentinels, timeout=0) == sentinels


def test_reset_accelerator_state():
    for precision in ("bf16", "no"):
        compat.reset_accelerator_state()
        assert Accelerator(cpu=True, mixed_precision=precision).mixed_precision == precision


def test_embed_positions():
    model = timm.create_model("test_vit", img_size=32, dynamic_img_size=True).eval()
    patches = torch.randn(2, 2, 2, model.embed_dim)
    expected = torch.cat([model.cls_token.expand(2, -1, -1), patches.flatten(1, 2)], dim=1) + model.pos_embed
    torch.testing.assert_close(compat.embed_positions(model, patches), expected)


def test_get_table_fingerprint():
    first, equal, different = (
        compat.get_table_fingerprint(datasets.Dataset.from_dict({"value": values})) for values in ([1], [1], [2])
    )
    assert first == equal != different


def test_open_dataset_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "frames.zip", "w") as archive:
        archive.writestr("frame.bin", b"content")
    with compat.open_dataset_file(f"zip://frame.bin::{tmp_path / 'frames.zip'}") as file:
        assert file.read() == b"content"


def test_every_function_has_a_test():
    test_names = " ".join(name for name in globals() if name.startswith("test_"))
    functions = [name for name, value in vars(compat).items() if getattr(value, "__module__", "") == compat.__name__]
    assert functions and [name for name in functions if name not in test_names and name[0] != "_"] == []
