"""Runs the `lingo` command on the models of toy.py, in this process or in one of its own."""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import lingo
from lingo import model_registry, trainer
from lingo.core import locks
from lingo.runs import user_code

TOY = Path(__file__).with_name("toy.py")
collect_ignore = [TOY.name]


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(self.out.splitlines()[-1])

    def Says(self, *phrases):
        for phrase in phrases:
            assert str(phrase) in self.err, self.err
        return self

    def Check(self, status):
        assert self.status == status, self.err
        if status == 2:
            assert "Traceback" not in self.err, self.err
            assert len(self.err[self.err.index("Error: ") :].splitlines()) <= 8, self.err
            assert not self.out
        return self


def _Main(*flags, status=0):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            code = trainer.main([str(flag) for flag in flags])
        except SystemExit as stop:
            code = stop.code
    return Outcome(code, out.getvalue(), err.getvalue()).Check(status)


class Process:
    """The command in a process that is killed if it hangs."""

    def __init__(self, flags, pause):
        env = os.environ | {"PYTHONPATH": str(Path(lingo.__file__).parents[1])}
        del env["TF_CPP_MIN_LOG_LEVEL"]
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "lingo.trainer", *flags],
            env=env | ({"TOY_PAUSE": pause} if pause else {}),
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )
        self.lines = []
        self._watchdog = threading.Timer(300, self.popen.kill)
        self._watchdog.start()

    def WaitFor(self, phrase):
        for line in self.popen.stderr:
            self.lines.append(line)
            if phrase in line:
                return self
        raise AssertionError(f"It ended without saying {phrase!r}:\n{''.join(self.lines)}")

    def Finish(self, status=0):
        """Lets it go on, if it is paused, and waits for its end."""
        self.popen.stdin.close()
        err, out = "".join([*self.lines, *self.popen.stderr]), self.popen.stdout.read()
        return Outcome(self.popen.wait(), out, err).Check(status)

    def Close(self):
        self._watchdog.cancel()
        with self.popen:
            self.popen.kill()


@dataclasses.dataclass
class Run:
    """A run's folder, and the model that commands on it name. None gives `--logdir` alone."""

    path: Path
    model: str | None
    cleanup: contextlib.ExitStack

    def __call__(self, *words, status=0):
        """Runs the command here. A word that is not a flag is an override."""
        return _Main(*self._Flags(words), status=status)

    def Start(self, *words, pause=None):
        process = Process(self._Flags(words), pause)
        self.cleanup.callback(process.Close)
        return process.WaitFor("paused") if pause else process

    def As(self, model):
        return dataclasses.replace(self, model=model)

    def CopyTo(self, folder):
        return dataclasses.replace(self, path=shutil.copytree(self.path, folder / "copy"))

    def Steps(self):
        return sorted(int(p.stem[5:]) for p in (self.path / "train").glob("ckpt-*.index"))

    def Prefix(self, step):
        return self.path / "train" / f"ckpt-{step:08d}"

    def Tensors(self, step=None):
        """A checkpoint, or the one that TensorFlow takes for the newest, by TensorFlow's reader."""

        def Read(path):
            reader = tf.train.load_checkpoint(str(path))
            return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

        tensors = Read(self.path / "train" if step is None else self.Prefix(step))
        base = tensors.get("lingo/base")
        return Read(self.path / "train" / base.decode()) | tensors if base else tensors

    def Lines(self, job="train", name="metrics.jsonl"):
        return [json.loads(line) for line in (self.path / job / name).read_text().splitlines()]

    def Column(self, name, job="train"):
        return [line[name] for line in self.Lines(job)]

    def Contents(self):
        paths = (p for p in self.path.rglob("*") if p.is_file() and p.name not in locks.FILE_NAMES)
        return {path: path.read_bytes() for path in paths}

    def AssertSameAs(self, other):
        def Bits(run):
            return {name: np.asarray(value).tobytes() for name, value in run.Tensors().items()}

        assert Bits(self) == Bits(other)
        for path in other.path.glob("*/metrics.jsonl"):
            job = path.parent.name  # A run that ended sooner on its way was scored there too.
            assert [x for x in self.Lines(job) if x["step"] in other.Column("step", job)] == (
                other.Lines(job)
            )
        assert self.Column("step") == list(range(1, self.Steps()[-1] + 1))

    def _Flags(self, words):
        flags = [w if w.startswith("--") else f"--model_params_override={w}" for w in words]
        model = [f"--model={self.model}"] if self.model else []
        imports = [f"--model_imports={TOY}"] if str(self.model).startswith("toy.") else []
        return [*model, *imports, f"--logdir={self.path}", *flags]


@pytest.fixture(scope="session")
def main():
    """`main(*flags, status=0)` runs the command with just these flags."""
    return _Main


@pytest.fixture(scope="module")
def _toy_module():
    user_code.Import([str(TOY)])
    yield sys.modules["toy"]
    del sys.modules["toy"]  # Other tests go through every registered model.
    for name in [name for name in model_registry._registered if name.startswith("toy.")]:
        del model_registry._registered[name]


@pytest.fixture
def toy(_toy_module):
    """The module toy.py, with nothing heard and nothing staged."""
    for staged in (_toy_module.EVENTS, _toy_module.FAULTS, _toy_module.Spy.ACTIONS):
        staged.clear()
    yield _toy_module
    _toy_module.FAULTS.clear()
    _toy_module.Spy.ACTIONS.clear()


@pytest.fixture(scope="module")
def new_run(_toy_module, tmp_path_factory):
    """`new_run(model)` is a Run in a folder that does not exist yet."""
    with contextlib.ExitStack() as cleanup:
        yield lambda model="toy.Plain": Run(tmp_path_factory.mktemp("run") / "run", model, cleanup)


@pytest.fixture(scope="session")
def _finished():
    return {}


@pytest.fixture
def finished(new_run, _finished, toy):
    """`finished(model)` is an unbroken run, with its `outcome`.

    Each model is trained once, and each test finds its folder as training left it.
    """
    fresh = set()

    def Get(model="toy.Plain"):
        if model not in _finished:
            run = new_run(model)
            run.outcome = run()
            shutil.copytree(run.path, run.path.with_name("as trained"))
            _finished[model] = run
        elif model not in fresh:
            path = _finished[model].path
            shutil.rmtree(path)
            shutil.copytree(path.with_name("as trained"), path)
        fresh.add(model)
        return _finished[model]

    return Get
