"""Follows a held-out metric, to know the best step and when to give up."""

from __future__ import annotations

import math

from lingo.core.params import Count, InstantiableParams, NonNegative, Params

__all__ = ["EarlyStop", "MetricHistoryParams"]


class MetricHistoryParams(Params):
    """Which figure says how good a checkpoint is."""

    jobname: str = "eval_dev"
    """`eval_<set>` or `decoder_<set>`."""
    metric: str = "log_pplx"
    """One of its metrics. A task that reports no `log_pplx` goes by its `loss`."""
    minimize: bool = True
    """Whether lower is better."""

    _UNSUPPORTED = {
        "local_filesystem": False,
        "logdir": "",
        "name": "MetricHistory",
        "tfevent_file": False,
    }


class EarlyStop:
    """The best value so far, and whether it is too long ago."""

    class Params(InstantiableParams):
        metric_history: MetricHistoryParams = MetricHistoryParams()
        """The metric. The checkpoint that is best by it is always kept."""
        window: Count = 0
        """Stops once the best evaluation is more than this many steps ago. 0 never stops."""
        tolerance: NonNegative = 0.0
        """How much better a value must be to count."""
        min_steps: Count = 0
        """Never stops before this step."""

        _UNSUPPORTED = {"logging_interval": 100, "name": "EarlyStop", "verbose": True}

    def __init__(self, params: Params) -> None:
        params.Validate()
        self.params = params.Copy().Freeze()
        self.best_step: int | None = None
        self.best_value = 0.0

    def Update(self, step: int, value: float) -> bool:
        """Takes an evaluation's result, and returns whether it is the new best."""
        p = self.params
        gain = (self.best_value - value) * (1 if p.metric_history.minimize else -1)
        if not math.isfinite(value) or (self.best_step is not None and gain <= p.tolerance):
            return False
        self.best_step, self.best_value = step, value
        return True

    def ShouldStop(self, step: int) -> bool:
        p = self.params
        if not p.window or self.best_step is None or step < p.min_steps:
            return False
        return step - self.best_step > p.window
