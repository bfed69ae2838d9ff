"""Runs `golden_style.py`, a test file as Lingvo's users write one, in graphs and eagerly."""

import io
import unittest

import pytest
import tensorflow as tf

from lingo.core import cluster_factory, py_utils
from tests.core.lingvo import golden_style


@pytest.mark.parametrize(
    ("is_eager", "skipped"),
    [(False, {"testEagerly"}), (True, {"testHelperResetsTheGraph", "testSummaries"})],
)
def test_it_passes_and_leaves_the_process_as_it_was(is_eager, skipped):
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(golden_style.GoldenTest)
    report = io.StringIO()
    py_utils.SetEagerMode(is_eager)
    try:
        result = unittest.TextTestRunner(report).run(suite)
    finally:
        py_utils.SetEagerMode(False)
    assert result.wasSuccessful(), report.getvalue()
    assert {test._testMethodName for test, _ in result.skipped} == {"test_session", *skipped}
    assert tf.executing_eagerly() and tf.compat.v1.get_seed(1) == (0, 1)
    assert not cluster_factory.Current().in_unit_test
    assert not tf.compat.v1.get_collection("FCLayer_vars")
