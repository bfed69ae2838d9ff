import csv
import io
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.commands import score_transcripts as score
from lingo.tasks.asr.scoring import Scorer

REF = "u1\tthe cat sat\nu2\tcafé au lait\nu3\tyes\n"
HYP = "u3\t\nu1\tthe hat sat down\nu2\tcafé au lait\n"


def Distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


sentences = st.lists(st.sampled_from(["a", "A", "ab", "b,", "<unk>"]), max_size=6)


@settings(max_examples=30)
@given(st.lists(st.tuples(sentences, sentences), max_size=3))
def test_errors_are_the_edit_distance(pairs):
    scorer = Scorer()
    for number, (said, heard) in enumerate(pairs):
        scorer.Add(str(number), " ".join(said), "  ".join(heard))
    found = scorer.Figures()
    assert found["errors"] == sum(Distance(*pair) for pair in pairs)
    assert found["char_errors"] == sum(Distance(*map(" ".join, pair)) for pair in pairs)
    assert found["insertions"] - found["deletions"] == sum(len(b) - len(a) for a, b in pairs)
    assert scorer.Alignments().count("REF:") == sum(a != b for a, b in pairs)


@pytest.fixture
def run(tmp_path, capsys):
    def Run(ref, hyp, *flags, encoding="utf-8"):
        (tmp_path / "ref.tsv").write_text(ref, encoding)
        (tmp_path / "hyp.tsv").write_text(hyp, encoding)
        status = score.main([str(tmp_path / "ref.tsv"), str(tmp_path / "hyp.tsv"), *flags])
        out, err = capsys.readouterr()
        assert status == (2 if err else 0)
        return err or json.loads(out)

    return Run


def test_figures_and_aligned_errors(run, tmp_path):
    assert run(REF, HYP, f"--errors={tmp_path / 'errors.txt'}") == {
        "wer": 3 / 7,
        "errors": 3,
        "words": 7,
        "substitutions": 1,
        "insertions": 1,
        "deletions": 1,
        "cer": 9 / 26,
        "char_errors": 9,
        "chars": 26,
        "char_substitutions": 1,
        "char_insertions": 5,
        "char_deletions": 3,
    }
    assert (tmp_path / "errors.txt").read_text().splitlines() == [
        *("u1", "REF: the cat sat ****", "HYP: the hat sat down", "         S       I", ""),
        *("u3", "REF: yes", "HYP: ***", "     D", ""),
    ]


def test_text_without_spaces_is_scored_by_its_characters(run, tmp_path):
    errors = tmp_path / "errors.txt"
    ref, hyp = "u1\t今天 天气 很好\nu2\tไปมา\n", "u1\t今天天汽很好\nu2\tไป มา\n"
    found = run(ref, hyp, f"--errors={errors}")
    assert [found[key] for key in ("wer", "cer", "words", "chars")] == [0.1, 0.1, 10, 10]
    assert errors.read_text("utf-8").splitlines()[1:4] == [
        "REF: 今 天 天 气 很 好",
        "HYP: 今 天 天 汽 很 好",
        "              S",
    ]
    mixed = run("u1\t我用 Python 写\nu2\t안녕 하세요", "u1\t我用Pithon写\nu2\t안녕 하세요")
    assert (mixed["errors"], mixed["words"], mixed["char_errors"]) == (1, 6, 1)


def test_files_as_people_save_them(run):
    ref = "id\ttext\n" + REF.replace("\n", " \r\n\t\r\n").replace("é", "e\u0301").rstrip()
    assert run(ref, HYP.replace("u3\t", "u3"), encoding="utf-8-sig") == run(REF, HYP)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_only_when_it_is_named(run, encoding):
    assert run(REF, HYP, f"--encoding={encoding}", encoding=encoding) == run(REF, HYP)
    assert "--encoding" in run(REF, HYP, encoding=encoding)
    assert "not an encoding of text" in run(REF, HYP, "--encoding=hex")


@pytest.mark.parametrize("top", ["Utt ID\tSentence\n", "Results\t\n\npath\ttext\n"])
def test_a_header_in_both_files_is_not_scored(run, top):
    assert run(top + REF, top + HYP) == run(REF, HYP)


def test_cells_that_a_csv_writer_has_quoted(run):
    plain = 'u1\t"no," I said\nu2\t"a" or "b"\nu3\t"yes"\nu4\t\n'
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        rows = [line.split("\t") for line in ["id\ttext", *plain.splitlines()]]
        csv.writer(saved := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
        found = run(saved.getvalue(), plain)
        assert (found["char_errors"], found["chars"]) == (0, 27)


def test_faults_are_named(run, tmp_path):
    assert "ref.tsv, line 3: " in run(REF, HYP.replace("u3\t\n", ""))
    assert "hyp.tsv, line 4: " in run(REF, HYP + "u4\tmore\n")
    assert "line 4: the id 'u1' is on line 2 too" in run(REF, HYP + "u1\tagain\n")
    assert "line 1: it must be an id, a tab" in run(REF.replace("\t", " "), HYP)
    assert "line 3: it has a third column" in run(REF.replace("yes", "yes\t0.4"), HYP)
    assert "line 1: this header puts the text first" in run("text\tid\nyes\tu1", HYP)
    assert "has no words" in run("", "")
    assert "over the limit" in run("u1\t" + "a " * 60_000, HYP)
    assert "would overwrite" in run(REF, HYP, f"--errors={tmp_path / 'ref.tsv'}")
    assert "Cannot write" in run(REF, HYP, f"--errors={tmp_path}/ref.tsv/errors.txt")


def test_errors_replace_only_earlier_errors(run, tmp_path):
    errors = tmp_path / "errors.txt"
    errors.write_text("my notes")
    assert "would overwrite" in run(REF, HYP, f"--errors={errors}")
    assert errors.read_text() == "my notes"
    errors.unlink()
    for word in ("first", "second"):
        run(f"u1\t{word}", "u1\tother", f"--errors={errors}")
        assert f"REF: {word}" in errors.read_text()
    assert run(REF, HYP, "--errors=/dev/null")["errors"] == 3


def test_a_reader_that_has_left_is_no_error(tmp_path):
    (path := tmp_path / "said.tsv").write_text("u1\tword\n")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        command = [sys.executable, "-m", "lingo.tasks.asr.score", path, path]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_published_example_without_tensorflow(shared):
    files = [shared / f"data/speech/wer_example/test-other.{side}.tsv" for side in ("ref", "hyp")]
    command = [sys.executable, "-X", "importtime", "-m", "lingo.tasks.asr.score", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert (found["errors"], found["words"], round(found["wer"], 6)) == (5029, 52343, 0.096078)
    assert "tensorflow" not in done.stderr


def test_invisible_spaces_and_marks_of_direction_are_no_errors():
    scorer = Scorer()
    scorer.Add("khmer", "ខ្ញុំ\u200bទៅ", "ខ្ញុំទៅ")
    scorer.Add("arabic", "كيف حقك", "\u200fكيف حقك")
    assert scorer.Figures()["wer"] == scorer.Figures()["cer"] == 0
