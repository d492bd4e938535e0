"""The distribution: built, installed, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from toy_model import load_events

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def run_command(*command, **options):
    process = subprocess.run(command, text=True, capture_output=True, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the checkout's files, with its uncommitted changes."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is not a git checkout")
    directory = tmp_path_factory.mktemp("repository")
    git = "git", "--git-dir", directory / ".git", "--work-tree", CHECKOUT
    run_command("git", "init", directory)
    run_command(*git, "add", "--all", cwd=CHECKOUT)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run_command(*git, *identity, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    run_command("git", "checkout", ".", cwd=directory)
    return directory


def install_package(requirement, site):
    options = "--no-deps", "--no-compile", "--target", site
    run_command(sys.executable, "-m", "pip", "install", *options, requirement)
    return site


@pytest.fixture(scope="module")
def site(repository, tmp_path_factory):
    """The directory into which a wheel was installed. The wheel is built from an sdist."""
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "build", "--outdir", directory, repository)
    (wheel,) = directory.glob("*.whl")
    return install_package(wheel, directory / "site")


def read_installed_files(site):
    """Map each installed path to its content, excluding caches and pip's source metadata."""
    return {
        path.relative_to(site): path.read_bytes()
        for path in site.rglob("*")
        if path.is_file() and not {"__pycache__", "RECORD", "direct_url.json"} & {*path.parts}
    }


def test_a_git_url_installs_the_same_files_as_a_wheel(repository, site, tmp_path):
    """With identical files, the minute-long demo needs to run from only one installation."""
    from_git = read_installed_files(install_package(f"git+{repository.as_uri()}", tmp_path))
    assert Path("bin/lfmmi-train") in from_git
    assert from_git == read_installed_files(site)


def test_the_demo_runs_once_installed(site, tmp_path):
    # Reuse the kernels that other tests have compiled. Numba checks the hash of each source file.
    for cached in CHECKOUT.glob("lfmmi_plugin/**/*.nb[ic]"):
        (target := site / cached.relative_to(CHECKOUT)).parent.mkdir(exist_ok=True)
        shutil.copy(cached, target)

    run_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = (
        "import lfmmi_plugin.configs as c, lfmmi_plugin.recipes as r; print(c.__file__, r.__file__)"
    )
    assert run_command(sys.executable, "-c", code, **run_options).count(str(site)) == 2
    stdout = run_command(site / "bin/lfmmi-train", "recipe=demo", "out=run", **run_options)

    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["test/wer"] < 0.05
    assert f"Test WER: {results['test/wer']:.2%}" in stdout
    assert results["test_exit/audio_saved"] > 0.05
    assert "With early exit" in stdout
    assert stdout.endswith("tensorboard --logdir run\n")
    assets = [*site.glob("lfmmi_plugin/visualization/**/*.js"), *site.glob("**/page.css")]
    assert len(assets) == 3
    assert "[tensorboard_plugins]" in next(site.glob("*/entry_points.txt")).read_text()
    tags = load_events(tmp_path / "run/tensorboard/version_0").Tags()
    assert "val/wer" in tags["scalars"]
    assert sum(tag.startswith("val/curves/") for tag in tags["images"]) == 5
