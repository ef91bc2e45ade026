"""`rgbd-ssl scenes --sets` at 400×400, against Pillow decoding and encoding the same files.

python benchmarks/scene_sets.py
"""

import tempfile
from functools import partial
from pathlib import Path

from features import measure_seconds, time_codec

from rgbd_ssl import cli

TRAINING_FRAME_COUNT = 12


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_seconds(partial(cli.main, ["scenes", directory, "--sets", f"--count={TRAINING_FRAME_COUNT}"]))
        frame_count = len(list(Path(directory).glob("*/rgb/*.png")))
        codec_seconds = time_codec(Path(directory, "midway"), frame_count, encode=True)
    print(
        f"{frame_count} frames at {frame_count / seconds:.1f} frames/s, "
        f"{seconds / codec_seconds:.1f}× the time of the PNG codec alone"
    )


if __name__ == "__main__":
    main()
