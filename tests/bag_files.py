"""Bags that rosbags writes, with frames whose pixels encode their index."""

import struct
from contextlib import contextmanager

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

SIZE = (24, 32)
START_NS = 1_700_000_000 * 10**9
PERIOD_NS = 33_333_333
COLOUR_TOPIC = "/camera/color/image_raw"
DEPTH_TOPIC = "/camera/depth/image_raw"
STORES = {True: get_typestore(Stores.ROS1_NOETIC), False: get_typestore(Stores.ROS2_HUMBLE)}
STORES[True].register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))


def create_rgb(index, size=SIZE):
    return np.random.default_rng(index).integers(0, 256, (*size, 3), np.uint8)


def create_depth(index, size=SIZE):
    return np.full(size, 1000 + index, np.uint16)


def get_depth_index(frame):
    return round(float(frame.depth.max()) * 1000) - 1000


def encode_rvl(depth):
    """A direct transcription of the paper's scalar encoder."""
    integers = []
    pixels = depth.ravel().tolist()
    previous = 0
    position = 0
    while position < len(pixels):
        start = position
        while position < len(pixels) and not pixels[position]:
            position += 1
        run_start = position
        while position < len(pixels) and pixels[position]:
            position += 1
        integers += [run_start - start, position - run_start]
        for value in pixels[run_start:position]:
            delta = value - previous
            integers.append(2 * delta if delta >= 0 else -2 * delta - 1)
            previous = value
    digits = ""
    for value in integers:
        while value > 7:
            digits += f"{value & 7 | 8:x}"
            value >>= 3
        digits += f"{value:x}"
    digits += "0" * (-len(digits) % 8)
    return b"".join(struct.pack("<I", int(digits[start : start + 8], 16)) for start in range(0, len(digits), 8))


def encode_png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


class BagWriter:
    def __init__(self, writer, is_ros1):
        self.writer = writer
        self.is_ros1 = is_ros1
        self.store = STORES[is_ros1]
        self.connections = {}

    def create_message(self, name, *values, **fields):
        return self.store.types[name.replace("/", "/msg/")](*values, **fields)

    def create_header(self, stamp_ns, frame_id):
        stamp = self.create_message("builtin_interfaces/Time", *divmod(stamp_ns, 10**9))
        return self.create_message("std_msgs/Header", *[0] * self.is_ros1, stamp, frame_id)

    def write_message(self, topic, log_ns, message, suffix=b""):
        name = message.__msgtype__
        if topic not in self.connections:
            self.connections[topic] = self.writer.add_connection(topic, name, typestore=self.store)
        serialise = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        self.writer.write(self.connections[topic], log_ns, bytes(serialise(message, name)) + suffix)

    def write_image(self, topic, stamp_ns, pixels, encoding=None, frame_id="optical", log_ns=None, suffix=b""):
        encoding = encoding or ("rgb8" if pixels.ndim == 3 else "16UC1")
        header = self.create_header(stamp_ns, frame_id)
        data = np.frombuffer(pixels.tobytes(), np.uint8)
        message = self.create_message(
            "sensor_msgs/Image", header, *pixels.shape[:2], encoding, 0, pixels[0].nbytes, data
        )
        self.write_message(topic, log_ns or stamp_ns, message, suffix)

    def write_compressed(self, topic, stamp_ns, data, image_format):
        header = self.create_header(stamp_ns, "optical")
        message = self.create_message("sensor_msgs/CompressedImage", header, image_format, np.frombuffer(data, "u1"))
        self.write_message(topic, stamp_ns, message)

    def write_camera_info(self, topic, focal_length, frame_id="optical", size=SIZE, rectified_focal_length=0):
        intrinsics = np.array([[focal_length, 0, (size[1] - 1) / 2], [0, focal_length, (size[0] - 1) / 2], [0, 0, 1]])
        projection = np.column_stack([intrinsics, np.zeros(3)])
        projection[[0, 1], [0, 1]] = rectified_focal_length
        region = self.create_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        matrices = (np.zeros(5), intrinsics.ravel(), np.eye(3).ravel(), projection.ravel())
        header = self.create_header(START_NS, frame_id)
        message = self.create_message("sensor_msgs/CameraInfo", header, *size, "plumb_bob", *matrices, 0, 0, region)
        self.write_message(topic, START_NS, message)

    def create_transform(self, translation, quaternion=(0, 0, 0, 1)):
        return self.create_message(
            "geometry_msgs/Transform",
            self.create_message("geometry_msgs/Vector3", *translation),
            self.create_message("geometry_msgs/Quaternion", *quaternion),
        )

    def write_transform(self, topic, parent, child, *pose):
        header = self.create_header(START_NS, parent)
        stamped = self.create_message("geometry_msgs/TransformStamped", header, child, self.create_transform(*pose))
        self.write_message(topic, START_NS, self.create_message("tf2_msgs/TFMessage", [stamped]))

    def write_frames(self, indices, colour_topic=COLOUR_TOPIC, depth_topic=DEPTH_TOPIC, frame_id="optical", size=SIZE):
        for index in indices:
            stamp_ns = START_NS + index * PERIOD_NS
            self.write_image(colour_topic, stamp_ns, create_rgb(index, size), frame_id=frame_id)
            self.write_image(depth_topic, stamp_ns + 1_000_000, create_depth(index, size), frame_id=frame_id)


@contextmanager
def create_bag(path, storage="bag", compression=None):
    """`path` is a file for ROS 1, and a directory for the storages mcap and db3."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if storage == "bag":
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 20_000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        yield BagWriter(writer, storage == "bag")


def write_bag(path, indices, storage="bag", compression=None, **options):
    with create_bag(path, storage, compression) as bag:
        bag.write_frames(indices, **options)
    return path
