"""One optimiser step, arranged so that a GPU never waits for Python to read a value."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from rgbd_ssl.augment import Batch
from rgbd_ssl.compat import set_skip_flag
from rgbd_ssl.devices.collectives import average_over_processes
from rgbd_ssl.devices.cuda_graphs import GraphedFunction, supports_cuda_graphs
from rgbd_ssl.devices.gradients import clip_gradients
from rgbd_ssl.devices.selection import supports_sync_batch_norm
from rgbd_ssl.devices.sharding import BlockSharding, get_local_shard
from rgbd_ssl.encoders.backbones import VitBackbone
from rgbd_ssl.errors import TrainingFailed, require
from rgbd_ssl.training.accumulation import BufferUpdates, check_accumulable, split_batch
from rgbd_ssl.training.optimisers import OptimiserSettings, create_optimiser
from rgbd_ssl.training.task import Metrics, Task

MAX_CONSECUTIVE_SKIPS = 10
FP16_CALIBRATION_STEPS = 20
"""GradScaler skips about this many steps while it lowers its initial scale."""


def _list_sharded_models(task: Task, accelerator: Accelerator) -> list[Any]:
    models = [module.model for module in task.modules() if isinstance(module, VitBackbone)]
    problems = {
        "needs several processes": accelerator.num_processes == 1,
        "needs a ViT that is trained": not models or not task.encoders(),
        task.sharding_requirement: bool(task.sharding_requirement),
        "needs train.precision bf16 or no": accelerator.scaler is not None,
    }
    for problem, is_present in problems.items():
        require(not is_present, f"train.shard is true, but it {problem}.")
    return models


class TrainStep:
    """Augmentation, forward, backward, clipping and the update. A step with a non-finite gradient changes nothing."""

    def __init__(
        self,
        task: Task,
        augment_batch: Callable[[Batch], Batch],
        accelerator: Accelerator,
        settings: OptimiserSettings,
        use_cuda_graph: bool,
        micro_batch_count: int = 1,
        micro_batch_size: int = 1,
        shard_blocks: bool = False,
    ) -> None:
        """With a `micro_batch_count` above 1, a batch has that many times `micro_batch_size` frames."""
        check_accumulable(task, micro_batch_count)
        self.micro_batch_count = micro_batch_count
        self.micro_batch_size = micro_batch_size
        self.task = task
        self.augment_batch = augment_batch
        self.accelerator = accelerator
        self.settings = settings
        device = accelerator.device
        is_distributed = accelerator.num_processes > 1
        if is_distributed and supports_sync_batch_norm(device):
            for encoder in task.encoders():
                convert_sync_batchnorm(encoder)  # torch's would drop the activation inside timm's batch norms.
        self.sharding = BlockSharding(_list_sharded_models(task, accelerator) if shard_blocks else [], device)
        self.optimiser = create_optimiser(task.to(device), settings)
        # evaluation_mode adds autocast without DistributedDataParallel.
        self.model = accelerator.prepare_model(task, evaluation_mode=shard_blocks)
        self.prepared_optimiser = accelerator.prepare_optimizer(self.optimiser)
        self.parameters = {name: parameter for name, parameter in task.named_parameters() if parameter.requires_grad}
        is_capturable = task.replayable and not is_distributed and accelerator.scaler is None
        self.graphed_step: GraphedFunction | None = None
        if use_cuda_graph and is_capturable and supports_cuda_graphs(device):
            self.graphed_step = GraphedFunction(self._compute_gradients)
        self.found_inf = torch.zeros((), device=device)
        self.skipped_count = torch.zeros((), device=device)
        self.consecutive_skipped_count = torch.zeros((), device=device)
        self.metric_names: list[str] = []
        self.metric_sums = torch.empty(0)
        """Over the finite steps since `collect_metrics`; the last element counts those steps."""
        self.latest_metrics = torch.empty(0)

    def __call__(self, batch: Batch) -> None:
        # A captured graph writes into the gradient tensors that it allocated.
        if not (self.graphed_step and self.graphed_step.is_captured):
            self.optimiser.zero_grad()
        (self.graphed_step or self._compute_gradients)(batch)
        if self.accelerator.scaler is None and self.optimiser.defaults.get("fused"):
            set_skip_flag(self.optimiser, self.found_inf)
            with self.sharding.allow_plain_scalars():
                self.prepared_optimiser.step()
        elif self.accelerator.scaler is not None or not self.found_inf:
            self.prepared_optimiser.step()

    def _compute_gradients(self, batch: Batch) -> None:
        buffer_updates = BufferUpdates(list(self.task.buffers()))
        count = self.micro_batch_count
        metric_sums: Metrics = {}
        for index, micro_batch in enumerate(self._split_batch(self.augment_batch(batch)), start=1):
            with self.accelerator.no_sync(self.model) if index < count else nullcontext():
                loss, metrics = self.model(micro_batch)
                # The factor carries a non-finite loss into the gradients, which are reduced over all processes.
                self.accelerator.backward(loss * (1 / count + 0 * loss.detach()))
            for name, value in {"loss": loss, **metrics}.items():
                metric_sums[name] = value.detach().float() + metric_sums[name] if index > 1 else value.detach().float()
            if index < count:
                buffer_updates.defer_update()
        self.accelerator.unscale_gradients()
        with torch.no_grad():
            if self.sharding.models:
                self.sharding.average_replicated_gradients(list(self.parameters.values()))
            norm = clip_gradients(list(self.parameters.values()), self.settings.clip, self.settings.clip_per_tensor)
            is_finite = norm.isfinite()
            buffer_updates.commit_update(is_finite)
            means = {name: total / count for name, total in metric_sums.items()} if count > 1 else metric_sums
            self._accumulate_metrics(means | {"gradient_norm": norm}, is_finite)

    def _split_batch(self, batch: Batch) -> list[Batch]:
        count = self.micro_batch_count
        if count == 1:
            return [batch]
        normalisers = {name: total / count for name, total in self.task.compute_normalisers(batch).items()}
        return split_batch(batch | {"normalisers": normalisers}, count * self.micro_batch_size, count)

    def _accumulate_metrics(self, metrics: Metrics, is_finite: Tensor) -> None:
        values = torch.stack([*(value.float() for value in metrics.values()), is_finite.float()])
        if not self.metric_names:
            self.metric_names = list(metrics)
            self.metric_sums = torch.zeros_like(values)
            self.latest_metrics = values.clone()
        self.latest_metrics.copy_(values)
        self.metric_sums += torch.where(is_finite, values, 0)
        self.found_inf.copy_(~is_finite)
        self.skipped_count += self.found_inf
        self.consecutive_skipped_count.add_(1).mul_(self.found_inf)

    def collect_metrics(self) -> dict[str, float]:
        """Means over the processes and over the steps since the last call."""
        sums = average_over_processes(self.metric_sums)
        *means, skipped_count = torch.cat([sums[:-1] / sums[-1], self.skipped_count[None]]).tolist()
        self.metric_sums.zero_()
        return dict(zip(self.metric_names, means, strict=True)) | {"skipped_steps": int(skipped_count)}

    def check_finite(self, step_count: int) -> None:
        """Raise `TrainingFailed` after too many consecutive skipped steps in a run of `step_count`."""
        max_skipped_steps = MAX_CONSECUTIVE_SKIPS + (FP16_CALIBRATION_STEPS if self.accelerator.scaler else 0)
        skipped_count = int(self.consecutive_skipped_count)
        if skipped_count < min(max_skipped_steps, step_count):
            return
        latest_metrics = zip(self.metric_names, self.latest_metrics, strict=False)
        metric_names = [name for name, value in latest_metrics if not value.isfinite()]
        parameter_names = [
            name
            for name, parameter in self.parameters.items()
            if parameter.grad is not None and not get_local_shard(parameter.grad).isfinite().all()
        ]
        last_name = f", the last being {parameter_names[-1]}" if parameter_names else ""
        advice = "Use train.precision bf16 or no, or lower" if self.accelerator.scaler else "Lower"
        raise TrainingFailed(
            f"The last {skipped_count} steps were not finite and were skipped. Not finite: {', '.join(metric_names)}, "
            f"and the gradients of {len(parameter_names)} of {len(self.parameters)} tensors{last_name}. {advice} "
            f"optimiser.lr ({self.settings.lr}), and check the frames with rgbd-ssl inspect. The last checkpoint is "
            "untouched."
        )
