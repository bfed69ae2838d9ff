"""The `train` and `eval` groups of a task's and a model's params."""

from __future__ import annotations

from typing import Literal

from lingo.core.model.early_stop import EarlyStop
from lingo.core.model.learner import Learner, LearningParams
from lingo.core.model.lora import LoraParams
from lingo.core.model.optimizer.base import Decay
from lingo.core.params import (
    Count,
    InstantiableParams,
    NonNegative,
    Params,
    Positive,
    Size,
    UnusedParams,
)


class RunParams(Params):
    """What belongs to a run as a whole, however many tasks it has."""

    max_steps: Count = 4000000
    """The step at which training ends."""
    save_interval_seconds: Positive = 600
    """How often to save a checkpoint."""
    save_interval_steps: Size | None = None
    """Saves at multiples of this step, in place of going by the clock."""
    save_max_to_keep: Size = 100
    """How many of the newest checkpoints to keep, besides the best."""
    save_keep_checkpoint_every_n_hours: Positive | None = 0.5
    """Keeps one checkpoint for good from each such period."""
    async_checkpointing: bool = True
    """Writes checkpoints while training goes on."""
    summary_interval_steps: Size = 100
    """How often metrics go to TensorBoard. `metrics.jsonl` has every step."""
    eval_interval_steps: Count | None = None
    """How often a run with no `--job` evaluates while it trains. 0 evaluates only at the end.

    None follows the run's length, and the cost of an evaluation.
    """
    early_stop: EarlyStop.Params | None = EarlyStop.Params()
    """Which metric picks the best checkpoint, and when to stop for lack of progress."""
    ema_decay: Decay = 0.0
    """Keeps a moving average of the weights, which evaluation uses. 0 is off."""
    ema_decay_moving_vars: bool | None = None
    """Averages the variables that are not trained, such as batch norm's statistics, too."""
    init_from_checkpoint_override: str | None = None
    """A checkpoint, or a folder with some, from which a new run starts."""
    reset_trainer: bool = False
    """Takes only the network from that checkpoint: optimiser, step and input start afresh."""
    init_from_checkpoint_rules: dict[str, tuple[list[tuple[str, str]], list[str]]] = {}
    """Weights for a new run, as `{checkpoint: ([(regex, name there)], [regex to leave out])}`.

    Each `%s` in the name stands for the next group of the regex, which is matched against the
    names of this model's variables.
    """
    hooks: list[InstantiableParams] = []
    """Your own `hooks.Hook`s, which the training loop calls at each of its events."""
    tpu_computation_shape: list[Size] | None = None
    """The block of TPU cores that a split gets, as `[x, y, z, cores]`. None chooses one."""
    tpu_device_order_mode: Literal["AUTO", "RING", "MESH", 0, 1, 2] | None = None
    """How the splits are laid out on a TPU: a `DeviceOrderMode`, or its name."""

    def _UnusedParams(self) -> UnusedParams:
        if self.save_interval_steps:
            yield (
                ["save_interval_seconds"],
                "saving goes by train.save_interval_steps. Set that, or make it None.",
            )
        if self.ema_decay_moving_vars and not self.ema_decay:
            yield ["ema_decay_moving_vars"], "no average is kept. Set train.ema_decay."
        if self.early_stop and not self.early_stop.window:
            yield (
                ["early_stop.min_steps"],
                "the run never stops early. Set train.early_stop.window.",
            )


class TrainParams(RunParams, LearningParams):
    """How a task is trained."""

    learner: Learner.Params | list[Learner.Params] | None = None
    """Learners, each with its own loss, variables and optimiser. None makes one from this group."""
    accumulation_steps: Size = 1
    """How many batches make one step. Each counts by its loss's weight: examples or tokens."""
    fuse_kernels: bool = True
    """Uses fused kernels with hand-written gradients. A loss with a gradient in it needs False."""
    lora: LoraParams = LoraParams()
    """Fine-tunes by low-rank adaptation, once `lora.rank` is set."""
    vn_std: NonNegative = 0.0
    """The deviation of Gaussian noise that is added to the weights in each training pass."""
    vn_start_step: Count = 200000000
    """The step at which that noise starts."""

    def _UnusedParams(self) -> UnusedParams:
        yield from RunParams._UnusedParams(self)
        yield from LearningParams._UnusedParams(self)
        if not self.vn_std:
            yield ["vn_start_step"], "there is no weight noise. Set train.vn_std."


class EvalParams(Params):
    """How a task is evaluated and decoded."""

    samples_per_summary: Count = 1000
    """How many examples an evaluation reads while training goes on; 0 is all.

    The last evaluation reads the whole set, unless that has no end.
    """
    decoder_samples_per_summary: Count | None = None
    """Like `samples_per_summary`, for decoding. None takes that param's value."""
    start_eval_after: Count = 0
    """Evaluations before this step are left out while training goes on."""
    start_decoder_after: Count = 0
    """Decodings before this step are left out while training goes on."""
    load_checkpoint_from: str = ""
    """The checkpoint that an evaler or decoder job scores, in place of one of the run's own."""


def Changed(params: Params, group: type[Params]) -> list[str]:
    """Returns the names of `group`'s fields at which `params` differs from its class's defaults."""
    defaults = type(params)()
    return [name for name in group().GetKeys() if params.Get(name) != defaults.Get(name)]
