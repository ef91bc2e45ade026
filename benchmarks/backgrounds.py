"""The HiDANet table of Benschop's thesis: binary foreground, trained on each background and tested on each.

    python benchmarks/backgrounds.py [--steps 150] [--side 128]

Scores are the foreground's IoU. HiDANet's both, colour and depth are its fused, colour and depth outputs.
"""

import argparse
import itertools
from pathlib import Path

from script_runs import train_and_read_results

from rgbd_ssl import load_segmenter
from rgbd_ssl.devices.selection import get_default_device
from rgbd_ssl.files import write_text
from rgbd_ssl.scenes.objects import OBJECT_CLASSES
from rgbd_ssl.scenes.sets import BASE_SET, generate_scene_set
from rgbd_ssl.segmentation import evaluate
from rgbd_ssl.segmentation.experiments.study import THESIS_RECIPE
from rgbd_ssl.serialisation.markdown import format_markdown_table

BACKGROUNDS = {"white": BASE_SET, "coloured": "coloured", "textured": "textured"}
MODELS = {"hidanet": [*THESIS_RECIPE, "--segmenter.model=hidanet"], "ours": []}
TEST_FRAME_COUNT = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="of each run (%(default)s)")
    parser.add_argument("--side", type=int, default=128, help="the models' input size (%(default)s)")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/backgrounds"), help="(%(default)s)")
    options = parser.parse_args()
    table = {}
    for (model, model_flags), (trained_on, scene_set) in itertools.product(MODELS.items(), BACKGROUNDS.items()):
        directory = options.output / f"{model}_{trained_on}"
        flags = [*model_flags, f"--scenes={scene_set}", f"--background={OBJECT_CLASSES[0]}"]
        flags += [f"--train.steps={options.steps}", f"--segmenter.side={options.side}"]
        train_and_read_results("downstream.segmentation", flags, directory)
        segmenter = load_segmenter(directory).to(get_default_device())
        for inputs in segmenter.get_scored_inputs():
            table[f"{model}, trained on {trained_on}, {inputs}"] = {
                tested_on: evaluate(segmenter, generate_scene_set(name)[1][:TEST_FRAME_COUNT], inputs)["per_class"][1][
                    "IoU"
                ]
                for tested_on, name in BACKGROUNDS.items()
            }
        write_text(options.output / "backgrounds.md", "\n".join([*format_markdown_table(table), ""]))
    print("\n".join(format_markdown_table(table)))


if __name__ == "__main__":
    main()
