import gc
import os
import socket
import tempfile

# Set before the libraries read them. Exact comparisons need the CPU; test_gpu.py unsets ACCELERATE_USE_CPU.
_cache_directory = tempfile.TemporaryDirectory(prefix="rgbd-ssl-tests")
os.environ.update(HF_HOME=_cache_directory.name, XDG_CACHE_HOME=_cache_directory.name)
os.environ.update(HF_HUB_OFFLINE="1", ACCELERATE_USE_CPU="true")

if (_worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # Training uses every core in its affinity mask, so two unpinned workers would oversubscribe the CPU.
    _cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, _cores[int(_worker[2:]) % len(_cores) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])])

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import SHARED, build_segmenter_flags, create_tiny_encoder, run_script, write_dataset  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


SLOWEST_MODULES = {"test_failures", "test_processes", "test_cube_rcnn", "test_docs", "test_comparison_models"}


def pytest_collection_modifyitems(items):
    # These start first, so that no worker ends up alone with one of them.
    items.sort(key=lambda item: item.path.stem not in SLOWEST_MODULES)


def pytest_collection_finish():
    # Otherwise each full garbage collection traverses the millions of objects of the imported libraries.
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real frames in ../shared/data are missing")
    return SHARED


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """20 training and 4 validation frames of two sizes, with labels."""
    return write_dataset(tmp_path_factory.mktemp("dataset"), 24, val=4)


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    torch.manual_seed(1)
    return create_tiny_encoder().save_pretrained(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="session")
def segmenters(dataset, export, tmp_path_factory):
    """The runs both/, colour/ and depth/."""
    directory = tmp_path_factory.mktemp("segmenters")
    for inputs, steps in (("both", 120), ("colour", 10), ("depth", 10)):
        flags = f"--inputs={inputs}", f"--train.steps={steps}", "--optimiser.lr=2e-3", "--optimiser.head_lr=5e-3"
        run_script("downstream.segmentation", build_segmenter_flags(dataset, export, directory / inputs, *flags))
    return directory


@pytest.fixture
def port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
