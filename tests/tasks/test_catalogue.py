"""The catalogue's rules, each over every task that they apply to."""

import csv
import importlib
import math
import os
import shutil
import sys

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core import progress_bar
from lingo.core.data.catalogue import CatalogueInput, Example, Origin, cache, examples
from lingo.errors import DataError, RunError
from tests.tasks import catalogues
from tests.tasks.numbered import TASKS, Numbers

WITH_FOLDERS = ["asr", "image", "lm", "mt", "volume"]
WITH_TABLES = ["asr", "image", "mt", "volume"]


def Sets(task, location, **params):
    sets = catalogues.Sets(TASKS[task].cls, location, **{"dev_share": 0} | params)
    return {split: Numbers(own) for split, own in sets.items()}


def WriteTable(task, path, numbers, encoding="utf-8", **columns):
    """A table of these examples, with further columns. Their files lie beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [TASKS[task].Row(path.parent, number, f"{i}") for i, number in enumerate(numbers)]
    lines = [[*rows[0], *columns]]
    lines += [[*row.values(), *more] for row, *more in zip(rows, *columns.values(), strict=True)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    else:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file).writerows(lines)
    return path


# One rule finds the sets.


@pytest.mark.parametrize("task", WITH_FOLDERS)
@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("data/wiki/wiki.train", "data/wiki/wiki.valid", "data/wiki/wiki.test"),
        ("Training set", "devSet", "TEST_2016"),
        ("a test/trainset", "a test/eval", "a test/testing data"),
        ("corpus", "validation", "holdout"),
    ],
)
def test_marks_make_the_sets_at_any_depth(task, names, tmp_path):
    TASKS[task].Write(tmp_path, dict(zip(names, ([0, 1, 2, 3], [4], [5]), strict=True)))
    if task == "image" and names[0] == "corpus":  # Without a mark, a folder is a class.
        for folder in (tmp_path / "corpus").iterdir():
            folder.rename(tmp_path / folder.name)
    assert Sets(task, tmp_path) == {"train": [0, 1, 2, 3], "dev": [4], "test": [5]}


@pytest.mark.parametrize(
    "names",
    [
        (
            "data/wiki/wiki.train.tokens",
            "data/wiki/wiki.valid.tokens",
            "data/wiki/wiki.test.tokens",
        ),
        ("train1.txt", "train2.txt", "test.txt"),
        ("train set.txt", "train set 2.txt", "test set.txt"),
    ],
)
def test_a_language_model_never_trains_on_its_test_file(names, tmp_path):
    catalogues.WriteFiles(tmp_path, {x: TASKS["lm"].Line(n) for n, x in enumerate(names)})
    sets = Sets("lm", tmp_path)
    assert sets["test"] == [2] and 2 not in sets["train"]


@pytest.mark.parametrize("task", WITH_FOLDERS)
@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ({"train": [0], "test": [1], "more": [2, 3, 4, 5, 6, 7]}, "Most of the data.*more"),
        ({"train": [0, 1], "train_val": [2], "test": [3]}, r"could belong to dev \(.*\) or train"),
        ({"test": [0, 1]}, "to train on, only test"),
    ],
)
def test_a_layout_that_would_mislead_is_refused(task, folders, message, tmp_path):
    with pytest.raises(DataError, match=message):
        Sets(task, TASKS[task].Write(tmp_path, folders))


@pytest.mark.parametrize("task", WITH_TABLES)
def test_a_split_column_gives_the_sets(task, tmp_path):
    WriteTable(task, tmp_path / "all.csv", range(4), Split=["train", "Test", "val", "train"])
    assert Sets(task, tmp_path, dev_share=0.5) == {"train": [0, 3], "test": [1], "dev": [2]}


@pytest.mark.parametrize("task", ["asr", "lm", "mt", "volume"])
def test_a_folder_says_which_held_out_set_a_file_is(task, tmp_path):
    TASKS[task].Write(tmp_path, {"europarl": [0, 1], "dev/newstest2013": [2]})
    assert Sets(task, tmp_path) == {"train": [0, 1], "dev": [2]}


@pytest.mark.parametrize("task", ["asr", "image", "volume"])
def test_the_names_of_listed_files_are_marks(task, tmp_path):
    rows = [TASKS[task].Row(tmp_path, n, place) for n, place in enumerate(["_train", "_test"])]
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    (tmp_path / "all.csv").write_text("\n".join(lines))
    assert Sets(task, tmp_path) == {"train": [0], "test": [1]}


def test_a_workbook_with_a_sheet_for_each_set_is_refused(tmp_path):
    book = openpyxl.load_workbook(WriteTable("mt", tmp_path / "all.xlsx", [0, 1]))
    book.active.title = "test"
    book.create_sheet("train").append(["English", "German"])
    book.save(tmp_path / "all.xlsx")
    with pytest.raises(DataError, match="the sheets 'test' and 'train' could each be"):
        Sets("mt", tmp_path)


@pytest.mark.parametrize("task", WITH_TABLES)
def test_a_held_out_table_is_read_or_refused_whatever_its_format(task, tmp_path):
    WriteTable(task, tmp_path / "train.csv", [0, 1])
    (tmp_path / "test.parquet").write_bytes(b"PAR1\0\1")
    with pytest.raises(DataError, match=r"test\.parquet is named for the test set"):
        Sets(task, tmp_path)
    WriteTable(task, tmp_path / "test.xlsx", [2])
    assert Sets(task, tmp_path) == {"train": [0, 1], "test": [2]}


@pytest.mark.parametrize("task", WITH_TABLES)
def test_a_table_is_read_in_the_encoding_that_is_named(task, tmp_path):
    WriteTable(task, tmp_path / "all.csv", [0, 1], "cp1250", note=["", "książka"])
    with pytest.raises(DataError, match=r"all\.csv, line 3: not UTF-8.*--encoding"):
        Sets(task, tmp_path)
    assert Sets(task, tmp_path, encoding="cp1250") == {"train": [0, 1]}


# Copies and groups.


@pytest.mark.parametrize("task", TASKS)
def test_copies_stay_on_one_side_of_the_split(task, tmp_path):
    numbers = [*range(30), *range(30)]
    sets = Sets(task, TASKS[task].Write(tmp_path, {"train": numbers}), dev_share=0.3)
    assert sorted(sets["train"] + sets["dev"]) == sorted(numbers)
    assert 4 <= len(sets["dev"]) <= 34 and not set(sets["train"]) & set(sets["dev"])


@pytest.mark.parametrize("task", TASKS)
def test_copies_of_a_given_set_are_left_out_or_refused(task, tmp_path):
    folder = TASKS[task].Write(tmp_path / "some", {"train": range(6), "val": [4, 5, 6]})
    assert Sets(task, folder) == {"train": [0, 1, 2, 3], "dev": [4, 5, 6]}
    p = TASKS[task].Params(data_dir=str(folder))
    assert f"Left out 2 {p.cls.NOUN} that are copies" in p.Instantiate().Summary()
    with pytest.raises(DataError, match=r"5 of the 6 training examples .* are copies"):
        Sets(task, TASKS[task].Write(tmp_path / "most", {"train": range(6), "val": range(5)}))


@pytest.mark.parametrize("task", WITH_TABLES)
@pytest.mark.parametrize("column", ["group", "Speaker", "PatientID", "subject_id", "Client ID"])
def test_a_group_stays_on_one_side(task, column, tmp_path):
    count = 54 if task == "asr" else 18
    WriteTable(task, tmp_path / "a.csv", range(count), **{column: [n % 9 for n in range(count)]})
    sets = Sets(task, tmp_path, dev_share=0.3)
    assert {n % 9 for n in sets["train"]}.isdisjoint(n % 9 for n in sets["dev"])
    apart = Sets(task, tmp_path, dev_share=0.3, group_columns=[])
    assert not {n % 9 for n in apart["train"]}.isdisjoint(n % 9 for n in apart["dev"])


@pytest.mark.parametrize("task", WITH_TABLES)
def test_the_group_of_a_given_set_is_left_out_of_training(task, tmp_path):
    columns = {"speaker": ["a", "b", "c", "C "], "split": ["train"] * 3 + ["test"]}
    WriteTable(task, tmp_path / "a.csv", range(4), **columns)
    assert Sets(task, tmp_path) == {"train": [0, 1], "test": [3]}


class Listed(CatalogueInput):
    """Takes its examples from a param: `(text, speaker, patient)` for each."""

    class Params(CatalogueInput.Params):
        rows: list[tuple[int, int, int]] = []

    LISTING_PARAMS = ("rows",)

    @classmethod
    def List(cls, listing):
        for number, (text, *groups) in enumerate(listing.params.rows):
            pairs = tuple((f"{i}", f"{value}") for i, value in enumerate(groups) if value)
            yield Origin("train", "", pairs), Example(f"{number}", text=f"{text}")


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 12)] * 3), min_size=1), st.floats(0.01, 1))
def test_nothing_links_the_two_sides_of_any_split(tmp_path_factory, rows, share):
    sets = catalogues.Sets(Listed, tmp_path_factory.mktemp("none"), rows=rows, dev_share=share)
    train, dev = ([int(x.name) for x in sets.get(split, [])] for split in ("train", "dev"))
    assert train and sorted(train + dev) == list(range(len(rows)))
    for a, b in ((rows[i], rows[j]) for i in train for j in dev):
        assert a[0] != b[0] and not any(x and x == y for x, y in zip(a[1:], b[1:], strict=True))


def test_a_sample_is_fair_however_the_examples_alternate(tmp_path):
    p = Listed.Params(data_dir=str(tmp_path), rows=[(n, 0, 0) for n in range(800)], dev_share=0)
    taken = [int(x.name) for x in Listed.ExamplesFor(p.Set(num_samples=200))]
    assert len(taken) == 200 and taken == sorted(taken)
    for part in (np.mod(taken, 2), np.less(taken, 400)):
        assert np.mean(part) == pytest.approx(0.5, abs=0.1)  # Three standard deviations.


# The cache.


@pytest.mark.parametrize("task", TASKS)
def test_what_was_checked_is_cached_until_a_file_changes(task, tmp_path, monkeypatch):
    cls, folder = TASKS[task].cls, TASKS[task].Write(tmp_path / "a", {"train": range(4)})
    calls, inspect = [], cls.Inspect
    monkeypatch.setattr(cls, "Inspect", lambda *args: calls.append(args) or inspect(*args))
    assert Sets(task, folder) == Sets(task, folder) == {"train": [0, 1, 2, 3]}
    assert len(calls) == 4
    shutil.rmtree(folder)
    assert Sets(task, TASKS[task].Write(folder, {"train": range(1, 5)})) == {"train": [1, 2, 3, 4]}


@pytest.mark.parametrize("task", ["lm", "mt"])
def test_tokens_are_cached_for_their_tokenizer(task, tmp_path, monkeypatch):
    p = TASKS[task].Params(data_dir=str(TASKS[task].Write(tmp_path, {"train": range(4)})))
    summary = p.Instantiate().Summary()
    monkeypatch.setattr(p.tokenizer.cls, "Encode", lambda *_: [3])
    assert p.Instantiate().Summary() == summary
    p.tokenizer.append_eos = False
    assert p.Instantiate().Summary() != summary


def test_a_module_beside_the_users_input_counts_for_the_cache(tmp_path, monkeypatch):
    source = """
import words
from lingo.core import catalogue

class Input(catalogue.CatalogueInput):
    @classmethod
    def List(cls, listing):
        yield catalogue.Origin("train", ""), catalogue.Example(text=words.WORD)
"""
    code = catalogues.WriteFiles(tmp_path / "code", {"own_input.py": source})
    data = catalogues.WriteFiles(tmp_path / "data", {})
    monkeypatch.syspath_prepend(code)
    monkeypatch.setattr(examples, "_LOADED_AT", math.inf)  # As if each were a process of its own.
    for word in ("old", "newer"):
        (code / "words.py").write_text(f"WORD = {word!r}")
        importlib.invalidate_caches()
        [example] = catalogues.Sets(importlib.import_module("own_input").Input, data)["train"]
        del sys.modules["own_input"], sys.modules["words"]
        assert example.text == word


def test_a_file_outside_the_folder_counts_for_the_cache_even_with_its_old_date(tmp_path):
    table = WriteTable("image", tmp_path / "a.csv", [0, 1])
    assert Sets("image", table) == {"train": [0, 1]}
    [picture, _] = sorted(tmp_path.glob("*.png"))
    before = picture.stat()
    picture.write_bytes(bytes(before.st_size))
    os.utime(picture, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):  # A fault is not cached away either.
        with pytest.raises(DataError, match="it is damaged"):
            Sets("image", table)


def test_the_cache_is_private_mends_itself_and_forgets_what_is_old(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = tmp_path / "lingo/catalogue"

    def Fetch(key):
        return cache.Fetch(key, {"x": np.int32}, lambda: [{"x": [1]}, {"x": [2]}])["x"].tolist()

    assert Fetch("a") == [1, 2] and root.stat().st_mode & 0o077 == 0
    [entry] = root.iterdir()
    (entry / "x").write_bytes(b"cut")
    assert Fetch("a") == [1, 2]
    for path in (entry, *entry.iterdir()):
        os.utime(path, (0, 0))
    assert Fetch("b") == [1, 2] and not entry.exists()


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert cache.Fetch("a", {"x": np.int32}, lambda: [{"x": [1]}])["x"].tolist() == [1]

    def Full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", Full)
    with pytest.raises(RunError, match=r"No space left.*XDG_CACHE_HOME"):
        cache.Fetch("b", {"x": np.int32}, lambda: [{"x": [1]}])


@pytest.mark.parametrize("task", TASKS)
def test_long_work_shows_its_progress(task, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    Sets(task, TASKS[task].Write(tmp_path / "quick", {"train": range(3)}))
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0)
    Sets(task, TASKS[task].Write(tmp_path / "slow", {"train": range(3)}))
    assert caplog.text.count(f"Checking {TASKS[task].cls.NOUN}: 0 ") == 1


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress_bar.Track("abc", "Counting", 3)) == ["a", "b", "c"]
    shown = capsys.readouterr().err
    assert "Counting" in shown and "━" in shown and "0 of 3" in shown
