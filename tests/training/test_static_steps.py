"""Reading a value, or a shape that depends on one, would synchronise a GPU. Meta tensors have no values."""

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from helpers import SMALL, build_recipe_flags, build_segmenter_flags, run_script
from torch.overrides import TorchFunctionMode

from rgbd_ssl import cli
from rgbd_ssl.augment import MultiViewTransform, ViewSettings
from rgbd_ssl.data.frame import Subset
from rgbd_ssl.devices.gradients import clip_gradients
from rgbd_ssl.errors import UnreadableFileError
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.segmentation import task as segmentation_task
from rgbd_ssl.training import Progress, Trainer
from rgbd_ssl.training.batches import BatchDataset, BatchShard
from rgbd_ssl.training.resident_batches import ResidentBatches

CPU = torch.device("cpu")


class StepCaptured(BaseException):
    pass


class RejectHostCopies(TorchFunctionMode):
    """A copy from the host waits for the device too, and a CUDA graph cannot capture it."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert function not in (torch.tensor, torch.Tensor.new_tensor)
            assert function is not torch.Tensor.to or arguments[0].is_meta
        return result


@pytest.fixture(params=[*SMALL, "segmentation", "detection"])
def captured_step(request, dataset, export, tmp_path, monkeypatch):
    """The task, its batch source and a batch, as the script builds them."""

    def capture_step(_trainer, task, source, *_):
        batch = next(source.load_batches(BatchShard(2, 0, 1), 0, CPU))
        task.begin_step(batch, Progress(0, 10))
        del batch["keys"], batch["read_errors"]
        raise StepCaptured(task.train(), source, batch)

    monkeypatch.setattr(Trainer, "fit", capture_step)
    with pytest.raises(StepCaptured) as captured:
        if request.param == "segmentation":
            run_script(
                "downstream.segmentation", build_segmenter_flags(dataset, export, tmp_path, "--linear_init=false")
            )
        elif request.param == "detection":
            cli.main(["scenes", str(tmp_path / "rooms"), "--count=2", "--size", "48", "64"])
            flags = [f"--data.path={tmp_path}/rooms/Omni3D", f"--encoder.name={export}", f"--output={tmp_path}/run"]
            run_script(
                "downstream.cube_rcnn", [*flags, "--detector.side=48", "--detector.queries=4", "--views.variants=0"]
            )
        else:
            run_script(f"recipes.{request.param}", build_recipe_flags(request.param, dataset, export, tmp_path))
    return captured.value.args


def test_step_compiles_whole_and_reads_no_value(captured_step, monkeypatch):
    task, source, batch = captured_step
    assert task.replayable
    monkeypatch.setattr(segmentation_task, "prefers_static_shapes", lambda _: True)
    augmented = source.augment_batch(batch)
    buffers = {name: buffer.clone() for name, buffer in task.named_buffers()}
    torch.manual_seed(0)
    expected = task(augmented)[0]
    task.load_state_dict(buffers, strict=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.testing.assert_close(
        torch.compile(task, fullgraph=True, backend="eager")(augmented)[0], expected, atol=1e-4, rtol=1e-4
    )

    # Meta tensors have no autocast to disable.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    if anchor := getattr(task, "anchor", None):
        anchor.centre = anchor.centre.to("meta")
    batch = send_to_device(batch, "meta")
    source.augment_batch(batch)  # The first call copies constants.
    task.to("meta")
    with RejectHostCopies():
        task(source.augment_batch(batch))[0].backward()
    assert clip_gradients(list(task.parameters()), 1.0, per_tensor=False).is_meta


class MixedFrames(Subset):
    """Frames of two sizes, of which one is unreadable."""

    def read_frame(self, index):
        if index == 2:
            raise UnreadableFileError("Frame 2 is damaged.")
        return super().read_frame(index).downscale_frame(40 if index % 2 else 90)


def test_resident_batches_equal_streamed_ones():
    frames = MixedFrames(SceneFrames(5, (90, 120)), range(5))
    transform = MultiViewTransform(ViewSettings(size=32, local_count=2, local_size=16), 2)
    shard = BatchShard(6, 1, 4, rank=1, process_count=2)
    sources = (
        source_class(frames, transform, 3, 64).load_batches(shard, 0, CPU)
        for source_class in (BatchDataset, ResidentBatches)
    )
    for expected, actual in zip(*sources, strict=True):
        assert (actual["keys"], actual["read_errors"]) == (expected["keys"], expected["read_errors"])
        for name in ("views", "local"):
            torch.testing.assert_close(actual[name][1:], expected[name][1:], atol=0, rtol=0)
            differences = np.abs(actual[name].rgb.numpy().astype(int) - expected[name].rgb.numpy())
            assert differences.max() <= 2 and differences.mean() < 0.05
