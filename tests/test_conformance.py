"""Layers, schedules and optimisers against the numbers recorded from Lingvo."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lingo.core import layers

DIFFERENT_ON_PURPOSE = "layers.pooling.avg_padded"
"""Its padded frames are not zero, and Lingvo adds them to a real frame's mean."""


@pytest.mark.slow
def test_recorded_cases(shared):
    cases = shared / "conformance" / "cases"
    runner = shared / "conformance" / "run.py"
    # Run by name, so that the checkout, and not the runner's folder, leads the import path.
    script = f"import runpy; runpy.run_path({str(runner)!r}, run_name='__main__')"
    command = [sys.executable, "-c", script, "--package", "lingo", "--cases", cases]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    count = len(list(cases.glob("*.json")))
    *failures, total = done.stdout.splitlines() or [done.stderr[-2000:]]
    assert [line.split(":")[0] for line in failures] == [f"FAIL {DIFFERENT_ON_PURPOSE}"]
    assert total == f"{count - 1} passed, 1 failed"


def test_average_pooling_differs_only_by_what_the_padded_frames_hold(shared):
    case = np.load(shared / "conformance" / "cases" / f"{DIFFERENT_ON_PURPOSE}.npz")
    p = layers.PoolingLayer.Params(name="pool", pooling_type="AVG")
    layer = p.Set(window_shape=(3, 2), window_stride=(1, 1)).Instantiate()
    outputs, paddings = layer.FPropDefaultTheta(case["in/0"], case["in/1"])
    np.testing.assert_array_equal(paddings, case["out/1"])
    differs = ~np.isclose(outputs, case["out/0"], rtol=1e-4, atol=2e-5).all((2, 3))
    assert np.argwhere(differs).tolist() == [[1, 3]]  # The one frame whose window has a padded one.
