import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "fault_drill.py"


@pytest.mark.slow
def test_a_short_drill_on_lenet5():
    flags = ["--kills=2", "--steps=60", "--model_params_override=input.batch_size:16"]
    done = subprocess.run([sys.executable, TOOL, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["kills"] >= 1
    assert report["same_checkpoint"] and report["same_metrics"] and report["each_step_once"]
