"""Published encoders of pictures, as they are or tuned on the user's own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.core import pretrained
from lingo.core.layers.vision import VisionTransformer
from lingo.errors import DataError
from lingo.tasks.image import own_input, pictures
from lingo.tasks.image.cues import Cues
from lingo.tasks.image.pretrained import PretrainedClassifier, PretrainedPictures, processor


@model_registry.RegisterSingleTaskModel
class Classifier(pretrained.PretrainedModelParams):
    """A published encoder, named by --pretrained, tuned on your own pictures: train/<class>/*."""

    FEWEST_TO_TUNE = 500
    """From this many pictures on, the encoder's last layer is trained. With fewer, only the head
    is."""
    PENALTY = 10.0
    """`task.head_penalty` is this over the number of pictures, as a prior on the weights is."""
    HEAD_STEPS = 1000
    HEAD_BATCH_SIZE = 256
    """`HEAD_STEPS` and `HEAD_BATCH_SIZE` are for training the head alone, which costs little."""
    MIN_STEPS = 100
    EXAMPLES_PER_ROOT = 130
    """Other runs see this many examples times the root of the set's size, and at least one pass."""

    def Train(self) -> PretrainedPictures.Params:
        return PretrainedPictures.Params()

    def Task(self) -> PretrainedClassifier.Params:
        p = PretrainedClassifier.Params(name="classifier", head_rate_multiplier=10.0)
        p.network.encoder = VisionTransformer.Params(
            num_layers=12, model_dim=384, hidden_dim=1536, num_heads=6, patch_size=14, grid_size=37
        )
        p.network.encoder.Set(interpolate_positions=True, layer_scale=True, pool_patches=True)
        p.train.learning_rate = 1e-4
        self.SetShortRun(p.train, final_value=0.01, checkpoints=2)
        # The run is short and ends at a low rate. To choose a step by a small dev set adds noise.
        p.train.Set(max_steps=self.HEAD_STEPS, eval_interval_steps=0)
        return p

    def ProposeFor(
        self, published: pretrained.PretrainedModel, p: Any
    ) -> Iterator[tuple[str, Any]]:
        if p.train.lora.rank:
            yield "task.tuned_layers", "all"
            yield "task.train.lora.pattern", "/blocks_"
            yield "task.train.lora.also_train", "/head/"
        if p.input.data_dir:
            yield from self._ProposeTraining(p)
        has_new_head = bool(p.input.data_dir) and not published.HeadRows(p.input.class_names)
        if published.label_kind != "class" and published.class_names and not has_new_head:
            raise DataError(
                f"The head of {published.source} gives a number or several labels, and this model "
                "gives one class for each picture. Train a head with classes of your own."
            )
        yield from _ProposeReading(p.input, processor.Read(published), has_new_head)
        if p.input.data_dir:
            yield from PretrainedPictures.ProposeWholePass(p)

    def _ProposeTraining(self, p: Any) -> Iterator[tuple[str, Any]]:
        whole = PretrainedPictures.Catalogue(p.input).Set(p.input.split)
        count = min(len(whole), p.input.num_samples or math.inf)
        yield "task.head_penalty", float(f"{self.PENALTY / max(count, 1):.2g}")
        if count >= self.FEWEST_TO_TUNE and not p.task.tuned_layers:
            yield "task.tuned_layers", 1
        if p.task.tuned_layers == "all" and not p.train.lora.rank:
            yield "task.train.learning_rate", 1e-5
            yield "task.head_rate_multiplier", 100.0
        if p.task.tuned_layers or PretrainedPictures.Augments(p.input):
            least, examples = self.MIN_STEPS, max(self.EXAMPLES_PER_ROOT * math.sqrt(count), count)
        else:
            least, examples = self.HEAD_STEPS, 10 * count
            yield "input.batch_size", self.HEAD_BATCH_SIZE
        steps = math.ceil(examples / p.input.batch_size / p.train.accumulation_steps)
        yield "task.train.max_steps", max(steps, least)


def _ProposeReading(
    p: PretrainedPictures.Params, published: processor.Preprocessing, has_new_head: bool
) -> Iterator[tuple[str, Any]]:
    """Proposes the published preprocessing, changed where a new head needs more of a picture."""
    channels, keep_proportions = 3, published.keep_proportions
    if p.data_dir:
        yield from own_input.ProposeDepth(p)
        examples = PretrainedPictures.Catalogue(p).Set(p.split)
    if has_new_head:
        channels = 3 if any(pictures.FactsOf(x).has_colour for x in examples) else 1
        cues = Cues(examples if p.adapt_to_labels else examples.Take([]), p.value_range)
        own_input.RefuseLostSize(p, cues)
        if not p.shortest_side:
            keep_proportions |= cues.NeedProportions()
    yield "input.data_shape", (*published.frame, channels)
    yield "input.keep_proportions", keep_proportions
    if published.shortest_side and not (has_new_head or p.keep_proportions):
        scale = max(
            ours / theirs for ours, theirs in zip(p.data_shape[:2], published.frame, strict=True)
        )
        yield "input.shortest_side", round(published.shortest_side * scale)
    for name in ("resample", "mean", "std"):
        yield f"input.{name}", getattr(published, name)
    if p.data_dir:
        yield from own_input.ProposeLimits(p)
