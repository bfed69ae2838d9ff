"""Tests that the wheel is whole, and that the files which repeat a fact agree."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_wheel_is_pure_and_holds_all_of_the_package(tmp_path):
    pytest.importorskip("hatchling", reason="The wheel is built with hatchling; use ./run test.")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (path,) = tmp_path.glob("lingo-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        (entry_points,) = (wheel.read(n) for n in names if n.endswith("/entry_points.txt"))
    assert b"lingo = lingo.trainer:main" in entry_points
    assert names >= {
        "lingo/py.typed",
        "lingo/tasks/image/mnist_sample/README.md",
        "lingo/tasks/image/mnist_sample/mnist.npz",
        *(source.relative_to(ROOT).as_posix() for source in ROOT.glob("lingo/**/*.py")),
    }
    assert all(name.startswith(("lingo/", "lingo-")) for name in names)


def test_lock_pins_what_pyproject_asks_for():
    lock = (ROOT / "requirements.lock").read_text()
    assert "://" not in lock
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.MULTILINE))
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    for line in (*project["dependencies"], *extras, *config["dependency-groups"]["dev"]):
        wanted = Requirement(line)
        name = canonicalize_name(wanted.name)
        if name != project["name"]:
            assert name in pins and pins[name] in wanted.specifier, f"Update the lock for {line}."


def test_every_bazel_flag_has_its_short_name():
    aliases = re.findall(r"--flag_alias=(\w+)=//lingo:\1$", (ROOT / ".bazelrc").read_text(), re.M)
    flags = re.search(r"FLAGS = \[(.*?)\]", (ROOT / "lingo/BUILD").read_text(), re.DOTALL)
    assert aliases == re.findall(r"\w+", flags[1])
