import json
import os
import sys

import pytest

from benchmarks import measuring, pretrained


def test_a_job_is_measured_from_outside():
    script = "import json; held = b'x' * 200_000_000; print('noise'); print(json.dumps({'a': 1}))"
    figures = measuring.Measure(sys.executable, "-c", script)
    assert figures["a"] == 1 and figures["peak_mb"] >= 190
    assert 0 < figures["cpu_seconds"] <= 2 * figures["seconds"]


@pytest.mark.parametrize(
    ("accuracy", "seconds", "missed"),
    [(0.93, 20, []), (0.929, 20, ["93% right"]), (0.93, 21, ["at most twice the time"])],
)
def test_each_mark_of_the_photos_can_be_missed(accuracy, seconds, missed, monkeypatch, capsys):
    sides = iter([{"accuracy": accuracy, "seconds": seconds}, {"seconds": 10}])
    job = pretrained.JOBS["photos"]._replace(prepare=lambda data, scratch: scratch)
    monkeypatch.setitem(pretrained.JOBS, "photos", job)
    monkeypatch.setattr(pretrained, "Measure", lambda *command: next(sides))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["pretrained.py", "python", "peer.py", "data", "photos"])
    assert pretrained.main() == bool(missed)
    assert json.loads(capsys.readouterr().out)["missed"] == missed
