"""Turns conversations into ids by a model's own chat template, and finds the answers among them."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lingo.core import extras
from lingo.core.pretrained.tokenizer import HubTokenizer
from lingo.errors import DataError

Turn = Mapping[str, str]
"""One message of a conversation, with its `role` and its `content`."""

_WITHOUT_TEMPLATE = (
    "{% if messages | map(attribute='role') | join(' ') not in ['user', 'user assistant'] %}"
    "{{ raise_exception('the model has none, so it takes only one prompt and its completion. "
    "Choose a chat model, whose name often ends in Instruct') }}{% endif %}"
    "{{ start_of_text + messages[0].content + '\\n' }}"
    "{% if messages[1:] %}{{ messages[1].content + end_of_text }}{% endif %}"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

# Unicode keeps these two code points for a program's own use, so no proper text has them.
_ESCAPE, _PLACEHOLDER = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")


class ChatTemplate:
    """Gives the ids that transformers' `apply_chat_template` does.

    There is one difference: a special token's spelling within a turn stays text, so that no turn
    can end itself or begin another. For a model that has no template, a prompt is followed by a
    line end, and its completion by the end token.

    Args:
        tokenizer: The model's, which has the template.
        today: The date, for a template that tells the model of it.
    """

    def __init__(self, tokenizer: HubTokenizer, today: datetime.date) -> None:
        self._tokenizer = tokenizer
        self._template = _Compile(tokenizer.chat_template or _WITHOUT_TEMPLATE)
        self._variables = {
            **tokenizer.special_tokens,
            "start_of_text": tokenizer.Decode(tokenizer.prefix_ids),
            "end_of_text": tokenizer.Decode([tokenizer.eos_id]),
            "strftime_now": today.strftime,
            "tools": None,
            "documents": None,
        }
        added, special_ids = tokenizer.added_tokens, tokenizer.special_ids
        special = _AnyOf([spelling for spelling in added if added[spelling] in special_ids])
        self._special = re.compile(f"({special})")
        self._needs_escape = re.compile(f"{special}|{_ESCAPE}|{_PLACEHOLDER}")
        self._end_of_turn = re.compile(rf"\s*?({_AnyOf(list(added))})")

    def Prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The ids that the model continues with its reply to a conversation."""
        return self._Encode(self._Render(self._Escaped(turns), add_generation_prompt=True))

    def Example(self, turns: Sequence[Turn]) -> tuple[list[int], list[bool]]:
        """The ids up to the end of the last answer, and whether each is a part of an answer.

        An answer is all that the model would generate in an assistant's turn, with its end token.
        """
        turns = self._Escaped(turns)
        text = self._Render(turns)
        ids = self._Encode(text)
        is_answer: list[bool] = []
        for index in (i for i, turn in enumerate(turns) if turn["role"] == "assistant"):
            start, end = self._SpanOfAnswer(turns, index, text)
            first, stop = (_CommonLength(self._Encode(text[:x]), ids) for x in (start, end))
            is_answer += [False] * (first - len(is_answer))
            is_answer += [True] * (stop - len(is_answer))
        return ids[: len(is_answer)], is_answer

    @property
    def end_id(self) -> int:
        """The token with which the template ends an answer."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        return self.Example(turns)[0][-1]

    def _SpanOfAnswer(self, turns: Sequence[Turn], index: int, text: str) -> tuple[int, int]:
        """Where in `text`, which renders all the turns, one answer starts and ends."""
        # A template may trim or rework the content, so it is found by what stands around it.
        blanked = [*turns[:index], {**turns[index], "content": _PLACEHOLDER}, *turns[index + 1 :]]
        before, placeholder, after = self._Render(blanked).partition(_PLACEHOLDER)
        if not placeholder:
            raise DataError(f"the model's chat template leaves out turn {index + 1}.")
        prompt = self._Render(turns[:index], add_generation_prompt=True) if index else before
        start = len(prompt) if text.startswith(prompt) else _CommonLength(before, text)
        end = self._end_of_turn.match(text, len(text) - _CommonLength(after[::-1], text[::-1]))
        if not end:
            raise DataError(
                "the model's chat template ends an answer with no special token, so the model "
                "could not learn where to stop."
            )
        return start, end.end()

    def _Render(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        try:
            text: str = self._template.render(
                self._variables, messages=turns, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, which may fail in any way.
            reason = str(error).removesuffix(".")
            raise DataError(f"the model's chat template refuses it: {reason}.") from None
        return text

    def _Escaped(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns with each special token's spelling hidden from the template and tokenizer."""

        def Escape(match: re.Match[str]) -> str:
            return f"{_ESCAPE}{match[0].encode().hex()}{_ESCAPE}"

        return [{**x, "content": self._needs_escape.sub(Escape, x["content"])} for x in turns]

    def _Encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return self._tokenizer.Encode(text)
        ids = []
        for piece in self._special.split(text):
            plain = _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
            encode = self._tokenizer.Encode if plain == piece else self._tokenizer.EncodePlain
            ids += encode(plain)
        return ids


@functools.lru_cache(maxsize=4)
def _Compile(source: str) -> Any:
    """A template in Jinja's sandbox, with the settings and helpers that templates are made for."""
    jinja2 = extras.Import("jinja2", "A chat template")
    sandbox = extras.Import("jinja2.sandbox", "A chat template")

    def Refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = Refuse
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # Some templates mark the answers with a tag of transformers' own, which adds no text.
    source = _GENERATION_TAG.sub(lambda x: f"{x[1]}{'endif' if x[2] else 'if true'}{x[3]}", source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(
            f"The model's chat template is not valid Jinja, at its line {error.lineno}: "
            f"{error.message}"
        ) from None


def _AnyOf(spellings: Sequence[str]) -> str:
    """A regular expression for any of them, which prefers the longest."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _CommonLength(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(first), len(second)))
