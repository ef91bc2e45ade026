"""`metrics.jsonl`, Accelerate's TensorBoard tracker and the progress bar."""

import json
import math
from pathlib import Path

import torch
from accelerate.tracking import TensorBoardTracker

from rgbd_ssl.augment import Batch, Views
from rgbd_ssl.console import create_progress_bar
from rgbd_ssl.files import read_text, write_text
from rgbd_ssl.training.experiment_trackers import ExperimentTracker
from rgbd_ssl.visualisation.images import render_depth

VISUALISED_FRAME_COUNT = 8


class MetricsLogger:
    def __init__(
        self, directory: Path, step: int, step_count: int, experiment_tracker: ExperimentTracker | None = None
    ) -> None:
        """Entries after `step`, the checkpoint's, are discarded, since those steps run again."""
        self.experiment_tracker = experiment_tracker
        self.path = directory / "metrics.jsonl"
        lines = read_text(self.path).splitlines(keepends=True) if self.path.exists() else []
        kept_lines = (line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step)
        write_text(self.path, "".join(kept_lines))
        self.tracker = TensorBoardTracker("tensorboard", directory, purge_step=step + 1 if step else 0)
        self.tracker.start()
        self.progress_bar = create_progress_bar(total=step_count, initial=step, unit="step", logged=True)

    def count_step(self, step_count: int) -> None:
        self.progress_bar.total = step_count
        self.progress_bar.update()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | dict.fromkeys(metrics) | finite) + "\n")
        self.tracker.log(finite, step)
        if self.experiment_tracker:
            self.experiment_tracker.log_metrics(step, finite)
        loss = f"{metrics['loss']:.4g}"
        self.progress_bar.set_postfix(loss=loss, fps=f"{metrics['frames_per_second']:.1f}", refresh=False)

    def log_views(self, step: int, batch: Batch) -> None:
        """One image per view group: a row of colour and a row of depth for each view of the first frames."""
        frame_count = len(batch["keys"])
        for name, views in batch.items():
            if isinstance(views, Views):
                rgb, depth = (
                    images.unflatten(0, (-1, frame_count))[:, :VISUALISED_FRAME_COUNT].cpu()
                    for images in (views.rgb, views.depth)
                )
                rows = torch.stack([(rgb * 255).byte(), render_depth(depth)], dim=1)  # (V, 2, B, 3, H, W)
                grid = rows.permute(3, 0, 1, 4, 2, 5).flatten(1, 3).flatten(2)
                self.tracker.log_images({name: grid[None]}, step)

    def close(self) -> None:
        self.progress_bar.close()
        self.tracker.finish()
