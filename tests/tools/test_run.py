"""Tests ./run and tools/make_env.py in a toy checkout, whose lock names a home-made wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAINER = """
import json, os, sys, time, toy
print(json.dumps({"toy": toy.VERSION, "args": sys.argv[1:], "cwd": os.getcwd(), "file": __file__}))
sys.stdout.flush()
time.sleep(60 if "--wait" in sys.argv else 0)
sys.exit(3 if "--fail" in sys.argv else 0)
"""


class Checkout:
    def __init__(self, root):
        self.root = root

    def Pin(self, version):
        (self.root / "requirements.lock").write_text(f"nvidia-toy==1\ntoy=={version}\n")

    def Start(self, *args, cwd=None, program=None, **env):
        offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
        wheels = {"PIP_FIND_LINKS": (self.root / "wheels").as_uri()}
        return subprocess.Popen(
            [program or self.root / "run", *args],
            cwd=cwd or self.root,
            env={"PATH": os.environ["PATH"], "PYTHON": sys.executable} | offline | wheels | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def Run(self, *args, status=0, **options):
        return Finish(self.Start(*args, **options), status)


def Finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return json.loads(out or "null"), err


def WriteWheel(folder, version, name="toy"):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version}")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", f"{name}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n")


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """A checkout, and what two simultaneous first calls printed."""
    checkout = Checkout(tmp_path_factory.mktemp("first"))
    for folder in ("lingo", "tools", "wheels"):
        (checkout.root / folder).mkdir()
    for name in ("run", "tools/make_env.py"):
        shutil.copy(ROOT / name, checkout.root / name)
    (checkout.root / "lingo/trainer.py").write_text(TRAINER)
    for version in (1, 2):
        WriteWheel(checkout.root / "wheels", version)
    WriteWheel(checkout.root / "wheels", 1, "nvidia_toy")
    checkout.Pin(1)
    return checkout, [Finish(process) for process in [checkout.Start(), checkout.Start()]]


@pytest.fixture
def checkout(first_use, tmp_path):
    return Checkout(shutil.copytree(first_use[0].root, tmp_path / "my lingo", symlinks=True))


@pytest.mark.slow
def test_two_first_calls_install_once(first_use):
    _, results = first_use
    assert [out["toy"] for out, _ in results] == [1, 1]
    assert sum(err.count("Installing") for _, err in results) == 1


def test_later_calls_are_silent_from_any_folder_and_through_a_link(checkout, tmp_path):
    (tmp_path / "toy.py").write_text("raise SystemExit('shadowed by a file of the user')")
    (tmp_path / "link").symlink_to("my lingo/run")
    out, err = checkout.Run("--a=b c", "", cwd=tmp_path, program="./link", PYTHON="unused")
    assert (out["args"], Path(out["cwd"]), err) == (["--a=b c", ""], tmp_path, "")
    assert Path(out["file"]) == checkout.root / "lingo/trainer.py"


def test_status_and_signals_are_the_trainers(checkout):
    checkout.Run("--fail", status=3)
    with checkout.Start("--wait") as process:
        process.stdout.readline()
        process.terminate()
        assert process.communicate(timeout=30) == ("", "")  # An orphan would keep these open.
    assert process.returncode == -signal.SIGTERM


def test_exec_runs_in_the_environment(checkout):
    assert checkout.Run("exec", "python", "-c", "import toy; print(toy.VERSION)") == (1, "")


def test_the_environment_has_a_lingo_command_that_runs_its_own_checkout(checkout, tmp_path):
    command = checkout.root / ".venv/bin/lingo"  # The checkout is a copy of another.
    for out, err in (
        checkout.Run("exec", "lingo", "--a", cwd=tmp_path),
        checkout.Run("--a", cwd=tmp_path, program=command),
    ):
        assert (out["args"], Path(out["cwd"]), err) == (["--a"], tmp_path, "")
        assert Path(out["file"]) == checkout.root / "lingo/trainer.py"


@pytest.mark.slow
def test_a_changed_lock_is_installed_and_a_failure_is_not_forgotten(checkout):
    checkout.Pin(3)
    _, err = checkout.Run(status=1)
    assert "toy==3" in err and "Could not install" in err and "Traceback" not in err
    assert not (checkout.root / ".venv/requirements.installed").exists()
    checkout.Pin(2)
    assert checkout.Run()[0]["toy"] == 2


@pytest.mark.slow
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without the driver")
def test_cuda_is_installed_only_where_there_is_a_driver(checkout, tmp_path):
    assert not list(checkout.root.rglob("nvidia_toy.py"))
    (tmp_path / "nvidia-smi").touch(0o755)
    with_driver = f"{tmp_path}:{os.environ['PATH']}"
    assert "and CUDA" in checkout.Run(PATH=with_driver)[1]
    assert list(checkout.root.rglob("nvidia_toy.py"))
    assert checkout.Run(PATH=with_driver)[1] == checkout.Run()[1] == ""


@pytest.mark.slow
def test_a_package_that_was_half_installed_is_redone(checkout):
    venv = checkout.root / ".venv"
    for name in ("requirements*.installed", "toy.py", "toy-1.dist-info/INSTALLER"):
        for path in list(venv.rglob(name)):
            path.unlink()
    assert checkout.Run()[0]["toy"] == 1


def test_an_unsuitable_python_is_named(checkout):
    shutil.rmtree(checkout.root / ".venv")
    old = checkout.root / "old-python"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.9.2\n')
    old.chmod(0o755)
    _, err = checkout.Run(status=2, PYTHON=str(old))
    assert "needs Python 3.11" in err and "is Python 3.9.2" in err
    assert not (checkout.root / ".venv").exists()
