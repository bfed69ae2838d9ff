"""The checks of `--mode=check`, which try a whole model on a few of its batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from lingo.core.base import calls
from lingo.core.runtime import tf_errors
from lingo.core.testing.contract.checking import EagerlyInFullPrecision
from lingo.core.testing.contract.verdicts import NotApplicable
from lingo.core.testing.soundness import evaluation, persistence, training
from lingo.core.testing.soundness.model_under_test import Fault, ModelUnderTest

__all__ = ["CHECKS", "Judge", "ModelUnderTest", "Run", "Verdict"]

CHECKS: Mapping[str, Callable[[ModelUnderTest], str | None]] = {
    "data": training.Data,
    "datasets": training.Datasets,
    "gradients": training.Gradients,
    "learning": training.Learning,
    "determinism": evaluation.Determinism,
    "batch": evaluation.Batch,
    "padding": evaluation.Padding,
    "steps": evaluation.Steps,
    "resume": persistence.Resume,
    "devices": training.Devices,
    "export": persistence.Export,
}
"""The checks by name. A check raises a Fault to fail, and may return a remark on its pass."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How a model fared under one check."""

    check: str
    status: Literal["PASS", "FAIL", "SKIP"]
    detail: str = ""
    path: str = ""
    """The first layer at fault."""

    def __str__(self) -> str:
        head = f"{self.status} {self.check}"
        return f"{head}: {self.path}\n  {self.detail}" if self.path else f"{head}: {self.detail}"


def Run(subject: ModelUnderTest) -> Iterator[Verdict]:
    """Yields a verdict for each check in turn. If the data check fails, the others are skipped."""
    has_data = True
    for name in CHECKS:
        verdict = Judge(subject, name) if has_data else Verdict(name, "SKIP", "there is no data")
        has_data = has_data and (name, verdict.status) != ("data", "FAIL")
        yield verdict


def Judge(subject: ModelUnderTest, name: str) -> Verdict:
    """Runs the check called `name`, and turns its result or its exception into a verdict."""
    check = CHECKS[name]
    try:
        with EagerlyInFullPrecision():
            caveat = check(subject)
    except NotApplicable as reason:
        return Verdict(name, "SKIP", str(reason))
    except Fault as fault:
        return Verdict(name, "FAIL", fault.seen, fault.path)
    except Exception as error:
        path = calls.FailedLayerPath(error) or subject.model.tasks[0].path
        return Verdict(name, "FAIL", f"{type(error).__name__}: {tf_errors.Reason(error)}", path)
    promise = (check.__doc__ or "").partition("\n")[0]
    return Verdict(name, "PASS", f"{promise} {caveat}" if caveat else promise)
