"""Each case in cases/ gives under lingo what it gave under Lingvo. See harness.py."""

import functools
import importlib
import json

import numpy as np
import pytest

from tests.recorded import harness

CASES = {
    f"{family}/{name}": function
    for family in harness.FAMILIES
    for name, function in harness.Cases(family).items()
}


@functools.cache
def Recorded(family):
    return json.loads((harness.FOLDER / "values" / f"{family}.json").read_text("utf-8"))


@pytest.mark.parametrize("label", CASES)
def test_case(label):
    family, name = label.split("/")
    assert name in Recorded(family), f"Run tools/record_lingvo.py {family} under Lingvo."
    results, _ = harness.Run("lingo", CASES[label])
    differences = harness.Differences(results, Recorded(family)[name])
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("family", harness.FAMILIES)
def test_the_classes_have_lingvos_defaults(family):
    differences = []
    for key, theirs in Recorded(family).items():
        if key.startswith("Params of "):
            module, _, name = key.removeprefix("Params of ").rpartition(".")
            params = getattr(importlib.import_module(f"lingo.{module}"), name).Params()
            ours = {field: params.Get(field) for field in theirs}
            differences += [f"{name}.{line}" for line in harness.Differences(ours, theirs)]
    assert not differences, "\n".join(differences)


def test_differences_are_noticed():
    theirs = harness.AsJson({"a": np.float32([1, 2]), "b": np.int32([1]), "c": "x", "d": None})
    ours = {"a": np.float32([1, 2.001]), "b": np.int64([1]), "c": "y", "e": None}
    assert [line[0] for line in harness.Differences(ours, theirs)] == ["e", "d", "a", "b", "c"]
    assert not harness.Differences({"a": np.float32([1, 2.00001])}, {"a": theirs["a"]})
