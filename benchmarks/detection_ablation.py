"""The claims of RGB-D Cube R-CNN (Piekenbrinck et al.), tested on real boxes at one budget for every row.

    python benchmarks/detection_ablation.py BOXES [--starts barlow=RUN dino=RUN] [--flags "--train.steps 600"]

Results accumulate in OUTPUT, and the same command resumes.
"""

import argparse
import shlex
from pathlib import Path

from script_runs import train_and_read_results

from rgbd_ssl.errors import exit_on_user_error, require
from rgbd_ssl.files import write_text
from rgbd_ssl.serialisation.markdown import format_markdown_table

SWIN = "--encoder.name=swin_tiny_patch4_window7_224.ms_in1k"
COLOUR = ["--inputs=colour", "--detector.head=points"]
ROWS = {
    "timm": [],
    "colour": COLOUR,
    "no-dropout": ["--config=mix_0_0_100"],
    "late-fusion": ["--encoder.fusion=late_shared"],
    "paper-head": ["--detector.distance=virtual", "--views.variants=0"],
    "swin": [SWIN],
    "swin-colour": [SWIN, *COLOUR],
}


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("boxes", help="a dataset with 3D boxes, and a training and a scored split")
    parser.add_argument(
        "--starts", nargs="+", default=[], metavar="NAME=ENCODER", help="a row for each pretrained encoder"
    )
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS), help="the rows that start from timm")
    parser.add_argument("--flags", default="", help="flags for every run, in one argument")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/detection_ablation"), help="(%(default)s)")
    options = parser.parse_args()
    rows = {name: ROWS[name] for name in options.rows}
    for start in options.starts:
        name, separator, encoder = start.partition("=")
        require(separator and name.isidentifier(), f"--starts takes NAME=ENCODER, got {start!r}.")
        rows[name] = [f"--encoder.name={encoder}"]
    table = {}
    for name, flags in rows.items():
        flags = [f"--data.path={options.boxes}", *shlex.split(options.flags), *flags]
        scores = train_and_read_results("downstream.cube_rcnn", flags, options.output / name)["scores"]
        all_inputs, *single_inputs = scores
        table[name] = {metric: scores[all_inputs][metric] for metric in ("AP2D", "AP3D", "AP3D@25", "AP3D@50")}
        table[name] |= {f"AP3D, {inputs} alone": scores[inputs]["AP3D"] for inputs in single_inputs}
        write_text(options.output / "ablation.md", "\n".join([*format_markdown_table(table), ""]))
    print("\n".join(format_markdown_table(table)))


if __name__ == "__main__":
    main()
