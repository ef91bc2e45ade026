import json
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    build_torchrun_command,
    create_tiny_encoder,
    read_metrics,
    run_recipe,
    run_script,
    save_array,
)

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.detection.settings import DetectionSettings

TINY_DETECTOR_FLAGS = ["--detector.side=48", "--detector.width=16", "--detector.hidden=64", "--detector.anchor=8"]
TINY_DETECTOR_FLAGS += [
    "--detector.rois=32",
    "--detector.proposals=40",
    "--detector.candidates=[60,60]",
    "--train.batch_size=2",
]


@pytest.fixture(scope="module")
def omni3d_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("boxes")
    cli.main(["scenes", str(directory), "--count=2", "--size", "48", "64"])
    return directory / "Omni3D"


@pytest.fixture(scope="module")
def trained_run(omni3d_directory, export, tmp_path_factory):
    """The paper's pipeline: Barlow Twins on the Omni3D files, then a detector from its export."""
    directory = tmp_path_factory.mktemp("runs")
    run_recipe("barlow", omni3d_directory, export, directory / "barlow", train__steps=2)
    flags = [
        f"--data.path={omni3d_directory}",
        f"--encoder.name={directory}/barlow/encoder",
        f"--output={directory}/cube",
        *TINY_DETECTOR_FLAGS,
    ]
    flags += ["--train.steps=300", "--views.flip=0", "--views.zoom=[1,1]", "--optimiser.head_lr=3e-3"]
    flags += ["--config=mix_0_25_75", "--train.precision=no"]
    # A tiny random encoder has no features to freeze.
    flags += ["--optimiser.lr=1e-4", "--detector.layers=[]"]
    run_script("downstream.cube_rcnn", flags)
    return directory / "cube"


def train_briefly(data_path, encoder_name, run_directory, *flags):
    """Train for four steps, and return the exported detector."""
    arguments = [f"--data.path={data_path}", f"--encoder.name={encoder_name}", f"--output={run_directory}"]
    arguments += ["--train.steps=4", "--train.log_every=1", "--train.precision=no", *TINY_DETECTOR_FLAGS, *flags]
    run_script("downstream.cube_rcnn", arguments)
    return rgbd_ssl.load_detector(run_directory)


def find_changed_tensors(encoder, initial_encoder):
    """The names of the parameters and buffers that are not bit-identical."""
    actual = encoder.state_dict()
    expected = initial_encoder.state_dict()
    assert actual.keys() == expected.keys()
    return {name for name in actual if not torch.equal(actual[name], expected[name])}


@pytest.mark.parametrize("kind", ["vit", "dla"])
def test_exported_encoder_is_frozen_by_default(kind, omni3d_directory, tmp_path):
    initial_encoder = create_tiny_encoder(kind)
    assert any(name.endswith("running_mean") for name in initial_encoder.state_dict()) == (kind == "dla")
    detector = train_briefly(omni3d_directory, initial_encoder.save_pretrained(tmp_path / "export"), tmp_path / "run")
    assert find_changed_tensors(detector.encoder, initial_encoder) == set()
    assert detector.network.box_head.logits.bias.any()  # It is initialised to 0.


def test_explicit_lr_fine_tunes_encoder(omni3d_directory, export, tmp_path):
    detector = train_briefly(omni3d_directory, export, tmp_path, "--optimiser.lr=3e-4")
    changed = find_changed_tensors(detector.encoder, rgbd_ssl.load_encoder(export))
    assert {name.split(".")[0] for name in changed} == {"backbone", "depth_embedding"}
    assert max(line["lr"] for line in read_metrics(tmp_path)) == pytest.approx(3e-4)


def test_explicit_depth_lr_trains_only_depth_embedding(omni3d_directory, export, tmp_path):
    detector = train_briefly(omni3d_directory, export, tmp_path, "--optimiser.depth_lr=1e-3")
    changed = find_changed_tensors(detector.encoder, rgbd_ssl.load_encoder(export))
    assert {name.split(".")[0] for name in changed} == {"depth_embedding"}


def test_randomly_initialised_encoder_trains_by_default(omni3d_directory, tmp_path):
    name, timm_options = TINY["vit"]
    flags = ["--encoder.pretrained=false", f"--encoder.timm_options={json.dumps(timm_options)}"]
    frozen = train_briefly(omni3d_directory, name, tmp_path / "frozen", *flags, "--optimiser.lr=0")
    default = train_briefly(omni3d_directory, name, tmp_path / "default", *flags)
    # Both runs have the same seed, so the frozen encoder has the initial weights.
    changed = find_changed_tensors(default.encoder, frozen.encoder)
    assert {name.split(".")[0] for name in changed} == {"backbone", "depth_embedding"}


def test_packed_dataset_with_boxes_trains(omni3d_directory, export, tmp_path):
    cli.main(["pack", str(omni3d_directory), str(tmp_path / "packed")])
    detector = train_briefly(tmp_path / "packed", export, tmp_path / "run")
    categories = rgbd_ssl.open_dataset(omni3d_directory, "train").get_annotations().categories
    assert dict(zip(detector.config.category_ids, detector.config.class_names, strict=True)) == categories
    assert all(line["box_loss"] > 0 and line["joint_loss"] > 0 for line in read_metrics(tmp_path / "run"))
    assert json.loads((tmp_path / "run/results.json").read_text())["scores"]["both"]["frame_count"] == 1


def test_detector_overfits_training_frames(trained_run, omni3d_directory, tmp_path):
    cli.main(["predict", str(trained_run), str(omni3d_directory), "--split=train", f"--output={tmp_path}"])
    assert (
        rgbd_ssl.detection.evaluate(omni3d_directory / "scenes_train.json", tmp_path / "predictions.json")["AP3D"] > 50
    )
    assert len(list(tmp_path.glob("pictures/rgb/*.jpg"))) == 2
    assert read_metrics(trained_run)[-1]["loss"] < read_metrics(trained_run)[0]["loss"] / 2


def test_export_reproduces_reported_scores(trained_run, omni3d_directory, tmp_path):
    reported = json.loads((trained_run / "results.json").read_text())["scores"]
    assert (
        list(reported) == ["both", "depth", "colour"] and "AP3D@25" in (trained_run / "detector/README.md").read_text()
    )
    cli.main(
        ["predict", str(trained_run), str(omni3d_directory), "--split=val", "--inputs=depth", f"--output={tmp_path}"]
    )
    assert (tmp_path / "predictions.json").read_text() == (
        trained_run / "predictions/depth/predictions.json"
    ).read_text()
    expected = rgbd_ssl.detection.evaluate(omni3d_directory / "scenes_val.json", tmp_path / "predictions.json")
    assert reported["depth"] == expected | {"frame_count": 1}


def test_predict_accepts_single_files(trained_run, omni3d_directory, tmp_path):
    frame = rgbd_ssl.open_dataset(omni3d_directory, "train")[0]
    image = save_array(tmp_path / "only" / "a.png", frame.rgb.permute(1, 2, 0))
    command = ["predict", str(trained_run), f"--output={tmp_path}/out"]
    with pytest.raises(SystemExit, match="--depth"):
        cli.main([*command, str(image)])
    with pytest.raises(SystemExit, match="no intrinsics"):
        cli.main([*command, str(image.parent), "--inputs=colour"])
    depth = omni3d_directory.parent / "depth/train_000000.png"
    intrinsics = omni3d_directory.parent / "intrinsics.txt"
    cli.main([*command, str(image), f"--depth={depth}", f"--intrinsics={intrinsics}"])
    top_prediction = json.loads((tmp_path / "out/predictions.json").read_text())[0]
    (expected,) = rgbd_ssl.load_detector(trained_run)(frame.rgb[None], frame.depth[None], frame.intrinsics)
    assert top_prediction["center_cam"] == pytest.approx(expected.boxes.centres[0].tolist(), abs=1e-4)


def test_training_rejects_unsuitable_data_and_settings(omni3d_directory, dataset, export, tmp_path):
    flags = [f"--encoder.name={export}", f"--output={tmp_path}/run"]
    with pytest.raises(SystemExit, match="no 3D boxes"):
        run_script("downstream.cube_rcnn", [*flags, f"--data.path={dataset}"])
    with pytest.raises(SystemExit, match="relative depth"):
        run_script("downstream.cube_rcnn", [*flags, f"--data.path={omni3d_directory}", "--data.depth_unit=relative"])
    with pytest.raises(SystemExit, match="scale must be 0"):
        run_script("downstream.cube_rcnn", [*flags, "--views.depth.scale=0.1"])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", sorted(path.stem for path in Path(ROOT, "downstream/presets").glob("[cm]*.yaml")))
def test_presets_parse(preset):
    settings = parse_settings(DetectionSettings, ["--config=cube_paper", f"--config={preset}"])
    assert (settings.detector.rois, settings.optimiser.name, settings.views.depth.scale) == (512, "sgd", 0)


def test_sgd_step_schedule_runs_in_two_processes(omni3d_directory, export, tmp_path):
    flags = [
        f"--data.path={omni3d_directory}",
        f"--encoder.name={export}",
        f"--output={tmp_path}",
        "--train.steps=10",
        *TINY_DETECTOR_FLAGS,
    ]
    flags += ["--optimiser.name=sgd", "--optimiser.schedule=step", "--optimiser.lr=0.01", "--train.log_every=1"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launch, ROOT / "downstream/cube_rcnn.py", *flags], check=True, timeout=120)
    assert [line["lr"] for line in read_metrics(tmp_path)] == pytest.approx([1e-2] * 6 + [1e-3] * 2 + [1e-4] * 2)


def test_two_processes_self_train_the_point_head_and_share_the_scoring(omni3d_directory, export, tmp_path, port):
    cli.main(["scenes", str(tmp_path / "more"), "--count=9", "--seed=3", "--size", "48", "64"])
    flags = [f"--data.path={omni3d_directory}", f"--encoder.name={export}", f"--output={tmp_path}/run"]
    flags += [f"--unlabelled.path={tmp_path}/more/Omni3D", f"--eval.path={tmp_path}/more/Omni3D", "--eval.split=val"]
    flags += ["--train.steps=4", "--train.precision=no", "--detector.side=48", "--detector.queries=4"]
    subprocess.run([*build_torchrun_command(port), ROOT / "downstream/cube_rcnn.py", *flags], check=True, timeout=240)
    cli.main(["predict", f"{tmp_path}/run", f"{tmp_path}/more/Omni3D", "--split=val", f"--output={tmp_path}/single"])
    actual, expected = (
        sorted((entry["image_id"], entry["score"]) for entry in json.loads(path.read_text()))
        for path in (tmp_path / "run/predictions/both/predictions.json", tmp_path / "single/predictions.json")
    )
    assert len({image_id for image_id, _ in expected}) == 3
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_onnx_detections_match_pytorch(trained_run, omni3d_directory, tmp_path):
    cli.main(["export", str(trained_run), f"--onnx={tmp_path}/detector.onnx"])
    frame = rgbd_ssl.open_dataset(omni3d_directory, "train")[0]
    inputs = {"rgb": frame.rgb[None] / 255, "depth": frame.depth[None], "intrinsics": frame.intrinsics[None]}
    session = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    centres, scores = session.run(["centres", "scores"], {name: tensor.numpy() for name, tensor in inputs.items()})
    (expected,) = rgbd_ssl.load_detector(trained_run)(**inputs)
    assert scores[:5] == pytest.approx(expected.scores[:5].numpy(), abs=1e-3)
    assert centres[:5] == pytest.approx(expected.boxes.centres[:5].numpy(), abs=1e-3)
