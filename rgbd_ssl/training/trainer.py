"""The training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate.utils import broadcast_object_list, send_to_device

from rgbd_ssl.augment import Batch
from rgbd_ssl.console import logger
from rgbd_ssl.devices.collectives import WorkShard
from rgbd_ssl.devices.selection import seed_generators
from rgbd_ssl.devices.threads import resolve_worker_count
from rgbd_ssl.errors import import_extra, require
from rgbd_ssl.training.accelerator import create_accelerator, resolve_accumulation_steps
from rgbd_ssl.training.batches import BatchShard, BatchSource, SkippedFrames
from rgbd_ssl.training.experiment_trackers import ExperimentTracker
from rgbd_ssl.training.inputs_record import RECORD_FILE, InputsRecord, check_inputs_record, write_inputs_record
from rgbd_ssl.training.launcher import get_launch_options
from rgbd_ssl.training.optimisers import apply_schedules
from rgbd_ssl.training.run_directory import lock_run_directory, select_run_directory
from rgbd_ssl.training.run_length import RunLength, format_duration
from rgbd_ssl.training.settings import RunSettings
from rgbd_ssl.training.signals import StopRequests, translate_process_errors
from rgbd_ssl.training.state import STATE_FILE, collect_state, load_state, save_state
from rgbd_ssl.training.step import TrainStep
from rgbd_ssl.training.task import Progress, Task
from rgbd_ssl.training.trackers import MetricsLogger

Evaluate = Callable[[Progress], dict[str, float]]
"""Called on each process that passes it, at every logged step; returns further metrics to log, often none."""

ESTIMATION_STEPS = (5, 25)
"""The expected duration is measured between these steps of a launch."""


class Trainer:
    """Create it first, since it sets up the processes; then call `fit` inside `open_run_directory`."""

    directory: Path

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.launch_options = get_launch_options()
        self.accelerator = create_accelerator(settings.train, settings.bf16_on_cpu)
        self.experiment_tracker: ExperimentTracker | None = None
        self.device: torch.device = self.accelerator.device
        self.is_main: bool = self.accelerator.is_main_process
        self.work_shard = WorkShard(self.accelerator.process_index, self.accelerator.num_processes)
        # Both raise for a setting that cannot work, before the data is read.
        resolve_accumulation_steps(settings.train, self.launch_options, self.accelerator.num_processes)
        if settings.train.tracker and self.is_main:
            import_extra(settings.train.tracker, settings.train.tracker)
        torch.manual_seed(settings.seed)

    def log_plan(self, model_name: str, step_count: int, details: str = "") -> None:
        """`details` describes the input, such as its size."""
        settings = self.settings
        hardware = self.device.type
        if self.accelerator.num_processes > 1:
            hardware += f" in {self.accelerator.num_processes} processes"
        length = f"{settings.train.minutes:g} minutes" if settings.train.minutes else f"{step_count} steps"
        logger.info(f"Training {model_name} for {length} on {hardware}, into {self.directory}.")
        parts = [
            f"batches of {settings.train.batch_size} frames",
            details,
            f"encoder learning rate {settings.optimiser.lr:.2g}",
        ]
        logger.info(f"Plan: {', '.join(filter(None, parts))}.")

    @contextmanager
    def open_run_directory(
        self, name: str, settings: RunSettings, inputs: InputsRecord, progress_file: str = STATE_FILE
    ) -> Iterator[Path]:
        """Select and lock the run's directory, and adopt the resolved `settings`.

        Once `progress_file` exists there, `inputs` must equal those that the run began with.
        """
        self.settings = settings
        with translate_process_errors(), ExitStack() as stack:
            directory = None
            if self.is_main:
                directory = select_run_directory(settings, name)
                is_resuming = (directory / progress_file).exists()
                if is_resuming:
                    check_inputs_record(directory, inputs)
                stack.enter_context(lock_run_directory(directory, settings))
                if not is_resuming or not (directory / RECORD_FILE).exists():
                    write_inputs_record(directory, inputs)
            (self.directory,) = broadcast_object_list([directory])
            stack.callback(self._close_tracker, is_complete=False)
            yield self.directory
            self._close_tracker(is_complete=True)
        if dist.is_initialized():
            self.accelerator.end_training()

    @contextmanager
    def open_stage(self, name: str, settings: RunSettings) -> Iterator[Path]:
        """Inside, `fit` uses `settings` and saves into the subdirectory `name`, without an experiment tracker."""
        run_directory = self.directory
        self.directory = run_directory / name
        self.directory.mkdir(exist_ok=True)
        try:
            with self.use_settings(replace(settings, train=replace(settings.train, tracker=None))):
                yield self.directory
        finally:
            self.directory = run_directory

    @contextmanager
    def use_settings(self, settings: RunSettings) -> Iterator[None]:
        run_settings = self.settings
        self.settings = settings
        try:
            yield
        finally:
            self.settings = run_settings

    def fit(
        self,
        task: Task,
        source: BatchSource,
        step_count: int,
        evaluate: Evaluate | None = None,
        evaluate_every: int | None = None,
    ) -> int:
        """Train, or resume, up to `step_count` or for `train.minutes`. Returns the number of steps trained.

        A stop signal saves a checkpoint and raises `SystemExit`. Multiples of `evaluate_every` are logged too, so that
        `evaluate` is called at them.
        """
        settings = self.settings.train
        accelerator = self.accelerator
        train_step = self._create_train_step(task, source)
        frames_digest = source.hash_frame_ids()
        length = RunLength(step_count, settings.minutes)
        start = self._load_checkpoint(train_step, frames_digest, length)
        stop = length.max_step_count if start < length.step_count else start
        shard = BatchShard(settings.batch_size, start, stop, accelerator.process_index, accelerator.num_processes)
        skipped_frames = SkippedFrames(self.settings.data.max_unreadable, source.frame_count)
        with ExitStack() as stack:
            stop_requests = stack.enter_context(StopRequests())
            worker_count = resolve_worker_count(settings.workers, self.device)
            batches = stack.enter_context(closing(source.load_batches(shard, worker_count, self.device)))
            metrics_logger = self._open_metrics_logger(start, length.step_count, stack)
            log_intervals = (settings.log_every, evaluate_every or settings.log_every)
            logged_step = start
            logged_at = time.perf_counter()
            saved_at = logged_at
            estimation_seconds = []
            for step, batch in enumerate(batches, start=start + 1):
                skipped_frames.check_batch(batch, step * settings.batch_size)
                batch = send_to_device(batch, self.device, non_blocking=True, skip_keys=["keys"])
                if metrics_logger and step == start + 1:
                    metrics_logger.log_views(step, source.augment_batch(batch))
                learning_rate = self._run_step(train_step, batch, Progress(step - 1, length.step_count))
                progress = length.finish_step(step, stop_requests.find_maximum)
                is_last = step == progress.total
                if metrics_logger:
                    metrics_logger.count_step(progress.total)
                if step - start in ESTIMATION_STEPS:
                    estimation_seconds.append(length.seconds)
                    self._log_expected_duration(estimation_seconds, progress)
                if step == 1 or is_last or any(step % interval == 0 for interval in log_intervals):
                    metrics = train_step.collect_metrics()
                    throughput = (step - logged_step) * settings.batch_size / (time.perf_counter() - logged_at)
                    metrics |= {"lr": learning_rate, "frames_per_second": throughput}
                    with train_step.sharding.use_plain_blocks():
                        scores = evaluate(progress) if evaluate else {}
                    if metrics_logger:
                        metrics_logger.log_metrics(step, metrics | scores)
                    train_step.check_finite(progress.total)
                    task.review(metrics, progress)
                    logged_step = step
                    logged_at = time.perf_counter()
                signal_number = stop_requests.synchronise_signal()
                is_overdue = stop_requests.find_maximum(time.perf_counter() - saved_at) > 60 * settings.save_minutes
                if signal_number or is_overdue or is_last or (settings.save_every and step % settings.save_every == 0):
                    self._save_checkpoint(train_step, frames_digest, step, length)
                    saved_at = time.perf_counter()
                if signal_number:
                    # A launcher kills every process as soon as one has exited.
                    accelerator.wait_for_everyone()
                    logger.info(f"Stopped and saved at step {step} of {progress.total}. The same command resumes.")
                    raise SystemExit(128 + signal_number)
                if is_last:
                    break
        train_step.sharding.restore_blocks()
        return length.step_count

    def _open_metrics_logger(self, step: int, step_count: int, stack: ExitStack) -> MetricsLogger | None:
        if not self.is_main:
            return None
        self._close_tracker(is_complete=True)  # A search calls `fit` once per trial.
        if self.settings.train.tracker:
            self.experiment_tracker = ExperimentTracker(self.directory, self.settings, step_count)
        return stack.enter_context(closing(MetricsLogger(self.directory, step, step_count, self.experiment_tracker)))

    def _log_expected_duration(self, estimation_seconds: list[float], progress: Progress) -> None:
        if len(estimation_seconds) == len(ESTIMATION_STEPS) and not self.settings.train.minutes:
            step_seconds = (estimation_seconds[1] - estimation_seconds[0]) / (ESTIMATION_STEPS[1] - ESTIMATION_STEPS[0])
            duration = format_duration(step_seconds * (progress.total - progress.step))
            logger.info(
                f"Expected duration: {duration} more at this rate, and less where later epochs use cached features."
            )

    def _create_train_step(self, task: Task, source: BatchSource) -> TrainStep:
        settings = self.settings.train
        if settings.gradient_checkpointing:
            encoders = task.get_checkpointed_encoders()
            require(
                encoders,
                "train.gradient_checkpointing is true, but the encoder is frozen or the model has none, so it would "
                "save no memory. Leave it out.",
            )
            for encoder in encoders:
                encoder.set_grad_checkpointing()
        if settings.compile:
            for encoder in task.encoders():
                encoder.backbone.compile_blocks()
        process_count = self.accelerator.num_processes
        micro_batch_count = resolve_accumulation_steps(settings, self.launch_options, process_count)
        micro_batch_size = settings.batch_size // (process_count * micro_batch_count)
        train_step = TrainStep(
            task.train(),
            source.augment_batch,
            self.accelerator,
            self.settings.optimiser,
            settings.cuda_graph,
            micro_batch_count,
            micro_batch_size,
            settings.shard,
        )
        if micro_batch_count > 1:
            logger.info(
                f"Each step's {settings.batch_size} frames (train.batch_size) run as {micro_batch_count} micro-batches "
                f"of {micro_batch_size} per process."
            )
        return train_step

    def _close_tracker(self, is_complete: bool) -> None:
        tracker = self.experiment_tracker
        self.experiment_tracker = None
        if tracker:
            tracker.close(is_complete)

    def _run_step(self, train_step: TrainStep, batch: Batch, progress: Progress) -> float:
        """Returns the backbone's learning rate."""
        train_step.task.begin_step(batch, progress)
        del batch["keys"]
        # Seeding every step leaves no generator state to save.
        entropy = np.random.SeedSequence([self.settings.seed, 3, progress.step, self.accelerator.process_index])
        seed_generators(int(entropy.generate_state(1)[0]), self.device)
        learning_rate = apply_schedules(train_step.optimiser, self.settings.optimiser, progress)
        train_step(batch)
        train_step.task.end_step(progress)
        return learning_rate

    def _save_checkpoint(self, train_step: TrainStep, frames_digest: str, step: int, length: RunLength) -> None:
        tensors = collect_state(train_step.task, train_step.optimiser)
        if self.is_main:
            scaler = self.accelerator.scaler
            metadata = {
                "step": step,
                "frames": frames_digest,
                "skipped": int(train_step.skipped_count),
                "scaler": scaler.state_dict() if scaler else None,
                "seconds": length.seconds if length.minutes else 0,
            }
            save_state(self.directory / STATE_FILE, tensors, metadata)

    def _load_checkpoint(self, train_step: TrainStep, frames_digest: str, length: RunLength) -> int:
        """Returns the number of completed steps."""
        path = self.directory / STATE_FILE
        step = 0
        if path.exists():
            metadata = load_state(path, train_step.task, train_step.optimiser, frames_digest)
            train_step.skipped_count.fill_(metadata["skipped"])
            if self.accelerator.scaler and metadata["scaler"]:
                self.accelerator.scaler.load_state_dict(metadata["scaler"])
            step = metadata["step"]
            length.restore_time(step, metadata.get("seconds", 0))
            logger.info(f"Resuming {self.directory} after step {step}.")
        require(
            broadcast_object_list([(step, frames_digest)])[0] == (step, frames_digest),
            f"Process {self.accelerator.process_index} sees other frames or another checkpoint in {self.directory} "
            "than process 0. Put both on a shared file system.",
        )
        return step
