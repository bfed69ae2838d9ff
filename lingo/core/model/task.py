"""BaseTask: a network with its input, loss and metrics, and the step that trains it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams, updates
from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.base.weight_noise import WeightNoise
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model import lora, schedule, serving_functions, splits, train_params
from lingo.core.model.averages import WeightAverages
from lingo.core.model.learner import Learner, LearningParams
from lingo.core.model.metrics import NUM_SAMPLES, BaseMetric, Metric, Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.predict_handler import PredictHandler
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.serving_functions import Subgraphs as Subgraphs
from lingo.core.model.train_params import EvalParams, TrainParams
from lingo.core.model.training import Training
from lingo.core.params import CopyFieldsTo, ParamsError, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.core.params.trees import AllParams


class BaseTask(BaseLayer):
    """One thing to learn.

    A subclass builds its layers, and implements `ComputePredictions` and `ComputeLoss`. One that
    also implements `Decode`, `CreateDecoderMetrics` and `PostProcessDecodeOut` can be decoded.
    """

    class Params(BaseLayer.Params):
        input: BaseInputGenerator.Params | None = None
        """The training input. A model's `input` takes its place."""
        train: TrainParams = TrainParams()
        """How to train."""
        eval: EvalParams = EvalParams()
        """How to evaluate."""
        encoder: BaseLayer.Params | None = None
        """For a subclass that has an encoder."""
        decoder: BaseLayer.Params | None = None
        """For a subclass that has a decoder."""
        use_variable_scopes: bool = True
        """Puts a `tf.variable_scope` that a layer opens into its variables' names."""

        _IN_OLDER_RUNS = {"use_variable_scopes": False}

        def _UnusedParams(self) -> UnusedParams:
            if not _CanDecode(self.cls):
                keys = ["eval.decoder_samples_per_summary", "eval.start_decoder_after"]
                yield (
                    keys,
                    "this task is only evaluated, and has nothing to decode.",
                )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        train = self.params.train
        if train.vn_std and train.vn_start_step >= train.max_steps:
            raise ParamsError(
                f"train.vn_std is set, but the noise would start at step {train.vn_start_step:,}, "
                "after the run has ended. Set train.vn_start_step."
            )
        if self.params.vn.is_on:
            for key, train_key in (("scale", "vn_std"), ("start_step", "vn_start_step")):
                if (given := self.params.vn.Get(key)) and given != train.Get(train_key):
                    raise ParamsError(
                        f"a task's vn.{key} should not be specified. Set train.{train_key}."
                    )
            self.params.vn.Set(scale=train.vn_std, start_step=train.vn_start_step)
        elif train.vn_std and any(map(_HasOwnNoise, AllParams(self.params))):
            raise ParamsError(
                "train.vn_std adds noise to every weight, but a layer has a vn of its own. Set the "
                "task's vn.global_vn, so that each layer's is followed."
            )
        uses_scopes = self.params.use_variable_scopes
        self._place = dataclasses.replace(self._place, uses_variable_scopes=uses_scopes)
        if not self.params.is_inference:  # A served model adds the changes to its weights.
            storage_dtype = functools.partial(lora.StorageDtype, train.lora)
            self._place = dataclasses.replace(self._place, storage_dtype=storage_dtype)
        if self.params.input is not None:
            self.CreateChild("input", self.params.input)
        learners = _LearnerParams(train, type(params)().train)
        for learner in learners:
            learner.lr_schedule = schedule.ForRun(learner.lr_schedule, train.max_steps)
        self.CreateChildren("learners", learners)
        self.global_step = _MakeGlobalStep()
        self.ema: WeightAverages | None = None
        self._latest: dict[str, Any] = {}

    def _FinishBuilding(self) -> None:
        super()._FinishBuilding()
        unfrozen = lora.Adapt(self, self.params.train.lora)
        frozen = {weight.name for layer in self.FrozenLayers() for weight in layer.Weights()}
        self.unfrozen_weights = [
            dataclasses.replace(weight, rate_multiplier=self.RateMultiplier(weight))
            for weight in unfrozen
            if weight.name not in frozen
        ]
        """The weights among which the learners choose those that they train."""
        self.training = Training(self)
        if self.params.train.ema_decay:
            self.ema = WeightAverages(self.Weights(), self.params.train)

    # What a subclass implements.

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> Any:
        """The network's outputs for a batch."""
        raise NotImplementedError("it implements neither ComputePredictions nor FPropTower.")

    def ComputeLoss(
        self, theta: NestedMap, predictions: Any, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        """`{name: (mean, weight)}`, with a `loss` among them, and tensors for each example."""
        raise NotImplementedError("it implements neither ComputeLoss nor FPropTower.")

    def FPropTower(
        self, theta: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        """Runs `ComputePredictions` and then `ComputeLoss`."""
        return self.ComputeLoss(theta, self.ComputePredictions(theta, input_batch), input_batch)

    def Decode(self, input_batch: NestedMap) -> Any:
        """The tensors that `PostProcessDecodeOut` needs. By default, `DecodeWithTheta`."""
        return self.DecodeWithTheta(self.theta, input_batch)

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> Any:
        raise NotImplementedError("it implements neither Decode nor DecodeWithTheta.")

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        """Fresh metrics for one pass of decoding."""
        return {}

    def PostProcessDecodeOut(
        self, decode_out: Any, metrics: Mapping[str, Any]
    ) -> Iterable[tuple[Any, Any]] | None:
        """Updates `metrics` from what `Decode` gave, as arrays. Returns `(key, prediction)`s."""
        return None

    def MainMetric(self) -> tuple[str, str]:
        """The job, `eval` or `decoder`, and its figure that chooses the best checkpoint on `Dev`.

        A task that reports no `log_pplx` is judged by its `loss`.
        """
        return "eval", "log_pplx"

    def DecodingWork(self) -> float:
        """Returns the rough cost of decoding an example, relative to training on one."""
        return 3.0

    def ServingFunctions(self) -> Mapping[str, ServingFunction]:
        """Returns the functions for `predict` and the exports, by name. The main one is first."""
        return {}

    def ServingMetadata(self) -> Mapping[str, Any]:
        """Plain values that a client of an ONNX or LiteRT file needs, such as class names."""
        return {}

    def Inference(self) -> Subgraphs:
        """The serving functions as Lingvo's subgraphs. A task may build its own in their place."""
        return serving_functions.AsSubgraphs(self.ServingFunctions())

    def InferenceExample(self, subgraph: str, size: int) -> Mapping[str, Any]:
        """Feeds of a subgraph, for `size` examples, to check an export with."""
        function = self.ServingFunctions().get(subgraph)
        return function.example(size) if function and function.example else {}

    def CreatePredictHandler(self) -> PredictHandler | None:
        """Returns the handler that reads the inputs of `--mode=predict` and formats its results."""
        return None

    def PretrainedWeights(self) -> Mapping[str, np.ndarray]:
        """Values, by variable name, that a new run starts from and that are served with no run."""
        return {}

    def NamedAxes(self) -> Sequence[NamedAxis]:
        """The axes of weights that are indexed by classes or tokens: see `named_axes.Of`.

        Checkpoints record them. A warm start matches their rows by name, and a run whose names
        have changed is not resumed, scored or served. It must read none of the data.
        """
        return []

    def CheckData(self, generator: BaseInputGenerator) -> None:
        """Raises DataError, before training starts, if a set does not suit this task."""

    def FrozenLayers(self) -> Sequence[BaseLayer]:
        """The layers that no learner may train."""
        return []

    def RateMultiplier(self, weight: Weight) -> float:
        """Returns the factor on the learning rate for this weight."""
        return 1.0

    def PrepareInput(self, generator: BaseInputGenerator) -> None:
        """Runs before training or scoring reads a set, once the task has its weights.

        It is where a task has the features of its frozen layers computed.
        """

    def FixShapes(self, input_batch: NestedMap) -> NestedMap:
        """The batch, padded to one of a few shapes, since XLA compiles a step for each shape.

        It is called on a TPU and with `jit_compile`, and must not change the loss. It runs outside
        XLA, so it may also do the work that has no weights and that XLA cannot compile.
        """
        return input_batch

    @property
    def fixes_shapes(self) -> bool:
        return type(self).FixShapes is not BaseTask.FixShapes

    def FixShapesIfCompiled(self, input_batch: NestedMap) -> NestedMap:
        """The batch as `FProp` takes it."""
        is_compiled = self.params.jit_compile and not tf.executing_eagerly()
        return self.FixShapes(input_batch) if is_compiled else input_batch

    @property
    def can_decode(self) -> bool:
        return _CanDecode(type(self))

    # The forward pass.

    @property
    def input_generator(self) -> BaseInputGenerator:
        if self.params.input is None:
            raise ParamsError(f"The task {self.path} has no input. Set p.input, or pass a batch.")
        generator: BaseInputGenerator = self.input
        return generator

    def _TokenNames(self) -> list[str]:
        """The name of each id of the input's tokenizer. There are none if it has no tokenizer."""
        if self.params.input is None or "tokenizer" not in self.input.children:
            return []
        names: list[str] = self.input.tokenizer.TokenNames()
        return names

    @property
    def theta(self) -> NestedMap:
        """The weights, or in evaluation their moving averages if the task keeps any."""
        return self.MakeTheta(self.ema.Read) if self.ema and self.do_eval else super().theta

    def FProp(self, theta: NestedMap, input_batch: NestedMap) -> tuple[Metrics, Any]:
        """`FPropTower`, with the metrics as float scalars and the batch's size among them."""
        for accumulator in self.accumulators.Flatten():
            accumulator.Reset()
        match self.FPropTower(theta, input_batch):
            case Mapping() as reported, per_example:
                metrics = {name: Metric(name, pair) for name, pair in reported.items()}
            case _:
                raise ParamsError("ComputeLoss must return two dicts: (metrics, per_example).")
        if NUM_SAMPLES not in metrics:
            count = BaseInputGenerator.CountExamples(input_batch)
            metrics[NUM_SAMPLES] = Metric(NUM_SAMPLES, (count, 1))
        if "loss" not in metrics:
            losses = [learner.Loss(metrics) for learner in self.learners]
            metrics["loss"] = (sum(value for value, _ in losses), losses[0][1])
        return metrics, per_example

    def FPropDefaultTheta(self, input_batch: NestedMap | None = None) -> tuple[Metrics, Any]:
        """`FProp` on this batch or the input's next. It sets `loss` and `eval_metrics`.

        Each of the cluster's splits takes some of the rows, and their results are combined.
        """
        if input_batch is None:
            input_batch = self.input_generator.GetPreprocessedInputBatch()
        input_batch = self.FixShapesIfCompiled(input_batch)
        with (
            random_streams.GlobalStepContext(self.global_step),
            updates.CollectUpdates() as average_updates,
        ):
            metrics, per_example = splits.Forward(self.Forward, input_batch)
        self._latest = {"metrics": metrics, "per_example": per_example, "updates": average_updates}
        return metrics, per_example

    def Forward(self, input_batch: NestedMap) -> tuple[Metrics, Any]:
        """`FProp` with the task's own weights, which in training may be noisy."""
        p = self.params
        # If `vn` is on, the layers add the noise themselves.
        is_noisy = p.train.vn_std and not p.vn.is_on and not self.do_eval
        return self.FProp(self.MakeTheta(self._AddNoise) if is_noisy else self.theta, input_batch)

    def _AddNoise(self, weight: Weight) -> tf.Tensor:
        """Returns a weight's value, with noise of `vn_std` from `vn_start_step` on if trainable."""
        train, variable = self.params.train, weight.variable
        if not variable.trainable:
            return variable
        variable = tf.cast(variable, weight.declared_dtype or variable.dtype)
        seed = random_streams.NextSeed(weight.name, self.params.random_seed, shared=True)
        noise = tf.random.stateless_normal(variable.shape, seed, dtype=variable.dtype, alg="philox")
        has_started = tf.cast(self.global_step >= train.vn_start_step, variable.dtype)
        return variable + noise * (has_started * train.vn_std)

    # Training.

    def TrainStep(self, input_batch: NestedMap | None = None) -> Metrics:
        """Takes one step, on this batch or the input's next, and returns its metrics.

        It runs eagerly, in a `tf.function` or in a graph. If a loss or gradient is not finite,
        nothing changes, not even the step, and the metric `has_nan_or_inf` is 1.
        """
        if input_batch is None:
            read = self.input_generator.GetPreprocessedInputBatch
            step = self.training.Take(read, self.params.train.accumulation_steps)
        else:
            step = self.training.Take(lambda: input_batch, 1)
        self._latest = {"per_example": self.training.per_example}
        return self._KeepStep(*step)

    def BProp(self) -> None:
        """In a graph, makes `train_op` from the pass that `FPropDefaultTheta` built."""
        if tf.executing_eagerly() or self.params.train.accumulation_steps > 1:
            raise ParamsError("BProp needs a graph and one batch a step. Call TrainStep instead.")
        self._KeepStep(*self.training.TakeFrom(self.eval_metrics, self._latest["updates"]))

    def _KeepStep(self, metrics: Metrics, train_op: tf.Operation) -> Metrics:
        self._latest |= {"metrics": metrics, "train_op": train_op}
        return metrics

    # The tensors of the latest pass, for those who build a graph and run it in a session.

    @property
    def eval_metrics(self) -> Metrics:
        metrics: Metrics = self._Latest("metrics", "FPropDefaultTheta")
        return metrics

    @property
    def loss(self) -> tf.Tensor:
        return self.eval_metrics["loss"][0]

    @property
    def per_example_tensors(self) -> Any:
        return self._Latest("per_example", "FPropDefaultTheta")

    @property
    def train_op(self) -> tf.Operation:
        return self._Latest("train_op", "BProp")

    def _Latest(self, name: str, maker: str) -> Any:
        if name not in self._latest:
            raise RuntimeError(f"Call {maker}, or the model's ConstructFPropBPropGraph, first.")
        return self._latest[name]


def _CanDecode(cls: type[BaseTask]) -> bool:
    return (cls.Decode, cls.DecodeWithTheta) != (BaseTask.Decode, BaseTask.DecodeWithTheta)


def _LearnerParams(train: TrainParams, defaults: TrainParams) -> list[Learner.Params]:
    """Returns each learner's params: those in `train.learner`, or one set copied from `train`.

    If `train.learner` is set, a learning param of `train` that differs from `defaults` is refused,
    because it would have no effect.
    """
    if train.learner is None:
        others = set(train.GetKeys()) - set(LearningParams().GetKeys())
        return [CopyFieldsTo(train, Learner.Params(name="loss"), skip=others)]
    changed = [
        name
        for name in train_params.Changed(train, LearningParams)
        if train.Get(name) != defaults.Get(name)
    ]
    if changed:
        raise ParamsError(
            f"train.{changed[0]} has no effect, because train.learner is set. Set it on a learner, "
            f"as in train.learner[0].{changed[0]}."
        )
    learners = train.learner if isinstance(train.learner, list) else [train.learner]
    names = [
        learner.name or (learner.loss_name if isinstance(learner.loss_name, str) else "") or "loss"
        for learner in learners
    ]
    if not names or len(set(names)) < len(names):
        raise ParamsError(f"train.learner needs learners with names of their own, but has {names}.")
    return [learner.Copy().Set(name=name) for learner, name in zip(learners, names, strict=True)]


def _MakeGlobalStep() -> tf.Variable:
    """A graph has one step. Eagerly each model has its own, so that two can share a process."""
    with tf.init_scope():
        if tf.executing_eagerly():
            return tf.Variable(0, dtype=tf.int64, name="global_step", trainable=False)
        return random_streams.GetOrCreateGlobalStepVar()


def _HasOwnNoise(p: object) -> bool:
    return isinstance(p, BaseLayer.Params) and p.vn != WeightNoise()
