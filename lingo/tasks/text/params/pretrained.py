"""Published encoders of text, as they are or tuned on the user's labelled texts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lingo import model_registry
from lingo.core import pretrained
from lingo.core.data import unicode_text
from lingo.core.params import values
from lingo.core.pretrained import architectures, sentence_transformers
from lingo.core.runtime.run_folder import RunFolder
from lingo.errors import UserError
from lingo.tasks.text.input_generator import BETWEEN_PAIR, TextInput
from lingo.tasks.text.model import TextClassifier

_DEFAULT_SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


@model_registry.RegisterSingleTaskModel
class Classifier(pretrained.PretrainedModelParams):
    """A published encoder tuned on your texts: --data_dir holds a table of text and label."""

    RATE = 2e-4
    """The learning rate for the default model. A wider or deeper one gets less."""
    HEAD_RATE = 16.0
    """How many times that rate a new head for classes gets."""
    MIN_STEPS = 60

    def Train(self) -> TextInput.Params:
        return TextInput.Params()

    def Task(self) -> TextClassifier.Params:
        p, bert = TextClassifier.Params(name="classifier"), architectures.Bert()
        bert.Configure(pretrained.Config(_DEFAULT_SIZES, p.pretrained, bert.DEFAULTS), p.network)
        p.train.Set(
            learning_rate=self.RATE, max_steps=self.MIN_STEPS, clip_gradient_norm_to_value=1.0
        )
        self.SetShortRun(p.train, final_value=0.01, checkpoints=1)
        return p

    def ProposeFor(
        self, published: pretrained.PretrainedModel, p: Any
    ) -> Iterator[tuple[str, Any]]:
        yield from published.ProposeTokenizer("input.tokenizer")
        recipe = sentence_transformers.Read(published.source)
        yield "task.pooling", recipe.pooling
        yield "task.normalize_embedding", recipe.normalize
        context = p.task.network.num_positions - p.task.network.first_position
        if p.input.data_dir:
            yield "input.max_length", context
            examples = TextInput.ExamplesFor(p.input)
            scripts = unicode_text.Scripts(unicode_text.CharactersOf(examples))
            yield "input.scripts", sorted(set(scripts))
            first = examples[0]
            form = "pair" if BETWEEN_PAIR in first.text else "row"
            yield "input.form", "file" if first.files else form
            yield from self._ProposeHead(published, p)
            yield from self._ProposeTraining(p)
        else:
            yield "input.max_length", min(recipe.max_length or context, context)

    def _ProposeHead(
        self, published: pretrained.PretrainedModel, p: Any
    ) -> Iterator[tuple[str, Any]]:
        if not published.HeadRows(p.input.class_names):
            yield "task.network.head_input", "first" if p.task.pooling == "first" else "mean"
            is_number = p.input.label_kind == "number"
            yield "task.head_rate_multiplier", p.input.label_spread if is_number else self.HEAD_RATE
            yield "task.network.bias_init", float(f"{TextInput.StartingOutput(p.input):.6g}")
        if earlier_run := p.train.init_from_checkpoint_override:
            _CheckSameHeadInput(Path(earlier_run).expanduser(), p.task.network.head_input)

    def _ProposeTraining(self, p: Any) -> Iterator[tuple[str, Any]]:
        stack = p.task.network.stack
        rate = self.RATE * min(384 * 6 / (stack.mdl_dim * stack.num_layers), 1)
        if p.train.lora.rank:
            yield "task.train.lora.pattern", "/stack/"
            yield "task.train.lora.also_train", "/(pooler|head)/"
            rate *= 5
        else:  # Frozen embeddings keep the words that the data lacks close to their neighbours.
            yield "task.train.bprop_variable_exclusion", "/emb/"
        yield "task.train.learning_rate", float(f"{rate:.2g}")

        # A larger set is given more steps, but fewer passes: 10 over 600 texts, 2.5 over 10,000.
        generator = p.input.Instantiate()
        passes = min(max(250 / math.sqrt(len(generator.examples)), 1), 10)
        batches = generator.batches_per_epoch
        steps = round(passes * batches / p.train.accumulation_steps, -1)
        yield "task.train.max_steps", max(int(steps), self.MIN_STEPS)
        yield from TextInput.ProposeWholePass(p, batches)


def _CheckSameHeadInput(source: Path, head_input: str) -> None:
    """Refuses a warm start from a run or checkpoint whose head had another `head_input`."""
    key = "task.network.head_input"
    for line in RunFolder(source).ReadParams() or RunFolder(source.parent.parent).ReadParams():
        if line.key == key and line.text != values.Format(head_input):
            raise UserError(
                f"The head of {source} reads other vectors than this run's would. To start from "
                f"it, set {key}={line.text}."
            )
