"""Whisper's vocabulary: its text, languages and prompts, and the tokens that it may not write."""

from __future__ import annotations

import functools
import re

import numpy as np

from lingo.core.params import Count, ParamsError
from lingo.core.pretrained import HubTokenizer
from lingo.errors import DataError, Suggest
from lingo.tasks.asr import transcripts

LANGUAGE_CODES: dict[str, str] = dict(
    pair.split(":")
    for pair in re.findall(
        r"\S+",
        """afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az
        bashkir:ba basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my
        cantonese:yue catalan:ca chinese:zh croatian:hr czech:cs danish:da dutch:nl english:en
        estonian:et faroese:fo finnish:fi french:fr galician:gl georgian:ka german:de greek:el
        gujarati:gu haitian:ht hausa:ha hawaiian:haw hebrew:he hindi:hi hungarian:hu icelandic:is
        indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km korean:ko
        lao:lo latin:la latvian:lv lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk
        malagasy:mg malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi marathi:mr mongolian:mn
        myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc pashto:ps persian:fa polish:pl
        portuguese:pt punjabi:pa romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn sindhi:sd
        sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su swahili:sw
        swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr
        turkmen:tk ukrainian:uk urdu:ur uzbek:uz vietnamese:vi welsh:cy yiddish:yi yoruba:yo""",
    )
)
"""Whisper's code for each language, by the first word of its English name."""

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


class WhisperTokenizer(HubTokenizer):
    """A Whisper model's tokenizer. Its ids below the end of text are text, and the rest are not."""

    class Params(HubTokenizer.Params):
        multilingual: bool = True
        """False for the `.en` models, whose prompt names no language."""
        suppressed_ids: list[Count] = []
        """The tokens that are never written, such as brackets and the signs for music."""
        first_suppressed_ids: list[Count] = []
        """The tokens that a text may not start with."""

    def Encode(self, text: str) -> list[int]:
        """The ids of a transcript, which starts with a space unless its script has none."""
        has_spaces = " " in transcripts.Characters(f"a {text[:1]}")
        return self.EncodePlain(f" {text}" if has_spaces else text)

    @property
    def spellings(self) -> list[bytes]:
        """The bytes of each id. They may be only a part of a character."""
        return self._spellings

    @functools.cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language that the model has, by its code."""
        if not self.params.multilingual:
            return {"en": self.start_id}  # It is never put in a prompt.
        matches = filter(None, map(_LANGUAGE_TOKEN.fullmatch, self.added_tokens))
        return {match[1]: self._Special(match[1]) for match in matches}

    def LanguageCode(self, language: str) -> str:
        """The code of a language that is given as `fr`, `<|fr|>`, `fr-CA` or `French`."""
        word = re.split("[ _-]", language.strip("<|> ").casefold())[0]
        code = LANGUAGE_CODES.get(word, word)
        if code in self.languages:
            return code
        if not self.params.multilingual:
            raise ParamsError(
                f"task.language is {language!r}, but this model knows only English. Use one "
                "without .en in its name."
            )
        names = [name for name, code in LANGUAGE_CODES.items() if code in self.languages]
        raise ParamsError(
            f"task.language is {language!r}, which this model does not have.{Suggest(word, names)} "
            f"It has: {', '.join(sorted(self.languages))}. To tune it on another language, name "
            "the most similar one."
        )

    @property
    def start_id(self) -> int:
        return self._Special("startoftranscript")

    @property
    def no_speech_id(self) -> int:
        """What the model writes in place of a language if it hears no speech."""
        return self._Special("nocaptions" if self.TokenId("<|nocaptions|>") else "nospeech")

    def Prompt(self, language_id: int) -> list[int]:
        """The ids that ask for a transcript in a language, without the tokens of times."""
        task = [language_id, self._Special("transcribe")] if self.params.multilingual else []
        return [self.start_id, *task, self._Special("notimestamps")]

    def Forbidden(self, size: int, *, first: bool) -> np.ndarray:
        """`[size]`: whether each id may not be written, as the `first` of a text or later."""
        p, ids = self.params, np.arange(size)
        listed = [*p.suppressed_ids, *(p.first_suppressed_ids if first else [])]
        return (ids > self.eos_id) | np.isin(ids, listed)

    def _Special(self, name: str) -> int:
        if (token_id := self.TokenId(f"<|{name}|>")) is None:
            raise DataError(f"The model's tokenizer is not Whisper's: it has no <|{name}|>.")
        return token_id
