"""How `--mode=predict` reads sources, and reports their translations."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.data.readers import table, text
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.errors import DataError
from lingo.tasks.mt import layouts

_PROBED_LINES = 20
_MAX_CHARS = 20_000
"""The most text in one search, whose memory grows with the number of sentences."""


class SentenceHandler(PredictHandler):
    """Translates a prompt, each line of a text file, or the source of each row of a table."""

    batch_length = _MAX_CHARS

    def __init__(self, languages: layouts.Languages) -> None:
        self._languages = languages
        self.suffixes = (".src", ".sgm")
        if languages.source_name:
            self.suffixes += (f".{languages.source_name.lower()}",)
        elif not languages.is_into_english:
            self.suffixes += (".en",)

    def Accepts(self, path: Path) -> bool:
        target = self._languages.target_name
        is_target = target and f".{target}".lower() in map(str.lower, path.suffixes)
        return not is_target and (super().Accepts(path) or table.IsTextOrTable(path))

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        if table.HoldsRows(path, encoding=self.encoding):
            column = layouts.SourceColumn(path, self._languages, self.encoding)
            return table.ReadExamples(path, column, self._Source, encoding=self.encoding)
        if path.is_file():  # A pipe cannot be read twice.
            top = list(
                itertools.islice(text.ReadLines(path, encoding=self.encoding), _PROBED_LINES)
            )
            if top and layouts.StartsMarkup(top[0]):
                lines = enumerate(layouts.Sentences(path, self.encoding, strip_markup=True), 1)
                return (
                    (f"{path}:{n}", self._Source(x, f"{path}, line {n}")) for n, x in lines if x
                )
            if top and all("\t" in line.strip() for line in top):
                raise DataError(
                    f"{path} has several columns, but no header. Give it one that names a column "
                    "source and call it .tsv, or keep only the sentences to translate."
                )
        return text.ReadExamples(
            path, self._Source, "sentence", encoding=self.encoding, keep_blank=True
        )

    def ReadPrompt(self, text: str) -> str:
        return self._Source(text, "--prompt")

    def _Source(self, source: str, where: str) -> str:
        if len(source) > _MAX_CHARS:
            raise DataError(
                f"{where}: it is over the limit of {_MAX_CHARS:,} characters. Give it one "
                "sentence or one paragraph a line."
            )
        return source.strip()

    def Length(self, example: str) -> int:
        return len(example)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        found = run("default", src_strings=[x.encode(errors="surrogatepass") for x in examples])
        for source, result in zip(examples, Results(found), strict=True):
            yield {"source": source, **result}


def Results(found: Mapping[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """For each source that `Translate` was given, the best translation and the others."""
    columns = found["topk_decoded"], found["topk_scores"], found["topk_truncated"]
    for texts, scores, truncations in zip(*columns, strict=True):
        best, *others = map(_Hypothesis, texts, scores, truncations)
        alternatives = [other for other in others if other["score"] > -np.inf]
        yield best | ({"alternatives": alternatives} if others else {})


def _Hypothesis(translation: bytes, score: float, is_truncated: bool) -> dict[str, Any]:
    fields = {"translation": translation.decode(errors="replace").strip(), "score": float(score)}
    return fields | ({"truncated": True} if is_truncated else {})
