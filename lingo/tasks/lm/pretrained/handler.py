"""How `--mode=predict` asks a pretrained language model, and shows its reply as it comes."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.data.readers import Column, Problems, table
from lingo.core.model.predict_handler import RunSubgraph
from lingo.core.pretrained import HubTokenizer
from lingo.core.pretrained.chat import ChatTemplate, Turn
from lingo.errors import DataError
from lingo.tasks.lm import prompts
from lingo.tasks.lm.pretrained import conversations
from lingo.tasks.lm.pretrained.input_generator import TuningInput


class TextStreamer:
    """Writes a text to the terminal while it is being generated."""

    def __init__(self, tokenizer: HubTokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] | None = None
        self._shown = 0

    @contextlib.contextmanager
    def Showing(self) -> Iterator[None]:
        """Shows the one text that is generated within."""
        self._ids, self._shown = [], 0
        try:
            yield
        finally:
            self._ids = None

    def Add(self, ids: np.ndarray) -> np.ndarray:
        """Shows the token that a decoding step reads, and returns `ids` unchanged.

        The first call brings the prompt's last token, which is not shown.
        """
        if self._ids is not None:
            self._ids.append(int(ids[0]))
            # A token may hold only a part of a character, which waits for the rest.
            self._Show(self._tokenizer.Decode(self._ids[1:]).rstrip("\ufffd"))
        return ids

    def Finish(self, ids: Sequence[int]) -> None:
        """Shows what is left of the whole result."""
        self._Show(self._tokenizer.Decode(ids) + "\n")

    def _Show(self, text: str) -> None:
        """Prints the part of `text`, the whole reply so far, that has not been shown."""
        # A model's control characters must not steer the terminal.
        new = "".join(x for x in text[self._shown :] if x in "\n\t" or not _IsControl(x))
        print(new, end="", file=sys.stderr, flush=True)
        self._shown = max(self._shown, len(text))


def _IsControl(character: str) -> bool:
    return character < " " or "\x7f" <= character <= "\x9f"


class ChatHandler(prompts.PromptHandler):
    """Replies to conversations. A bare prompt is a user's turn, or else text to continue.

    Args:
        encoder: Turns text that is to be continued into the model's ids.
        max_tokens: The limit on a prompt.
        generator: The model's input, which has the tokenizer and says what a prompt is.
        streamer: What the serving function writes each token to, if it decodes only one hypothesis.
    """

    function = "predict_ids"

    def __init__(
        self,
        encoder: prompts.PromptEncoder,
        max_tokens: int,
        generator: TuningInput,
        streamer: TextStreamer | None,
    ) -> None:
        super().__init__(encoder, max_tokens, generator.params.text_column)
        self._params, self._tokenizer = generator.params, generator.tokenizer
        self._streamer = streamer
        self._command_line_prompts: list[prompts.Prompt] = []

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, datetime.date.today())

    def Read(self, path: Path) -> Iterator[tuple[str, prompts.Prompt]]:
        if not table.HoldsRows(path, encoding=self.encoding):
            return super().Read(path)
        column = conversations.PromptColumn(path, self._params, self.encoding)
        if not (self._params.conversations or column.holds_json):
            return super().Read(path)
        return self._ReadConversations(path, column)

    def ReadPrompt(self, text: str) -> prompts.Prompt:
        """Encodes a `--prompt`, and remembers it, so that `_Generate` can stream its reply."""
        self._command_line_prompts.append(super().ReadPrompt(text))
        return self._command_line_prompts[-1]

    def _ReadConversations(
        self, path: Path, column: Column
    ) -> Iterator[tuple[str, prompts.Prompt]]:
        problems, wanted = Problems(), conversations.WithOptional([column], self._params)
        for row in table.ReadTable(path, wanted, problems, encoding=self.encoding):
            try:
                turns = conversations.TurnsOfRow(row, [column])
                if turns and turns[-1]["role"] == "assistant":  # It is the one to compare with.
                    turns.pop()
                yield (
                    f"{path}:{row.line}",
                    self._ChatPrompt(turns, f"{row.where}: the conversation"),
                )
            except DataError as error:
                problems.Add(error)
        problems.Raise()

    def _Encode(self, text: str, what: str) -> prompts.Prompt:
        if self._params.conversations:
            return self._ChatPrompt([{"role": "user", "content": text}], what)
        return super()._Encode(text, what)

    def _ChatPrompt(self, turns: Sequence[Turn], what: str) -> prompts.Prompt:
        """Returns the prompt that asks the model to reply to `turns`, by its chat template."""
        if not turns or turns[-1]["role"] != "user":
            raise DataError(f"{what} does not end with a user's turn to reply to.")
        try:
            ids = self._template.Prompt(turns)
        except DataError as error:
            raise DataError(f"{what}: {error}") from None
        return self._Checked(prompts.Prompt(None, ids), what)

    def _Generate(self, examples: Sequence[prompts.Prompt], run: RunSubgraph) -> Mapping[str, Any]:
        """Generates. If there is just one `--prompt`, a terminal shows the reply as it grows."""
        given = self._command_line_prompts
        is_only_prompt = len(given) == len(examples) == 1 and examples[0] is given[0]
        if not (self._streamer and is_only_prompt and sys.stderr.isatty()):
            return super()._Generate(examples, run)
        with self._streamer.Showing():
            fetches = super()._Generate(examples, run)
        self._streamer.Finish(fetches["new_ids"][0, 0, : fetches["new_lengths"][0, 0]])
        return fetches
