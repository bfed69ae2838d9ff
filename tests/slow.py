"""Marks some of a parametrised test's cases as slow."""

import pytest


def SlowExcept(cases, *quick):
    """`cases`, with all but those in `quick` marked slow. A tuple is the arguments of one case."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in quick else [pytest.mark.slow],
        )
        for case in cases
    ]
