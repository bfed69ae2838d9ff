"""Lingvo's helper functions give what Lingvo 0.14.2 gave: eagerly, and in graphs."""

import builtins
import contextlib
import json
from pathlib import Path

import pytest
import tensorflow as tf

from lingo.core import py_utils
from tests.core.lingvo import helper_calls

RECORDED = json.loads(Path(__file__).with_name("helper_calls.json").read_text("utf-8"))
CALLS = helper_calls.Calls(helper_calls.Tools("lingo", has_shapes=True))


def AssertSame(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            AssertSame(ours[key], theirs[key])
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            AssertSame(*pair)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-6)
    else:
        assert ours == theirs


def Expected(key, mode):
    """Where Lingvo fails only for want of static shapes, lingo gives the result all the same."""
    record = RECORDED[key]
    without = record.get("without_shapes", record)
    return without if mode == "no shapes" and without.keys() <= record.keys() else record


def Errors(name, mode):
    error = getattr(builtins, name, None) or getattr(tf.errors, name)
    return error if mode == "graph" else (error, tf.errors.InvalidArgumentError, ValueError)


def test_every_call_is_recorded():
    keys = [f"{name} {index}" for name, calls in CALLS.items() for index in range(len(calls))]
    assert keys == list(RECORDED), "Run tools/record_lingvo_helpers.py."


@pytest.mark.parametrize("mode", ["eager", "graph", "no shapes"])
@pytest.mark.parametrize("name", CALLS)
def test_gives_what_lingvo_gave(name, mode):
    tools = helper_calls.Tools("lingo", has_shapes=mode != "no shapes")
    for index, call in enumerate(helper_calls.Calls(tools)[name]):
        expected = Expected(f"{name} {index}", mode)
        with contextlib.ExitStack() as stack:
            if mode != "eager":
                stack.enter_context(tf.Graph().as_default())
                py_utils.GetOrCreateGlobalStepVar()
            try:
                if "raises" in expected:
                    with pytest.raises(Errors(expected["raises"], mode)):
                        helper_calls.Outcome(tools, call)
                else:
                    AssertSame(helper_calls.Outcome(tools, call), expected["gives"])
            except BaseException as error:
                error.add_note(f"In call {index} of {name}.")
                raise
