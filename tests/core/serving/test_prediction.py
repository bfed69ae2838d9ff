import os
from pathlib import Path

import numpy as np
import pytest

from lingo.core.predict_handler import OutputFile, PredictHandler
from lingo.core.serving.prediction import Prediction
from lingo.errors import DataError, RunError, UserError


class Shouter(PredictHandler):
    """Each file's text in capitals."""

    suffixes = (".txt", ".gz", ".txt.gz")
    batch_size = 2
    output_files = "optional"

    def __init__(self):
        self.events = []

    def Read(self, path):
        self.events.append(path.name)
        if not (text := path.read_text()):
            raise DataError(f"{path}: it is empty.")
        yield str(path), text

    def Predict(self, examples, run):
        self.events.append(len(examples))
        if "poison" in examples:
            raise DataError("it is poison.")
        for text in examples:
            file = OutputFile(".txt", lambda path, text=text: path.write_text(text.upper()))
            yield {"length": len(text), "output": file}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def Write(*names):
    """Each file holds its own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    return [*map(Path, names)]


def Outputs(inputs, output_dir):
    prediction = Prediction(Shouter(), [*map(Path, inputs)], (), Path(output_dir))
    lines = list(prediction.Lines(None))
    for line in lines:
        assert Path(line["output"]).read_text() == line["input"].upper()
        assert Path(line["input"]).read_text() == line["input"]
    return [line["output"] for line in lines]


def test_streams_in_batches_and_passes_over_strays():
    Write("in/b.txt", "in/a.TXT", "in/sub/c.txt", "in/notes.md", "in/._a.txt", "named.md")
    handler = Shouter()
    lines = Prediction(handler, [Path("in"), Path("named.md")]).Lines(None)
    assert next(lines) == {"input": "in/a.TXT", "length": 8}
    assert handler.events == ["a.TXT", "b.txt", 2]
    assert [line["input"] for line in lines] == ["in/b.txt", "in/sub/c.txt", "named.md"]


def test_the_file_that_takes_the_results_is_no_input():
    _, results = Write("in/a.txt", "in/results.txt")
    original = os.dup(1)
    with results.open("a") as file:
        os.dup2(file.fileno(), 1)
    try:
        lines = list(Prediction(Shouter(), [Path("in")]).Lines(None))
    finally:
        os.dup2(original, 1)
        os.close(original)
    assert [line["input"] for line in lines] == ["in/a.txt"]


@pytest.mark.parametrize("wrap", [float, np.float32, lambda x: [{"values": np.array([1, x])}]])
def test_an_answer_of_nan_is_a_failure_that_names_its_file(caplog, wrap):
    class Numbers(PredictHandler):
        def Read(self, path):
            if path.name == "empty":
                raise DataError("it has no number.")
            yield str(path), float(path.name)

        def Predict(self, examples, run):
            return [{"value": wrap(x)} for x in examples]

    prediction = Prediction(Numbers(), Write("1", "nan", "empty", "-inf"))
    assert [line["input"] for line in prediction.Lines(None)] == ["1", "-inf"]
    assert prediction.failures == 2
    assert "nan: the model's answer is NaN" in caplog.text
    assert "empty: it has no number." in caplog.text


def test_a_refused_prompt_keeps_its_place_if_that_is_asked_for():
    class Prompted(Shouter):
        def ReadPrompt(self, text):
            if not text:
                raise DataError("--prompt is empty.")
            return text

    prediction = Prediction(Prompted(), [], ["", "poison", "ab"], keep_refused=True)
    assert list(prediction.Lines(None)) == [
        {"input": "", "error": "The prompt is empty."},
        {"input": "poison", "error": "it is poison."},
        {"input": "ab", "length": 2},
    ]
    assert not prediction.failures


def test_bad_inputs_are_named_and_the_rest_go_on(caplog):
    empty, poison, *good = Write("in/a.txt", "in/b.txt", "in/c.txt", "in/d.txt")
    empty.write_text(""), poison.write_text("poison"), Write("other/x.md")
    prediction = Prediction(Shouter(), [Path("missing.txt"), Path("other"), Path("in")])
    assert [line["input"] for line in prediction.Lines(None)] == [*map(str, good)]
    assert prediction.failures == 4
    assert caplog.messages == [
        "missing.txt: No such file or directory.",
        "other: it holds no file of a kind that this model reads.",
        "in/a.txt: it is empty.",
        "in/b.txt: it is poison.",
    ]


def test_no_two_inputs_share_an_output():
    Write("x/a-2.txt", "x/a.txt", "x/a.txt.gz", "x/sub/a.txt", "y/A.txt", "y/b.1.txt")
    names = ["a-2", "a", "a-3", "sub/a", "A-4", "b.1"]
    assert Outputs(["x", "y"], "out") == [f"out/{name}.txt" for name in names]
    assert len([path for path in Path("out").rglob("[!.]*") if path != Path("out/sub")]) == 6


def test_no_output_overwrites_an_input():
    Write("x/a.txt", "x/a-2.txt")
    assert Outputs(["x"], "x") == ["x/a-2-2.txt", "x/a-3.txt"]


def test_outputs_within_the_inputs_are_not_read_again():
    Write("x/a.txt")
    assert Outputs(["x"], "x/out") == Outputs(["x"], "x/out") == ["x/out/a.txt"]


class Renamer(Shouter):
    def OutputName(self, example):
        return Path(example).stem


@pytest.mark.parametrize("handler", [Shouter, Renamer])
def test_a_clash_with_the_users_file_is_refused_before_anything_is_written(handler):
    Write(*(f"x/{name}.txt" for name in "abcde"), "labels/e.txt")
    with pytest.raises(UserError, match=r"would overwrite labels/e\.txt"):
        next(Prediction(handler(), [Path("x")], (), Path("labels")).Lines(None))
    assert [path.read_text() for path in Path("labels").iterdir()] == ["labels/e.txt"]


def test_outputs_go_beside_the_users_files_and_numbering_steps_over_them():
    Write("x/a.txt", "y/a.txt")
    others = Write("out/a.json", "out/a-2.txt")
    for _ in range(2):
        assert Outputs(["x", "y"], "out") == ["out/a.txt", "out/a-3.txt"]
    assert [path.read_text() for path in others] == ["out/a.json", "out/a-2.txt"]


def test_a_failed_write_names_its_file():
    Write("a.txt", "out")
    with pytest.raises(RunError, match=r"Cannot write out/a\.txt"):
        Outputs(["a.txt"], "out")


def test_flags_that_do_not_suit_the_handler():
    handler = Shouter()
    with pytest.raises(UserError, match="does not read text"):
        Prediction(handler, [], ["hello"])
    handler.output_files = "required"
    with pytest.raises(UserError, match="Name their folder with --output_dir"):
        Prediction(handler, [])
    handler.output_files = "never"
    with pytest.raises(UserError, match="--output_dir has no effect"):
        Prediction(handler, [], (), Path("out"))


def test_rows_name_their_outputs_within_the_folder_and_spare_the_files_listed():
    class Lister(Shouter):
        def Read(self, path):
            return [(name, name) for name in path.read_text().split()]

        def OtherFiles(self, path):
            return map(Path, path.read_text().split())

        def OutputName(self, example):
            return example.removesuffix(".txt")

    Write("out/a.txt")
    Path("list.txt").write_text("a.txt sub/b.txt ../c.txt /d.txt out/a.txt")
    lines = Prediction(Lister(), [Path("list.txt")], (), Path("out")).Lines(None)
    expected = ["out/a-2.txt", "out/sub/b.txt", "out/c.txt", "out/d.txt", "out/out/a.txt"]
    assert [line["output"] for line in lines] == expected
    assert Path("out/a.txt").read_text() == "out/a.txt"


class ByLength(PredictHandler):
    """Each line of a file, which it gives back."""

    batch_size, batch_length = 4, 20

    def __init__(self):
        self.batches, self.read = [], 0

    def Read(self, path):
        for line in path.read_text().split():
            self.read += 1
            yield line, line

    def Length(self, example):
        return len(example)

    def Predict(self, examples, run):
        self.batches.append([*map(len, examples)])
        if "xxx" in examples:
            raise DataError("it is poison.")
        return [{"text": text} for text in examples]


def test_examples_are_batched_by_length_and_printed_in_their_order():
    lengths = [1, 30, 2, 9, 1, 3, 10, 2, 9, 1]
    Path("a").write_text(" ".join("x" * n for n in lengths))
    handler = ByLength()
    lines = list(Prediction(handler, [Path("a")]).Lines(None))
    assert [len(line["text"]) for line in lines] == [n for n in lengths if n != 3]
    assert all(line["input"] == line["text"] for line in lines)
    assert handler.batches == [[30], [10, 9], [9, 3], [9], [3], [2, 2, 1, 1], [1]]


@pytest.mark.parametrize(("word", "most"), [("x", 64), ("x" * 40, 8)])
def test_it_reads_only_so_far_ahead(word, most):
    Path("a").write_text(f"{word} " * 1000)
    handler = ByLength()
    for done, _ in enumerate(Prediction(handler, [Path("a")]).Lines(None)):
        assert handler.read - done <= most
    assert done == 999
