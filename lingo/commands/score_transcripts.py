"""`python -m lingo.tasks.asr.score REF.tsv HYP.tsv`: scores any recogniser's transcripts."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from lingo.commands import console
from lingo.core.data.readers.problems import Problems
from lingo.core.serving.outputs import OutputWriter
from lingo.errors import DataError, RunError, UserError
from lingo.tasks.asr import transcripts
from lingo.tasks.asr.scoring import Scorer


def _Read(path: Path, problems: Problems, encoding: str | None) -> dict[str, tuple[str, str]]:
    """Maps each id to its file and line, and its words."""
    lines = transcripts.Read(path, problems, encoding=encoding)
    return {key: (f"{path}, line {number}", words) for number, key, words in lines}


def _Score(reference: Path, hypothesis: Path, encoding: str | None) -> Scorer:
    """Scores the hypothesis of each id against its reference. Both files need the same ids."""
    problems, scorer = Problems(), Scorer()
    said, heard = _Read(reference, problems, encoding), _Read(hypothesis, problems, encoding)
    problems.Raise()
    if not any(words for _, words in said.values()):
        raise DataError(f"{reference} has no words. Each line must be an id, a tab and the text.")
    for key, (where, _) in said.items():
        if key not in heard:
            problems.Add(f"{where}: {hypothesis} lacks {key!r}. An id alone is an empty text.")
    for key, (where, _) in heard.items():
        if key not in said:
            problems.Add(f"{where}: {reference} lacks {key!r}.")
    problems.Raise()
    for key, (_, words) in said.items():
        scorer.Add(key, words, heard[key][1])
    return scorer


def _WriteErrors(path: Path, scorer: Scorer) -> None:
    def Write(target: Path) -> None:
        target.write_text(scorer.Alignments(), "utf-8")

    if path.is_char_device() or path.is_fifo():  # Such as /dev/stdout.
        Write(path)
    else:
        OutputWriter("--errors").Write({path: Write})


def main(argv: Sequence[str] | None = None) -> int:
    """Prints the figures as a line of JSON, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m lingo.tasks.asr.score",
        description="Word and character error rates. A line of a file is an id, a tab and text.",
    )
    parser.add_argument("reference", type=Path, metavar="REF.tsv", help="what was said")
    parser.add_argument("hypothesis", type=Path, metavar="HYP.tsv", help="what was recognised")
    parser.add_argument("--errors", type=Path, metavar="FILE", help="gets the aligned errors")
    parser.add_argument("--encoding", metavar="NAME", help="of both files (default utf-8)")
    args = parser.parse_args(argv)
    try:
        scorer = _Score(args.reference, args.hypothesis, args.encoding)
        if args.errors:
            _WriteErrors(args.errors, scorer)
    except (UserError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    console.Print(json.dumps(scorer.Figures()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
