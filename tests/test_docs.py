"""The docs' commands and snippets, in reading order, on tiny frames and a tiny encoder."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from bag_files import COLOUR_TOPIC, create_bag
from helpers import ROOT, SMALL, create_colour, create_millimetres, run_script, save_array

import rgbd_ssl
from rgbd_ssl import cli

PAGES = ["README.md", *(f"docs/{name}.md" for name in ("training", "data", "encoders", "methods"))]
PAGES += [f"docs/{name}.md" for name in ("segmentation", "robustness", "detection", "benchmarks")]
LINKED_PAGES = ("*.md", "docs/*.md", "checkpoints/README.md")
TESTED_ELSEWHERE = re.compile(
    r"^make |^pip |train\.tracker|push |add-depth|--multi_gpu|SBATCH|benchmarks/|study\.py|RECIPE|FLAGS|nyuv2"
)
TINY_RUN_FLAGS = {
    "recipes.barlow": ["--views.size=32", "--anchor.side=48", f"--barlow.width={SMALL['barlow']['barlow.width']}"],
    "downstream.segmentation": ["--segmenter.side=48", "--segmenter.width=16"],
    "downstream.cube_rcnn": ["--detector.width=8", "--detector.hidden=16", "--detector.queries=4"],
    "downstream.search": ["--search.trials=1", "--search.epochs=1"],
}


def read_code_blocks(page):
    return re.findall(r"```(bash|python|json)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def build_tiny_run_flags(module, arguments, export):
    if module not in TINY_RUN_FLAGS:
        return []
    encoder_flags = [] if {"--segmenter.model", "--start.model"} & set(arguments) else [f"--encoder.name={export}"]
    return [*encoder_flags, "--train.steps=2", *TINY_RUN_FLAGS[module]]


def run_command(words, export):
    if words[:2] == ["rgbd-ssl", "pretrain"]:
        cli.main(["pretrain", *build_tiny_run_flags("recipes.barlow", words, export), *words[2:]])
    elif words[:2] == ["rgbd-ssl", "scenes"]:
        cli.main([*words[1:], "--size", "48", "64"])
    elif words[0] == "rgbd-ssl":
        cli.main(words[1:])
    elif words[1] == "-c":
        subprocess.run([sys.executable, *words[1:]], check=True)
    else:
        script, *arguments = words[3 if words[:3] == ["accelerate", "launch", "-q"] else 1 :]
        module = script.removesuffix(".py").replace("/", ".")
        run_script(module, [*build_tiny_run_flags(module, arguments, export), *arguments])


def test_commands_and_snippets_run(dataset, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rgbd_ssl.scenes.sets.generate_scene_set.__defaults__", ((48, 48), (4, 1), 0))
    monkeypatch.setattr("rgbd_ssl.detection.data.SCENE_COUNTS", (4, 1))
    create_encoder = rgbd_ssl.create_encoder
    monkeypatch.setattr(rgbd_ssl, "create_encoder", lambda name, **_: create_encoder(name, False), raising=False)
    for name in ("my-frames", "labelled-frames"):
        (shutil.copytree(dataset, tmp_path / name) / "intrinsics.txt").write_text("53 53 31.5 23.5")
    with create_bag(tmp_path / "robot.bag") as bag:
        bag.write_camera_info(COLOUR_TOPIC.rpartition("/")[0] + "/camera_info", focal_length=30)
        bag.write_frames(range(6))
    example_count = 0
    for page in PAGES:
        namespace = {"__name__": "snippet", "torch": torch}
        for language, text in read_code_blocks(page):
            if language == "python":
                exec(text, namespace)
                example_count += 1
            for line in (
                text.replace("\\\n", " ").splitlines() if language == "bash" and "--multi_gpu" not in text else ()
            ):
                if not TESTED_ELSEWHERE.search(line):
                    run_command(shlex.split(line, comments=True), export)
                    example_count += 1
    assert example_count > 30 and (tmp_path / "checkpoints/robustness/report.html").is_file()


def test_the_example_box_list_opens(tmp_path):
    (text,) = (text for language, text in read_code_blocks("docs/detection.md") if language == "json")
    save_array(tmp_path / "rgb/0.png", create_colour(size=(480, 640)))
    save_array(tmp_path / "depth/0.png", create_millimetres(1900, (480, 640)))
    (tmp_path / "boxes.json").write_text(text)
    expected = json.loads(text)["frames"][0]["boxes"][0]["size"]
    assert rgbd_ssl.open_dataset(tmp_path, "train")[0].boxes.sizes[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "page", [str(path.relative_to(ROOT)) for pattern in LINKED_PAGES for path in sorted(ROOT.glob(pattern))]
)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert target.is_file()
        assert not anchor or anchor in slugs
