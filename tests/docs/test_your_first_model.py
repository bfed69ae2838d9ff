"""Follows docs/your-first-model.md: saves its files and runs its commands, shortened."""

import json
import re
import shlex
import sys
from pathlib import Path

from lingo import model_registry, trainer
from lingo.core import layers  # noqa: F401  # Imports TensorFlow, so that no model sets it up.

PAGE = (Path(__file__).parents[2] / "docs/your-first-model.md").read_text()


def test_the_page_works_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, source in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(source)
    blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    results = {}
    try:
        for command in "".join(blocks).replace("\\\n", "").splitlines():
            flags = shlex.split(command)[1:]
            flags += ["--max_steps=2"] * ("--logdir=runs/sgd" in flags)
            assert trainer.main(flags) == 0, capsys.readouterr().err
            if not any(flag.startswith("--mode=") for flag in flags):
                result = json.loads(capsys.readouterr().out.splitlines()[-1])
                results[result["model"]] = result
    finally:
        for name in ("my.Wide", "waves.Sine"):
            model_registry._registered.pop(name, None)
            sys.modules.pop(name.partition(".")[0], None)

    assert (results["my.Wide"]["start_step"], results["my.Wide"]["step"]) == (300, 600)
    assert results["my.Wide"]["eval_test"]["accuracy"] > 0.9
    assert results["waves.Sine"]["eval_test"]["num_samples"] == 500
    assert results["waves.Sine"]["eval_test"]["loss"] < 0.01  # A constant would give about 0.5.
