"""Follows a held-out metric, to know the best step and when to give up."""

from __future__ import annotations

import math
import re

from lingo.core.params import Count, InstantiableParams, NonNegative, Params, ParamsError
from lingo.errors import Suggest

__all__ = ["EarlyStop", "MetricHistoryParams"]

_LOWER_IS_BETTER = {
    *("loss", "pplx", "ppl", "perplexity", "xent", "nll", "bits", "error", "errors", "err"),
    *("wer", "cer", "ser", "ter", "mse", "rmse", "mae", "distance", "hausdorff"),
}
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "correct", "precision", "recall", "f", "auc", "ap", "map", "iou"),
    *("dice", "bleu", "chrf", "rouge", "psnr", "ssim", "reward"),
}


def IsLowerBetter(metric: str) -> bool | None:
    """Says from a metric's name whether lower is better, or returns None if it cannot tell.

    The last word of the name that lingo knows decides. A negated error is not known.

    >>> [IsLowerBetter(name) for name in ("log_pplx", "macro_f1", "car/recall_loss", "hits")]
    [True, False, True, None]
    >>> [IsLowerBetter(name) for name in ("neg_mse", "error_free_share", "neg_sampling_loss")]
    [None, None, True]
    """
    words = re.findall("[a-z]+", metric.lower())
    for word in reversed(words):
        if word in _HIGHER_IS_BETTER:
            return False
        if word in _LOWER_IS_BETTER:
            is_negated = word != "loss" and {"neg", "free"}.intersection(words)
            return None if is_negated else True
    return None


class MetricHistoryParams(Params):
    """Names the metric by which checkpoints are compared."""

    jobname: str | None = None
    """`eval_<set>` or `decoder_<set>`. None is the job on `Dev` that has the task's main metric."""
    metric: str | None = None
    """The name of a metric of `jobname`. None is the task's main metric."""
    minimize: bool | None = None
    """Whether lower is better. None infers it from the metric's name."""


class EarlyStop:
    """Tracks the best value of a metric, and says when it has gone too long without improving."""

    class Params(InstantiableParams):
        metric_history: MetricHistoryParams = MetricHistoryParams()
        """The metric. The checkpoint that is best by it is always kept."""
        window: Count = 0
        """Stops once the best evaluation is more than this many steps ago. 0 never stops."""
        tolerance: NonNegative = 0.0
        """How much better a value must be to count."""
        min_steps: Count = 0
        """Never stops before this step."""

    def __init__(self, params: Params) -> None:
        params.Validate()
        self.params = params.Copy().Freeze()
        history = self.params.metric_history
        minimize = history.minimize
        if minimize is None:
            minimize = IsLowerBetter(history.metric or "loss")
        if minimize is None:
            hint = Suggest(str(history.metric), _LOWER_IS_BETTER | _HIGHER_IS_BETTER)
            raise ParamsError(
                f"lingo does not know whether a lower {history.metric} is better.{hint} Set "
                "train.early_stop.metric_history.minimize to say."
            )
        self.minimize = minimize
        self.best_step: int | None = None
        self.best_value = 0.0
        self.improved_at = 0
        """The first step that reached the best value."""

    def Update(self, step: int, value: float) -> bool:
        """Takes an evaluation's result, and returns whether it is the new best.

        Of two equal values the later wins, since accuracy on few examples soon stops changing.
        """
        if not math.isfinite(value):
            return False
        gain = (self.best_value - value) * (1 if self.minimize else -1)
        if self.best_step is None or gain > self.params.tolerance:
            self.improved_at = step
        elif gain != 0:
            return False
        self.best_step, self.best_value = step, value
        return True

    def ShouldStop(self, step: int) -> bool:
        p = self.params
        if not p.window or self.best_step is None or step < p.min_steps:
            return False
        return step - self.improved_at > p.window
