"""Failure recovery of the three training scripts: no failure may lose a checkpoint."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    ACCELERATE,
    ROOT,
    build_torchrun_command,
    count_logged_steps,
    read_metrics,
    run_script,
    save_array,
    wait_until,
)
from safetensors.torch import load_file

from rgbd_ssl import cli, load_segmenter, open_dataset, outputs
from rgbd_ssl.files import read_json
from rgbd_ssl.outputs import lock_directory
from rgbd_ssl.segmentation import evaluate

STEP_COUNT = 40
SCRIPTS = {
    "recipes/barlow": ["--views.size=32", "--anchor.side=48", "--probe.side=48", "--barlow.width=64"],
    "downstream/segmentation": ["--segmenter.side=48", "--segmenter.width=16"],
    "downstream/cube_rcnn": [
        *("--detector.side=48", "--detector.width=8", "--detector.hidden=32", "--detector.anchor=8"),
        *("--detector.rois=16", "--detector.proposals=20", "--detector.candidates=[30,30]"),
    ],
}


class Job(NamedTuple):
    script: str
    flags: list[str]

    def build_arguments(self, output, *extra_flags):
        return [*self.flags, f"--output={output}", *extra_flags]

    def run_script(self, output, *extra_flags):
        run_script(self.script.replace("/", "."), self.build_arguments(output, *extra_flags))
        return output

    def start_process(self, output, *extra_flags, launcher=(sys.executable,)):
        command = [*launcher, ROOT / f"{self.script}.py", *self.build_arguments(output, *extra_flags)]
        return psutil.Popen(
            command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    cli.main(["scenes", str(directory), "--count=6", "--size", "48", "64"])
    return directory


def create_job(script, scenes, export):
    data = scenes / "Omni3D" if "cube" in script else scenes
    common_flags = [
        f"--data.path={data}",
        f"--encoder.name={export}",
        f"--train.steps={STEP_COUNT}",
        "--train.batch_size=4",
    ]
    return Job(
        script, [*common_flags, "--train.log_every=1", "--train.threads=1", "--train.precision=no", *SCRIPTS[script]]
    )


@pytest.fixture(scope="module", params=SCRIPTS)
def job(request, scenes, export):
    return create_job(request.param, scenes, export)


@pytest.fixture(scope="module")
def reference_run(job, tmp_path_factory):
    return job.run_script(tmp_path_factory.mktemp("reference"))


def read_losses(run):
    return [entry["loss"] for entry in read_metrics(run)]


def load_weights(run):
    return load_file(next(run.glob("[!.]*/model.safetensors")))


def test_resume_is_exact_after_sigkill_dead_worker_and_full_disk(job, reference_run, tmp_path):
    process = job.start_process(tmp_path, "--train.save_every=1")
    wait_until(lambda: count_logged_steps(tmp_path) >= 3, process)
    time.sleep(random.Random(job.script).uniform(0, 0.05))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()

    process = job.start_process(tmp_path, "--train.save_every=1", "--train.workers=2")
    initial_step_count = count_logged_steps(tmp_path)
    wait_until(lambda: count_logged_steps(tmp_path) >= initial_step_count + 2, process)
    process.children()[-1].kill()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "error: A data worker died" in output and "Traceback" not in output

    checkpoint = (tmp_path / "state.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="Cannot write .*state.safetensors"):
            job.run_script(tmp_path, "--train.save_every=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "state.safetensors").read_bytes() == checkpoint

    torch.testing.assert_close(load_weights(job.run_script(tmp_path)), load_weights(reference_run), atol=0, rtol=0)
    assert read_losses(tmp_path) == read_losses(reference_run)


def test_single_process_resumes_after_node_failure(job, reference_run, tmp_path, port):
    launcher_flags = "--multi_gpu", "--num_machines=2", "--num_processes=2", "--main_process_ip=127.0.0.1"
    launchers = [
        [*ACCELERATE, *launcher_flags, f"--main_process_port={port}", f"--machine_rank={rank}"] for rank in (0, 1)
    ]
    first, second = (job.start_process(tmp_path, "--train.save_every=2", launcher=launcher) for launcher in launchers)
    wait_until(lambda: count_logged_steps(tmp_path) >= 5, first)
    for process in (*second.children(recursive=True), second):
        process.kill()
    output = first.communicate(timeout=90)[0]
    second.communicate()
    assert "in 2 processes" in output and "error: Another process of this run died" in output

    initial_entries = read_metrics(tmp_path)[:4]
    entries = read_metrics(job.run_script(tmp_path))
    assert entries[:4] == initial_entries and [entry["step"] for entry in entries] == list(range(1, STEP_COUNT + 1))
    # Each process samples a detector's RoIs independently, so only its final loss is comparable.
    # The other scripts agree until rounding errors accumulate.
    is_detector = "cube" in job.script
    compared_steps = slice(-1, None) if is_detector else slice(16)
    expected = read_losses(reference_run)[compared_steps]
    assert read_losses(tmp_path)[compared_steps] == pytest.approx(expected, rel=0.15 if is_detector else 2e-3)


def test_locked_run_directory_is_not_modified(job, reference_run, monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_TIMEOUT_S", 0)
    modification_times = {path: path.stat().st_mtime_ns for path in reference_run.rglob("[!.]*")}
    with lock_directory(reference_run), pytest.raises(SystemExit, match="in use by a running job"):
        job.run_script(reference_run)
    assert modification_times == {path: path.stat().st_mtime_ns for path in reference_run.rglob("[!.]*")}


def test_concurrent_runs_build_cache_once(scenes, export, tmp_path):
    job = create_job("downstream/segmentation", scenes, export)
    cache_flag = f"--data.cache_dir={tmp_path}/cache"
    processes = [job.start_process(tmp_path / name, cache_flag, "--train.steps=3") for name in "ab"]
    assert sum("Caching" in process.communicate(timeout=90)[0] for process in processes) == 1
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"), atol=0, rtol=0)


def test_two_processes_resume_single_process_run(scenes, export, tmp_path, port):
    job = create_job("downstream/segmentation", scenes, export)
    process = job.start_process(tmp_path / "run")
    wait_until(lambda: count_logged_steps(tmp_path / "run") >= 3, process)
    process.terminate()
    assert "Stopped and saved" in process.communicate(timeout=60)[0]
    assert (
        "Resuming"
        in job.start_process(tmp_path / "run", launcher=build_torchrun_command(port)).communicate(timeout=120)[0]
    )
    expected = read_losses(job.run_script(tmp_path / "reference"))
    assert read_losses(tmp_path / "run") == pytest.approx(expected, rel=1e-3)
    # The two processes divide the scored frames between them.
    shared_scores = read_json(tmp_path / "run/results.json")["scores"]["both"]
    expected_scores = evaluate(load_segmenter(tmp_path / "run"), open_dataset(scenes, "val"))
    for name in ("frame_count", "mIoU", "pixel accuracy"):
        assert shared_scores[name] == pytest.approx(expected_scores[name], abs=0.01)


@pytest.mark.parametrize("script", SCRIPTS)
def test_training_on_single_frame_without_depth_is_finite(script, scenes, export, tmp_path):
    data = tmp_path / "data"
    cli.main(["scenes", str(data), "--count=1", "--size", "48", "64"])
    save_array(data / "depth/train_000000.png", np.zeros((48, 64), np.uint16))
    run = create_job(script, data, export).run_script(tmp_path / "run", "--train.steps=3", "--data.depth_unit=mm")
    assert read_metrics(run)[-1]["skipped_steps"] == 0
    assert all(tensor.isfinite().all() for tensor in load_weights(run).values())


def test_unlabelled_batch_has_zero_loss(scenes, export, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in sorted(data.glob("labels/train_*"))[1:]:
        save_array(path, np.full((48, 64), 255, np.uint8))
    extra_flags = "--train.batch_size=1", "--train.steps=6", "--views.hazards.background=0", "--adapter.guidance=0"
    extra_flags += ("--views.hazards.occlusion=0",)
    entries = read_metrics(
        create_job("downstream/segmentation", data, export).run_script(tmp_path / "run", *extra_flags)
    )
    assert sorted(entry["loss"] > 0 for entry in entries) == [False] * 5 + [True] and entries[-1]["skipped_steps"] == 0


def test_resume_treats_missing_setting_as_default(scenes, export, tmp_path):
    job = create_job("recipes/barlow", scenes, export)
    config = job.run_script(tmp_path, "--train.steps=2") / "config.yaml"
    config.write_text(config.read_text().replace("  schedule: cosine\n", ""))
    with pytest.raises(SystemExit, match="schedule was cosine, now poly"):
        job.run_script(tmp_path, "--train.steps=2", "--optimiser.schedule=poly")
    assert "schedule: cosine" in (job.run_script(tmp_path, "--train.steps=2") / "config.yaml").read_text()
