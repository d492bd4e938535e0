"""The rules of CONTRIBUTING.md that a program can check."""

import ast
import inspect
import re
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import lfmmi_plugin

ROOT = Path(__file__).parents[2]
LAYERS = [
    {"compat", "files", "utils"},
    {"visualization"},
    {"k2"},
    {"language"},
    {"graphs"},
    {"inputs"},
    {"forward_backward"},
    {"alignment"},
    {"checkpoint", "loss"},
    {"decoding"},
    {"early_exit"},
    {"callbacks"},
    {"configs", "recipes"},
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
FIRST_ALLOWED_LAYER = {
    "pytorch_lightning": "callbacks",
    "lightning": "callbacks",
    "hydra": "recipes",
    "omegaconf": "recipes",
    "lhotse": "recipes",
}


def iterate_imports():
    """Yield the location, the layer and the qualified name of every import, also in functions."""
    for directory, prefix in ("lfmmi_plugin", ()), ("recipes", ("lfmmi_plugin",)):
        for path in (ROOT / directory).rglob("*.py"):
            parts = (*prefix, *path.relative_to(ROOT).with_suffix("").parts)
            if parts[1] == "__init__":  # The root package re-exports names from all layers.
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    name_prefix = ""
                elif isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    name_prefix = resolve_name(relative, ".".join(parts[:-1])) + "."
                else:
                    continue
                for alias in node.names:
                    yield f"{path}:{node.lineno}", parts[1], name_prefix + alias.name


def get_min_depth(name):
    """Return the depth of the first layer that may import `name`."""
    package, *submodules = name.split(".")
    if package == "lfmmi_plugin":
        # A name that the root package re-exports counts as the last layer.
        return DEPTH.get(submodules[0] if submodules else "", DEPTH["recipes"])
    return DEPTH[FIRST_ALLOWED_LAYER[package]] if package in FIRST_ALLOWED_LAYER else 0


def test_no_layer_imports_a_later_one():
    imports = list(iterate_imports())
    assert {layer for _, layer, _ in imports} == set(DEPTH) - {"configs"}
    assert [
        (location, name) for location, layer, name in imports if get_min_depth(name) > DEPTH[layer]
    ] == []


def test_the_package_never_raises_a_plain_value_error():
    """The commands report a `ValueError` that is not an `LFMMIError` as a bug."""
    paths = [*(ROOT / "lfmmi_plugin").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]
    calls = [
        (path.name, node.lineno)
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "ValueError"
    ]
    assert calls == []


def test_private_apis_are_used_only_in_compat():
    pattern = re.compile(r"numba\.core|torch\._[A-Za-z]|trainer\._[a-z]")
    paths = [*(ROOT / "lfmmi_plugin").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]
    directories = {path.parent.name for path in paths if pattern.search(path.read_text("utf-8"))}
    assert directories == {"compat"}


def test_no_test_module_imports_another():
    pattern = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert [p.name for p in (ROOT / "tests").rglob("*.py") if pattern.search(p.read_text())] == []


@pytest.mark.parametrize("name", lfmmi_plugin.__all__)
def test_public_api_has_examples_docstrings_and_explicit_keywords(name):
    """A public object has a doctest, and its methods have docstrings and no `**kwargs`."""
    item = getattr(lfmmi_plugin, name)
    assert ">>>" in item.__doc__
    attributes = [member for key, member in vars(item).items() if not key.startswith("_")]
    members = [getattr(member, "__func__", member) for member in attributes]
    functions = [member for member in members if inspect.isfunction(member)]
    docstrings = (inspect.getdoc(getattr(item, member.__name__)) for member in functions)
    assert all(docstrings)
    for function in functions + [item] * (name != "LFMMIError"):
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds or function.__name__.startswith("on_")


def test_public_names_import_from_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        for name in (
            "lfmmi_plugin/__init__.py",
            "lfmmi_plugin/utils/__init__.py",
            "lfmmi_plugin/utils/validation.py",
            "lfmmi_plugin/compat/__init__.py",
            "lfmmi_plugin/compat/old_pickles.py",
        ):
            archive.write(ROOT / name, name)
    code = "import sys; sys.path.insert(0, 'code.zip'); from lfmmi_plugin import LFMMIError"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, check=True)
