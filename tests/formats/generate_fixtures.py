"""Records what released commits write and compute, into `fixtures/`.

python tests/formats/generate_fixtures.py ce7fc02 9fa0188 d464b9e aeceb95

The fixtures of other commits are kept, so a new release needs only its own commit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fixture_files as files
import numpy as np
import yaml

import rgbd_ssl

VIT = "vit_small_patch16_224", {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}
DINOV2 = "vit_small_patch14_dinov2", {"embed_dim": 32, "depth": 4, "num_heads": 2, "img_size": 56}
SWIN = "swin_tiny_patch4_window7_224", {"embed_dim": 8, "depths": [2, 2, 1, 1], "num_heads": [1, 1, 2, 2]}
ENCODERS = {
    "vit": (VIT, {}),
    "dinov2": (DINOV2, {}),
    "swin": (SWIN, {}),
    "late_separate": (VIT, {"fusion": "late_separate", "depth_encoding": "inverse"}),
}
SEGMENTERS = {
    "pyramid": ("vit", {}),
    "pyramid_adapter": ("dinov2", {"adapter_rank": 4}),
    "pyramid_swin": ("swin", {"inputs": "colour"}),
    "pyramid_depth": ("vit", {"inputs": "depth"}),
    "segformer": (None, {"model": "segformer_b0", "inputs": "colour"}),
    "cmx": (None, {"model": "cmx_b0"}),
    "tokenfusion": (None, {"model": "tokenfusion_b0"}),
    "dformer": (None, {"model": "dformer_tiny"}),
}
STAGES = ["segmenter_pyramid_depth", "segmenter_pyramid"]
DETECTORS = {"measured": ("vit", {}), "virtual": ("swin", {"distance": "virtual"})}
DETECTOR_SIZES = {"side": 48, "width": 8, "hidden": 32, "anchor": 8, "rois": 16, "proposals": 20}

COMMON_ARGUMENTS = [
    "--output=<RUN>",
    "--data.cache=false",
    f"--train.steps={files.FINAL_STEP}",
    "--train.batch_size=4",
    "--train.log_every=1",
    "--train.threads=1",
    "--train.precision=no",
]
PRETRAINING = ["--data.path=<DATASETS>/unsplit", "--views.size=32", "--anchor.side=48", "--probe.side=48"]
FROM_EXPORT = "--encoder.name=<ENCODER>"
RANDOM_INIT = [
    f"--encoder.name={VIT[0]}",
    "--encoder.pretrained=false",
    f"--encoder.timm_options={json.dumps(VIT[1])}",
]
SEGMENTATION = [FROM_EXPORT, "--segmenter.side=56", "--segmenter.width=16"]
DETECTION = [f"--detector.{name}={value}" for name, value in DETECTOR_SIZES.items()]
RUNS = {  # The script, the encoder export that it starts from, and its arguments.
    "barlow": ("recipes.barlow", "vit", [*PRETRAINING, FROM_EXPORT, "--barlow.width=32"]),
    "dino": ("recipes.dino", "vit", [*PRETRAINING, FROM_EXPORT, "--dino.prototypes=32", "--dino.hidden_width=32"]),
    "mae": ("recipes.mae", None, [*PRETRAINING, *RANDOM_INIT, "--mae.decoder_width=32", "--mae.decoder_depth=1"]),
    "distill": ("recipes.distill", "vit", [*PRETRAINING, FROM_EXPORT]),
    "segmentation": ("downstream.segmentation", "dinov2", ["--data.path=<DATASETS>/split", *SEGMENTATION]),
    "segmentation_unsplit": (
        "downstream.segmentation",
        "vit",
        ["--data.path=<DATASETS>/unsplit", *SEGMENTATION, "--views.hazards.background=0"],
    ),
    "cube_rcnn": ("downstream.cube_rcnn", "vit", ["--data.path=<DATASETS>/boxes", FROM_EXPORT, *DETECTION]),
}
TRAINED_EXPORTS = {"barlow": "encoder", "segmentation": "segmenter", "cube_rcnn": "detector"}
"""The runs whose final export is a fixture too: only those have `results` and `depth_kind` in their config."""


def create_encoder(name):
    (timm_name, timm_options), options = ENCODERS[name]
    return rgbd_ssl.create_encoder(timm_name, pretrained=False, timm_options=timm_options, **options)


def record_export(kind, directory):
    """Replaces the tensor values of the export in `directory`, loads it and records its outputs."""
    header, metadata = files.read_header(directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    fixture = {"kind": kind, "config": config, "header": header, "metadata": metadata}
    files.write_export(fixture, directory)
    return fixture | {"outputs": files.compute_outputs(kind, files.load_model(kind, directory))}


def record_segmenters(root):
    from rgbd_ssl.segmentation import Segmenter, two_stage
    from rgbd_ssl.segmentation.config import SegmenterConfig

    classes = {"class_names": files.CLASS_NAMES, "label_values": list(range(len(files.CLASS_NAMES)))}
    for name, (encoder_name, options) in SEGMENTERS.items():
        if all(hasattr(SegmenterConfig, option) for option in options):
            config = SegmenterConfig(side=64, width=16, **classes, **options)
            segmenter = Segmenter(encoder_name and create_encoder(encoder_name), config)
            yield f"segmenter_{name}", record_export("segmenter", segmenter.save_pretrained(root / f"segmenter_{name}"))
    combined = two_stage(*(rgbd_ssl.load_segmenter(root / name) for name in STAGES))
    fixture = record_export("segmenter", combined.save_pretrained(root / "segmenter_two_stage"))
    combined_outputs = files.compute_outputs("segmenter", combined)
    yield "segmenter_two_stage", fixture | {"stages": STAGES, "combined_outputs": combined_outputs}


def record_detectors(root):
    from rgbd_ssl.detection.config import DetectorConfig
    from rgbd_ssl.detection.detector import Detector

    for name, (encoder_name, options) in DETECTORS.items():
        config = DetectorConfig(class_names=files.CLASS_NAMES[1:], category_ids=[3, 7], **DETECTOR_SIZES, **options)
        detector = Detector(create_encoder(encoder_name), config)
        yield f"detector_{name}", record_export("detector", detector.save_pretrained(root / f"detector_{name}"))
    if hasattr(DetectorConfig, "head"):
        config = DetectorConfig(class_names=files.CLASS_NAMES[1:], category_ids=[3, 7], side=48, width=8, hidden=32)
        detector = Detector(create_encoder("vit"), config)
        yield "detector_points", record_export("detector", detector.save_pretrained(root / "detector_points"))


def record_runs(root):
    datasets = files.write_datasets(root / "datasets")
    for name, (script, encoder_name, own_arguments) in RUNS.items():
        if not (Path(rgbd_ssl.__file__).parent / f"{script.replace('.', '/')}.py").exists():
            continue
        directory = root / f"run_{name}"
        encoder = encoder_name and f"encoder_{encoder_name}"
        paths = {"<RUN>": directory, "<DATASETS>": datasets} | ({"<ENCODER>": root / encoder} if encoder else {})
        arguments = [*COMMON_ARGUMENTS, *own_arguments]
        with files.interrupt_after(files.SAVED_STEP):
            files.run_script(script, files.replace_strings(arguments, paths))
        header, metadata = files.read_header(directory / "state.safetensors")
        placeholders = {path: placeholder for placeholder, path in paths.items()}
        config = files.replace_strings(yaml.safe_load((directory / "config.yaml").read_text()), placeholders)
        fixture = {"kind": "run", "script": script, "encoder": encoder, "arguments": arguments}
        fixture |= {"config": config, "header": header, "metadata": metadata}
        files.write_run(fixture, paths)
        (directory / "metrics.jsonl").unlink()
        files.run_script(script, files.replace_strings(arguments, paths))
        metrics = files.read_metrics(directory)
        assert metrics["step"] == list(range(files.SAVED_STEP + 1, files.FINAL_STEP + 1)), f"{name}: {metrics}"
        assert not any(metrics.get("skipped_steps", ())), f"{name} skipped a step: {metrics}"
        yield f"run_{name}", fixture | {"outputs": metrics}
        if kind := TRAINED_EXPORTS.get(name):
            yield f"{kind}_trained", record_export(kind, directory / kind)


def record_release(root):
    """Runs in a process that imports the release from `root`/source. Writes `root`/fixtures.json."""
    assert Path(rgbd_ssl.__file__).is_relative_to(root), f"rgbd_ssl was imported from {rgbd_ssl.__file__}."
    fixtures = {
        f"encoder_{name}": record_export("encoder", create_encoder(name).save_pretrained(root / f"encoder_{name}"))
        for name in ENCODERS
    }
    if "load_segmenter" in rgbd_ssl.__all__:
        fixtures.update(record_segmenters(root))
    if "load_detector" in rgbd_ssl.__all__:
        fixtures.update(record_detectors(root))
    fixtures.update(record_runs(root))
    text = json.dumps(fixtures, allow_nan=False)
    assert root.name not in text, f"A fixture contains the path {root}."
    (root / "fixtures.json").write_text(text)


def run_release(repository, commit):
    """The fixtures of `commit` by name, recorded in a subprocess."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory).resolve()
        source = root / "source"
        source.mkdir()
        archive = subprocess.run(["git", "-C", repository, "archive", commit], check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        for package in ("recipes", "downstream"):  # pyproject.toml installs them inside rgbd_ssl.
            (source / package).rename(source / "rgbd_ssl" / package)
        environment = os.environ | {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(root / "cache")}
        environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "true"}
        command = [sys.executable, Path(__file__).resolve(), f"--record={root}"]
        subprocess.run(command, cwd=root, env=environment, check=True)
        return json.loads((root / "fixtures.json").read_text())


def is_equivalent(first, second):
    """Whether two fixtures have equal files, and outputs that differ only by rounding."""
    output_keys = {"outputs", "combined_outputs"} & first.keys()
    return all(first[key] == second.get(key) for key in first.keys() - output_keys - {"commits"}) and all(
        first[key].keys() == second[key].keys()
        and all(np.allclose(values, second[key][name], rtol=1e-5, atol=1e-6) for name, values in first[key].items())
        for key in output_keys
    )


def add_fixture(path, commit, fixture):
    """Replaces what `path` records for `commit`."""
    variants = files.read_fixtures(path) if path.exists() else []
    variants = [
        variant | {"commits": [other for other in variant["commits"] if other != commit]} for variant in variants
    ]
    for key in {"outputs", "combined_outputs"} & fixture.keys():
        fixture[key] = {name: [round_number(value) for value in values] for name, values in fixture[key].items()}
    if equivalent := next((variant for variant in variants if is_equivalent(variant, fixture)), None):
        equivalent["commits"].append(commit)
    else:
        variants.append({"commits": [commit]} | fixture)
    write_fixtures(path, [variant for variant in variants if variant["commits"]])


def round_number(value):
    return float(f"{value:.7g}") if isinstance(value, float) else value


def write_fixtures(path, variants):
    """Writes compact JSON with one line per field of a header or variant."""
    headers = []
    for variant in variants:
        if variant["header"] not in headers:
            headers.append(variant["header"])
    variants = [variant | {"header": headers.index(variant["header"])} for variant in variants]

    def format_objects(objects):
        lines = ([json.dumps(dict([item]), separators=(",", ":"))[1:-1] for item in entry.items()] for entry in objects)
        return ",".join("{\n" + ",\n".join(entry_lines) + "\n}" for entry_lines in lines)

    path.write_text(f'{{"variants":[{format_objects(variants)}],"headers":[{format_objects(headers)}]}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commits", nargs="*", help="Abbreviated hashes of released commits, oldest first.")
    parser.add_argument("--repository", type=Path, default=Path(__file__).resolve().parents[2])
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        record_release(arguments.record)
        return
    if not arguments.commits:
        parser.error("Give at least one commit.")
    files.FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    for commit in arguments.commits:
        for name, fixture in run_release(arguments.repository, commit).items():
            add_fixture(files.FIXTURE_DIRECTORY / f"{name}.json", commit, fixture)


if __name__ == "__main__":
    main()
