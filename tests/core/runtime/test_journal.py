import contextlib
import json
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from lingo.core.runtime import journal


@given(cut=st.integers(0, 120), step=st.integers(0, 6))
def test_rewinding_a_file_cut_anywhere_leaves_whole_lines_up_to_the_step(cut, step):
    lines = [json.dumps({"step": n, "x": n / 2}) + "\n" for n in range(1, 6)]
    kept = lines[: min(step, "".join(lines)[:cut].count("\n"))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "metrics.jsonl"
        path.write_text("".join(lines)[:cut])
        record = journal.Journal(Path(folder))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(record.Close)
            assert record.Rewind(step) == (json.loads(kept[-1]) if kept else None)
            record.Line(9, {})
        assert path.read_text() == "".join(kept) + '{"step": 9}\n'


def test_two_jobs_that_score_one_set_keep_each_others_lines(tmp_path):
    first, second = journal.Journal(tmp_path), journal.Journal(tmp_path)
    for record, step in ((first, 1), (second, 3), (first, 2)):
        record.Replace(step, {})
    first.Close()
    second.Close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'
