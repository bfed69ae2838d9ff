"""Checks an example against the clauses of the contract, and reports the outcomes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

import tensorflow as tf
from tensorflow.python.eager import context

from lingo.core.testing.contract import descriptions, execution, independence
from lingo.core.testing.contract.example import Example
from lingo.core.testing.contract.layer_under_test import LayerUnderTest
from lingo.core.testing.contract.verdicts import NotApplicable, Violation
from lingo.errors import Suggest

_CHECKS: Mapping[str, Callable[[LayerUnderTest], None]] = {
    "function": execution.Function,
    "unknown_sizes": execution.UnknownSizes,
    "xla": execution.Xla,
    "session": execution.Session,
    "theta": independence.Theta,
    "padding": independence.Padding,
    "batch": independence.Batch,
    "steps": independence.Steps,
    "meta": descriptions.Meta,
    "gradients": execution.Gradients,
    "bfloat16": descriptions.Bfloat16,
    "text": descriptions.Text,
}

CLAUSES: Mapping[str, str] = {name: check.__doc__ or "" for name, check in _CHECKS.items()}
"""The name of each clause, and what it promises."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How an example fared under one clause."""

    clause: str
    status: Literal["passed", "failed", "waived", "not applicable"]
    detail: str = ""
    """What was seen, or why the clause was not checked."""
    error: Exception | None = None
    """What was raised, if it failed."""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.clause, self.status, self.detail]))


class ContractError(AssertionError):
    """A layer breaks the contract. `failures` has the outcome of each clause that it breaks."""

    def __init__(self, example: Example, failures: list[Outcome]) -> None:
        lines = [f"- {x.clause}: {x.detail}\n  The clause: {CLAUSES[x.clause]}" for x in failures]
        super().__init__("\n".join([f"{example.label} breaks the layer contract.", *lines]))
        self.failures = failures


def Check(example: Example, clauses: Iterable[str] = CLAUSES) -> list[Outcome]:
    """As `Run`, but raises ContractError if any clause fails."""
    outcomes = Run(example, clauses)
    if failures := [outcome for outcome in outcomes if outcome.status == "failed"]:
        cause = next((x.error for x in failures if not isinstance(x.error, Violation)), None)
        raise ContractError(example, failures) from cause
    return outcomes


def Run(example: Example, clauses: Iterable[str] = CLAUSES) -> list[Outcome]:
    """An outcome for each clause. If the example cannot even run eagerly, that error is raised."""
    clauses = list(clauses)
    for name in (*clauses, *example.waive):
        if name not in CLAUSES:
            raise ValueError(f"The contract has no clause {name!r}.{Suggest(name, CLAUSES)}")
    if unexplained := [name for name, reason in example.waive.items() if not reason.strip()]:
        raise ValueError(f"{example.label} waives {unexplained[0]} without a reason.")
    with EagerlyInFullPrecision():
        subject = LayerUnderTest(example)
        if not subject.expected:
            raise ValueError(f"{example.label} returns no tensor.")
        return [_Judge(subject, name) for name in clauses]


@contextlib.contextmanager
def EagerlyInFullPrecision() -> Iterator[None]:
    """Runs eagerly even within a TestCase's graph, with TensorFloat-32 turned off."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with context.eager_mode():
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _Judge(subject: LayerUnderTest, clause: str) -> Outcome:
    """Checks one clause of the layer contract, and returns the outcome without raising."""
    if clause in subject.example.waive:
        return Outcome(clause, "waived", subject.example.waive[clause])
    try:
        _CHECKS[clause](subject)
    except NotApplicable as reason:
        return Outcome(clause, "not applicable", str(reason))
    except Violation as error:
        return Outcome(clause, "failed", str(error), error)
    except Exception as error:
        return Outcome(clause, "failed", f"it raised {type(error).__name__}: {error}", error)
    return Outcome(clause, "passed")
