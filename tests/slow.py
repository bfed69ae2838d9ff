"""Marks some of a parametrised test's cases as slow."""

import pytest


def SlowExcept(cases, *quick):
    """`cases`, each of which is one value, with all but those in `quick` marked slow."""
    assert set(quick) <= set(cases)
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in cases]
