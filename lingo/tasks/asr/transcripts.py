"""Transcripts as text: their normal form, and files that hold one a line after an id."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from lingo.core.data.readers import text
from lingo.core.data.readers.columns import Column
from lingo.core.data.readers.problems import Problems

MAX_CHARS = 100_000
"""The longest line: about two hours of speech. Aligning two takes the product of their lengths."""
# The names in a header. One that was taken for an utterance would count as a word that was heard.
_ID = Column("id", ("utt", "utt_id", "utterance_id", "key", "path", "file", "filename", "audio"))
_TEXT = Column("text", ("transcript", "transcription", "sentence", "reference", "hypothesis"))
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese, with their punctuation.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u312f\u31a0-\u31ff\u3400-\u9fff"
    "\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"
)
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff]")  # Spaces of no width, and marks of direction.
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")
_SPACE_BESIDE_UNSPACED = re.compile(f"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])")


def Normalize(transcript: str) -> str:
    """Composes accents, and leaves one space between words. Case and punctuation stay.

    >>> Normalize(" Two\\u00a0 words ")
    'Two words'
    """
    return " ".join(unicodedata.normalize("NFC", transcript).split())


def Words(transcript: str) -> list[str]:
    """Splits a transcript into words. In a script without spaces, each character is one.

    >>> Words("我用 Python 写")
    ['我', '用', 'Python', '写']
    >>> Words("ሰላም፡ለዓለም")
    ['ሰላም', 'ለዓለም']
    """
    spaced = transcript.replace("\N{ETHIOPIC WORDSPACE}", " ")
    return _WORD.findall(Normalize(_INVISIBLE.sub("", spaced)))


def IsSpaced(transcript: str) -> bool:
    """Whether none of it is in a script that is written without spaces."""
    return not re.search(f"[{_UNSPACED}]", transcript)


def Characters(transcript: str) -> str:
    """Normalises a transcript, and drops the arbitrary spaces in a script that needs none."""
    return _SPACE_BESIDE_UNSPACED.sub("", Normalize(_INVISIBLE.sub("", transcript)))


def WithoutCaseOrPunctuation(transcript: str) -> str:
    """Lower-cases a text and drops its punctuation, except an apostrophe within a word.

    >>> WithoutCaseOrPunctuation("'Well-known,' isn\\u2019t it?")
    "well known isn't it"
    """
    folded = unicodedata.normalize("NFKC", transcript).casefold().replace("\u2019", "'")
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in folded)
    return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))


def Join(texts: Iterable[str]) -> str:
    """Transcripts one after another, with a space between them unless their script has none.

    >>> Join(["one", "", "two"]), Join(["你好", "再见"])
    ('one two', '你好再见')
    """
    joined = ""
    for part in filter(None, texts):
        needs_space = joined and not re.fullmatch(f"[{_UNSPACED}]{{2}}", joined[-1] + part[0])
        joined += f" {part}" if needs_space else part
    return joined


def Read(
    path: Path, problems: Problems, separator: str = "\t", *, encoding: str | None = None
) -> Iterator[tuple[int, str, str]]:
    """`(line, id, transcript)` for each line that is not blank. A lone id has no words."""
    first_lines: dict[str, int] = {}
    for number, line in enumerate(text.ReadLines(path, encoding=encoding, max_chars=MAX_CHARS), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        key, found, words = line.lstrip(" ").partition(separator)
        key = unicodedata.normalize("NFC", key.strip())
        # Quotes around the text are its own, unless the line shows a CSV writer's hand.
        if _QUOTED.fullmatch(key) or '""' in words:
            key, words = Unquote(key), Unquote(words)
        if separator == "\t" and _IsHeader(key, words):
            continue
        if separator == "\t" and _IsHeader(words, key):
            problems.Add(f"{where}: this header puts the text first. The id must come first.")
        elif not key or (not found and len(key.split()) > 1):
            between = "a tab" if separator == "\t" else "a space"
            problems.Add(f"{where}: it must be an id, {between} and the text.")
        elif "\t" in words.strip():
            problems.Add(f"{where}: it has a third column, or a tab within its text.")
        elif first_lines.setdefault(key, number) != number:
            problems.Add(f"{where}: the id {key!r} is on line {first_lines[key]} too.")
        else:
            yield number, key, Normalize(words)


def _IsHeader(first: str, second: str) -> bool:
    return bool(_ID.Candidates([first]) and _TEXT.Candidates([second]))


def Unquote(cell: str) -> str:
    """A cell without the quotes that a CSV writer has put around it and doubled within it."""
    quoted = _QUOTED.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell
