"""Opening a large bag, its memory at ten times the length, and filling the cache against the libraries' bare decoding.

python benchmarks/recordings.py [--gigabytes 10] [--frames 300]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
from rosbags.highlevel import AnyReader
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore

from rgbd_ssl import open_dataset
from rgbd_ssl.data.cache import cache_dataset
from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.scenes import SceneFrames

SIZE = (480, 640)
RAW_FRAME_BYTES = 5 * SIZE[0] * SIZE[1]
REPEAT_COUNT = 5


def write_bag(path: Path, frame_count: int, is_compressed: bool) -> Path:
    """A generated room with sensor noise at 30 Hz: raw images, or JPEG and compressedDepth."""
    frame = SceneFrames(1, SIZE)[0]
    generator = np.random.default_rng(0)
    rgb = (frame.rgb.permute(1, 2, 0).numpy() + generator.normal(0, 3, (*SIZE, 3))).clip(0, 255).astype(np.uint8)
    depth = (frame.depth[0].numpy() * generator.normal(1000, 1, SIZE)).astype(np.uint16)
    store = get_typestore(Stores.ROS1_NOETIC)
    if is_compressed:
        message_type = "sensor_msgs/msg/CompressedImage"
        depth_data = np.concatenate([np.zeros(12, np.uint8), cv2.imencode(".png", depth)[1]])
        fields: dict[str, tuple[Any, ...]] = {
            "color": ("jpeg", cv2.imencode(".jpg", rgb)[1]),
            "depth": ("16UC1; compressedDepth png", depth_data),
        }
    else:
        message_type = "sensor_msgs/msg/Image"
        fields = {
            name: (*SIZE, encoding, 0, pixels[0].nbytes, pixels.ravel().view(np.uint8))
            for name, encoding, pixels in (("color", "rgb8", rgb), ("depth", "16UC1", depth))
        }
    with Writer(path) as writer:
        connections = {name: writer.add_connection(f"/{name}/image", message_type, typestore=store) for name in fields}
        for index in range(frame_count):
            stamp_ns = 10**18 + index * 33_333_333
            stamp = store.types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
            header = store.types["std_msgs/msg/Header"](index, stamp, "optical")
            for name, values in fields.items():
                message = store.types[message_type](header, *values)
                writer.write(connections[name], stamp_ns, store.serialize_ros1(message, message_type))
    return path


def decode_with_libraries(path: Path) -> None:
    """rosbags and OpenCV, with one thread per core."""

    def decode_message(message: Any) -> None:
        if hasattr(message, "format"):
            cv2.imdecode(message.data[12 * ("Depth" in message.format) :], cv2.IMREAD_UNCHANGED)

    with AnyReader([path]) as reader, ThreadPoolExecutor(len(psutil.Process().cpu_affinity())) as pool:
        messages = (reader.deserialize(data, connection.msgtype) for connection, _, data in reader.messages())
        for _ in pool.map(decode_message, messages, buffersize=64):
            pass


def fill_cache(path: Path) -> None:
    cache_dataset(open_dataset(path), 512, path.with_name("cache"))


def measure_seconds(function: Callable[[Path], None], path: Path) -> tuple[float, float]:
    """Wall time and CPU time."""
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    function(path)
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def measure_opening(path: Path) -> None:
    """Runs in a new process. A first, small bag loads the libraries."""
    open_dataset(path.with_name("small.bag"))[0]
    with path.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    process = psutil.Process()
    start_counters = process.io_counters()
    start_time = time.perf_counter()
    frames = open_dataset(path)
    seconds = time.perf_counter() - start_time
    counters = process.io_counters()
    size = path.stat().st_size
    peak_bytes = max(process.memory_info().rss for _ in frames.subsample_frames(300))
    print(
        f"{size / 1e9:.1f} GB, {len(frames)} frames: opened in {seconds:.2f} s, "
        f"reading {(counters.read_chars - start_counters.read_chars) / size:.2%} of the file "
        f"({(counters.read_bytes - start_counters.read_bytes) / size:.2%} from disk); "
        f"{peak_bytes / 1e6:.0f} MB resident"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="the size of the large bag; 0 skips it")
    parser.add_argument("--frames", type=int, default=300, help="the frames to cache; 0 skips it")
    parser.add_argument("--open", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.open:
        measure_opening(options.open)
        return
    configure_threads()  # As every training script does.
    with tempfile.TemporaryDirectory() as directory:
        write_bag(Path(directory, "small.bag"), 2, is_compressed=False)
        for gigabytes in (options.gigabytes / 10, options.gigabytes) if options.gigabytes else ():
            path = write_bag(Path(directory, "large.bag"), round(gigabytes * 1e9 / RAW_FRAME_BYTES), False)
            subprocess.run([sys.executable, __file__, f"--open={path}"], check=True)
            path.unlink()
        for name, is_compressed in (("JPEG and PNG", True), ("raw", False)) if options.frames else ():
            path = write_bag(Path(directory, f"{name}.bag"), options.frames, is_compressed)
            timings = []
            for _ in range(REPEAT_COUNT):
                timings.append([measure_seconds(function, path) for function in (decode_with_libraries, fill_cache)])
                shutil.rmtree(path.with_name("cache"))
            for clock, (bare_ms, cache_ms) in zip(
                ("wall", "CPU"), np.min(timings, axis=0).T * 1000 / options.frames, strict=True
            ):
                print(f"{name}, {clock} time per frame: {cache_ms:.1f} ms, {cache_ms / bare_ms:.2f}× {bare_ms:.1f} ms")


if __name__ == "__main__":
    main()
