"""Each file in models/ trains under lingo as it did under Lingvo: see tools/compare_lingvo.py."""

import json

import pytest

from lingo import model_registry
from tests.recorded import harness, training


@pytest.mark.parametrize("name", training.MODELS)
def test_the_weights_losses_and_checkpoint_are_lingvos(name, tmp_path, monkeypatch):
    monkeypatch.setattr(model_registry, "_registered", dict(model_registry._registered))
    ours = training.Train(training.Load(name, "lingo"), "lingo", tmp_path / "run")
    theirs = json.loads(training.ValuesPath(name).read_text("utf-8"))
    differences = harness.Differences(ours, theirs)
    assert not differences, "\n".join(differences)
    assert ours["later losses"][-1] < ours["losses"][0]
