"""The package's import order, and the concerns that have one location."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from helpers import ROOT, create_tiny_segmenter

LAYERS = [
    "errors", "lazy", "files", "console", "compat", "devices", "formats", "outputs", "config", "geometry", "data",
    "visualisation", "scenes", "augment", "serialisation", "encoders", "modules", "evaluation", "export", "training",
    "plans", "methods", "pretraining", "finetuning", "detection", "segmentation", "live", "timm_models",
    "transformers_models", "cli",
]  # fmt: skip
TASK_PACKAGES = {"pretraining", "detection", "segmentation"}
TRAINING_LIBRARIES = ("lightly", "datasets", "accelerate", "tensorboard", "matplotlib", "h5py", "jsonargparse")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "rgbd_ssl").rglob("*.py")
}


def list_imports(source, package="rgbd_ssl"):
    """Dotted names of every import statement, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def find_imported_modules(module):
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    names = [name for name in list_imports(path.read_text(), package) if name.partition(".")[0] == "rgbd_ssl"]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names if name != "rgbd_ssl.__version__"}


def get_layer(module):
    """The root package exports from every layer, so it has none."""
    return (module + ".").split(".")[1]


def find_matches(pattern, allowed_layer):
    paths = [path for module, path in MODULES.items() if get_layer(module) != allowed_layer]
    paths += [*(ROOT / "recipes").glob("*.py"), *(ROOT / "downstream").glob("*.py")]
    return [f"{path.name}: {match[0]}" for path in paths for match in re.finditer(pattern, path.read_text())]


def test_every_import_form_is_detected():
    source = "import rgbd_ssl.cli\ndef run():\n    from . import data\n    from rgbd_ssl.export import onnx"
    assert set(list_imports(source)) == {"rgbd_ssl.cli", "rgbd_ssl.data", "rgbd_ssl.export.onnx"}


def test_layers_import_only_from_earlier_layers():
    assert {get_layer(module) for module in MODULES} == {"", *LAYERS}
    violations = []
    for module in MODULES.keys() - {"rgbd_ssl"}:
        layer = get_layer(module)
        allowed = set(LAYERS[: LAYERS.index(layer) + 1])
        if layer in TASK_PACKAGES:
            allowed -= TASK_PACKAGES - {layer}
        violations += [(module, name) for name in find_imported_modules(module) if get_layer(name) not in allowed]
    assert sorted(violations) == []


def test_imports_have_no_cycle():
    graph = {module: find_imported_modules(module) - {module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_devices_tests_a_device_type():
    assert find_matches(r"device\.type (==|!=|in )|\.is_(cuda|cpu|mps)\b|torch\.(cuda|backends)\.", "devices") == []


def test_only_compat_uses_private_library_names():
    pattern = r"(?<!self)(?<!cls)(?<!\(\))(?<=[\w\])])\._(?!_|replace\b|asdict\b|fields\b|SubParsersAction)\w+"
    assert find_matches(pattern, "compat") == []


def test_the_library_logs_instead_of_printing():
    assert [path.name for path in MODULES.values() if re.search(r"(?<![\w.])print\(", path.read_text())] == []


@pytest.mark.parametrize("loader", ["load_encoder", "load_segmenter"])
def test_loading_imports_no_reader_or_training_library(loader, export, tmp_path):
    directory = export if loader == "load_encoder" else create_tiny_segmenter().save_pretrained(tmp_path)
    code = f"import sys, rgbd_ssl; rgbd_ssl.{loader}(sys.argv[1]); rgbd_ssl.load_detector; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, directory], check=True, capture_output=True, text=True)
    forbidden = {*TRAINING_LIBRARIES, "rgbd_ssl.data.readers", "rgbd_ssl.training"}
    if loader == "load_encoder":  # A segmenter's classes use the label decoder's colour codes.
        forbidden.add("rgbd_ssl.data.decoders")
    assert forbidden.intersection(result.stdout.split()) == set()


def test_the_wheel_lists_every_package():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {module for module, path in MODULES.items() if path.stem == "__init__"}
    assert packages | {"rgbd_ssl.recipes", "rgbd_ssl.downstream"} == set(listed_packages)
