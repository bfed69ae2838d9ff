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
    "{{ raise_exception('it was not made for chat, and takes only one prompt and its completion. "
    "Choose a chat model, whose name often ends in Instruct') }}{% endif %}"
    "{{ START + messages[0].content + '\\n' }}"
    "{% if messages[1:] %}{{ messages[1].content + END }}{% endif %}"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

# Unicode keeps these two code points for a program's own use, so no proper text has them.
_ESCAPE, _PLACEHOLDER = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]+){_ESCAPE}")


class ChatTemplate:
    """Gives the ids that transformers' `apply_chat_template` does.

    There are two differences. A special token's spelling within a turn stays text, so that no turn
    can end itself or begin another. And the last answer always follows the very tokens that the
    model is asked with. For a model that has no template, a prompt is followed by a line end, and
    its completion by the end token.

    Args:
        tokenizer: The model's tokenizer, which holds the template.
        today: The date, for a template that tells the model of it.
    """

    def __init__(self, tokenizer: HubTokenizer, today: datetime.date) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.chat_template or _PlainTemplate(tokenizer)
        self._template = _Compile(self.source)
        self._variables = {
            **tokenizer.special_tokens,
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
        turns = self._EscapeSpecialTokens(turns)
        return self._Encode(self._Render(turns, add_generation_prompt=True))

    def EncodeForTraining(self, turns: Sequence[Turn]) -> tuple[list[int], list[bool]]:
        """Encodes turns that end with an answer. Returns the ids, and a mask of the answers.

        An answer is all that the model would generate in an assistant's turn, with its end token.
        """
        turns = self._EscapeSpecialTokens(turns)
        asked = turns[:-1]
        prompt = self._Render(asked, add_generation_prompt=True)
        answers = [index for index, turn in enumerate(asked) if turn["role"] == "assistant"]
        spans = [self._SpanOfEarlierAnswer(asked, index, prompt) for index in answers]
        ids, prompt_length = self._EncodePromptAndAnswer(prompt, self._LastAnswer(turns, prompt))
        token_spans = [
            [_CommonPrefixLength(self._Encode(prompt[:end]), ids) for end in span] for span in spans
        ]
        is_answer: list[bool] = []
        for first, stop in [*token_spans, [prompt_length, len(ids)]]:
            is_answer += [False] * (first - len(is_answer))
            is_answer += [True] * (stop - len(is_answer))
        return ids, is_answer

    @property
    def end_id(self) -> int:
        """The token with which the template ends an answer."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        return self.EncodeForTraining(turns)[0][-1]

    def WithSystemPrompt(self, prompt: str) -> str:
        """Returns a template's source that gives this system prompt to a chat that has none."""
        if special := self._needs_escape.search(prompt):
            raise DataError(
                f"The system prompt spells the special token {special[0]!r}, which a chat template "
                "cannot hold as plain text. Remove it from the system prompt."
            )
        # JSON's escapes are Jinja's too. Without a percent sign, nothing in it looks like a tag.
        literal = json.dumps(prompt, ensure_ascii=False).replace("%", r"\u0025")
        return (
            "{% if messages[0]['role'] != 'system' %}"
            f"{{% set messages = [{{'role': 'system', 'content': {literal}}}] + messages | list %}}"
            f"{{% endif %}}\n{self.source}"
        )

    def _LastAnswer(self, turns: Sequence[Turn], prompt: str) -> str:
        """Returns the text that the model should generate after `prompt` for the last turn."""
        whole, content = self._Render(turns), turns[-1]["content"]
        before, after = self._TextAroundContent(turns, len(turns) - 1, add_generation_prompt=False)
        answer = whole[len(prompt) : self._EndOfAnswer(whole, after)]
        if whole.startswith(prompt) and _ContainsContent(answer, content):
            return answer
        # This template renders a generation prompt differently from a finished turn. It may, for
        # instance, end the prompt with <think>, and drop all reasoning from a finished turn.
        opening = prompt[_CommonPrefixLength(before, prompt) :].strip()
        space = "" if prompt[-1:].isspace() else before[len(before.rstrip()) :]
        rest = content.strip().removeprefix(opening).lstrip()
        return space + rest + after[: self._EndOfAnswer(after, after)]

    def _SpanOfEarlierAnswer(
        self, turns: Sequence[Turn], index: int, prompt: str
    ) -> tuple[int, int]:
        """Where one answer starts and ends in `prompt`, which renders all the turns."""
        before, after = self._TextAroundContent(turns, index, add_generation_prompt=True)
        asked = self._Render(turns[:index], add_generation_prompt=True) if index else before
        start = len(asked) if prompt.startswith(asked) else _CommonPrefixLength(before, prompt)
        end = self._EndOfAnswer(prompt, after)
        if not _ContainsContent(prompt[start:end], turns[index]["content"]):
            raise DataError(
                f"the model's chat template cuts away a part of turn {index + 1}, as some do with "
                "the reasoning of earlier answers. Remove that part, or end the conversation there."
            )
        return start, end

    def _TextAroundContent(
        self, turns: Sequence[Turn], index: int, add_generation_prompt: bool
    ) -> tuple[str, str]:
        """Returns the rendered text before and after the content of the turn at `index`."""
        blanked = [*turns[:index], {**turns[index], "content": _PLACEHOLDER}, *turns[index + 1 :]]
        text = self._Render(blanked, add_generation_prompt)
        before, placeholder, after = text.partition(_PLACEHOLDER)
        if not placeholder:
            raise DataError(f"the model's chat template leaves out turn {index + 1}.")
        return before, after

    def _EndOfAnswer(self, text: str, after: str) -> int:
        """Returns the index in `text` just past an answer's end token.

        `after` is the rendered text that follows the answer's content.
        """
        common_suffix = _CommonPrefixLength(after[::-1], text[::-1])
        end = self._end_of_turn.match(text, len(text) - common_suffix)
        if not end:
            raise DataError(
                "the model's chat template ends an answer with no special token, so the model "
                "could not learn where to stop."
            )
        return end.end()

    def _Render(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        try:
            text: str = self._template.render(
                self._variables, messages=turns, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, which may fail in any way.
            reason = str(error).removesuffix(".")
            raise DataError(f"the model's chat template refuses it: {reason}.") from None
        return text

    def _EscapeSpecialTokens(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns with each special token's spelling hidden from the template and tokenizer."""

        def Escape(match: re.Match[str]) -> str:
            return f"{_ESCAPE}{match[0].encode().hex()}{_ESCAPE}"

        return [{**x, "content": self._needs_escape.sub(Escape, x["content"])} for x in turns]

    def _EncodePromptAndAnswer(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """Returns the ids of a prompt and its answer, and how many of them are the prompt's."""
        prompt_ids, ids = self._Encode(prompt), self._Encode(prompt + answer)
        if ids[: len(prompt_ids)] != prompt_ids:
            # A token straddles the boundary, as a line end and an indent may. The model will be
            # given the prompt alone, so the two are encoded separately.
            separately = prompt_ids + self._Encode(answer, continues_text=True)
            # That must not change the text, but older Llama tokenizers would add a space.
            if self._tokenizer.Decode(separately) == self._tokenizer.Decode(ids):
                ids = separately
        return ids, _CommonPrefixLength(prompt_ids, ids)

    def _Encode(self, text: str, *, continues_text: bool = False) -> list[int]:
        """Encodes rendered text. A piece that holds an escape is encoded as plain text.

        With `continues_text`, it gets no space that the tokenizer puts at the start of a text.
        """
        ids: list[int] = []
        pending = ""
        for number, piece in enumerate(self._special.split(text)):
            is_continuation = continues_text and number == 0
            if _ESCAPE not in piece and not is_continuation:
                pending += piece
                continue
            plain = _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
            ids += self._tokenizer.Encode(pending)
            ids += self._tokenizer.EncodePlain(plain, follows_token=number > 0 or is_continuation)
            pending = ""
        return ids + self._tokenizer.Encode(pending)


def _PlainTemplate(tokenizer: HubTokenizer) -> str:
    """Returns the fallback template for a model that has no chat template."""
    tokens = {"START": tokenizer.prefix_ids, "END": [tokenizer.eos_id]}
    return re.sub("START|END", lambda x: repr(tokenizer.Decode(tokens[x[0]])), _WITHOUT_TEMPLATE)


def _ContainsContent(text: str, content: str) -> bool:
    """Whether all of a turn's content is in the text. A template may trim it, or add line ends."""
    return "".join(content.split()) in "".join(text.split())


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
    try:
        return environment.from_string(WithoutGenerationTags(source))
    except jinja2.TemplateSyntaxError as error:
        raise DataError(
            f"The model's chat template is not valid Jinja, at its line {error.lineno}: "
            f"{error.message}"
        ) from None


def WithoutGenerationTags(source: str) -> str:
    """Replaces transformers' `generation` tags, which mark answers but add no text, with no-ops."""
    return _GENERATION_TAG.sub(lambda x: f"{x[1]}{'endif' if x[2] else 'if true'}{x[3]}", source)


def _AnyOf(spellings: Sequence[str]) -> str:
    """A regular expression for any of them, which prefers the longest."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _CommonPrefixLength(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(first), len(second)))
