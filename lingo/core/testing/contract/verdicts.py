"""The exceptions by which a clause fails or is skipped, and the comparison of tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lingo.core.testing.contract.example import Array

# Rounding in float32, where kernels add in another order, as a share of a tensor's largest entry.
_TOLERANCE = 1e-4


class Violation(Exception):
    """The layer breaks the clause. The message says what was seen."""


class NotApplicable(Exception):
    """The clause asks nothing of this example. The message says why."""


def ToArrays(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {key: np.asarray(tensor) for key, tensor in tensors.items()}


def AssertSame(actual: Mapping[str, Any], expected: Mapping[str, Any], when: str) -> None:
    """Raises Violation unless both hold the same tensors but for rounding, and no NaN."""
    if actual.keys() != expected.keys():
        raise Violation(f"{when}, there are {sorted(actual)}, and not {sorted(expected)}.")
    for key in expected:
        got, wanted = np.asarray(actual[key]), np.asarray(expected[key])
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise Violation(f"{when}, {key} is {_Describe(got)}, and not {_Describe(wanted)}.")
        same = got == wanted
        if got.dtype.kind == "f":
            # Capped, or a logit that is masked by a huge number would excuse any error.
            scale = np.abs(wanted[np.isfinite(wanted)]).clip(1, 100).max(initial=1)
            same = np.isclose(got, wanted, rtol=_TOLERANCE, atol=_TOLERANCE * scale)
        if not same.all():
            wrong = np.argwhere(~np.asarray(same))
            at = tuple(wrong[0].tolist())
            raise Violation(
                f"{when}, {key} differs in {len(wrong)} of {got.size} entries: at {list(at)} it is "
                f"{got[at]!s}, and not {wanted[at]!s}."
            )


def _Describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
