"""The examples of docs/guides/input.md, as a user's file, through the command."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest

from lingo import model_registry
from lingo.core.data.records import source
from lingo.runs import user_code
from tests.docs import pages


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "bigrams.py"
    path.write_text("\n".join(pages.Blocks("input.md", "python")), encoding="utf-8")
    user_code.Import([str(path)])
    yield sys.modules["bigrams"]
    del sys.modules["bigrams"], model_registry._registered["bigrams.Model"]


@pytest.fixture
def run(page, new_run, tmp_path, monkeypatch):
    """Makes runs that stand in a folder of text, where every tenth training line is too long."""
    rng = np.random.default_rng(0)

    def Text(count, longest=90):
        lengths = [longest if i % 10 == 0 else rng.integers(2, 60) for i in range(count)]
        return "".join("".join(rng.choice(list("abc "), n)) + "\n" for n in lengths).encode()

    monkeypatch.chdir(tmp_path)
    for name, count in {"news-1.txt": 70, "news-2.txt": 30}.items():
        Path(name).write_bytes(Text(count))
    Path("test.txt").write_bytes(Text(50, longest=80))
    Path("chat.txt.gz").write_bytes(gzip.compress(Text(20)))
    return lambda: new_run("bigrams.Model")


def test_the_small_generators_give_batches(page):
    assert (
        page.Points.Params(batch_size=32).Instantiate().GetPreprocessedInputBatch().x.shape[0] == 32
    )
    batch = page.Squares.Params(batch_size=4).Instantiate().GetPreprocessedInputBatch()
    assert (batch.n.numpy() ** 2 == batch.square.numpy()).all()


def test_a_mixed_bucketed_shuffled_run_resumes_exactly(page, run):
    flags = [f"--model_imports={page.__file__}", "train.summary_interval_steps:1"]
    whole, broken = run(), run()
    outcome = whole(*flags).Says("0.8 from 100 lines in 2 files", "12 too long")
    outcome.Says("Warning: Dropped", "as too long for bucket_upper_bound 80")
    assert outcome.result["eval_test"]["num_samples"] == 50
    broken(*flags, "--max_steps=7", "--job=trainer")
    broken(*flags, "--max_steps=20")
    broken.AssertSameAs(whole)
    Path("news-2.txt").write_text("other\n")
    broken(*flags, "--max_steps=30", status=2).Says("trained on other data")


@pytest.mark.slow
@pytest.mark.parametrize(("short", "steps_kept"), [(10, 0), (1200, 5)])
def test_a_held_out_set_is_scored_whole_or_refused(page, run, short, steps_kept):
    """The check before training sees the first 1,000 lines, and an evaluation sees the last too."""
    Path("test.txt").write_text("ab\n" * short + "a" * 81 + "\n")
    flags = [f"--model_imports={page.__file__}", "--max_steps=8", "train.eval_interval_steps:5"]
    flags += ["task.eval.samples_per_summary:0"]
    command = run()
    command(*flags, status=2).Says(
        "test.txt, has examples that are too long for bucket_upper_bound"
    )
    result = command(*flags, "test.bucket_upper_bound:[20,81]").result
    assert (result["start_step"], result["eval_test"]["num_samples"]) == (steps_kept, short + 1)
    if not steps_kept:
        assert command(flags[0], "--job=evaler_train").result["eval_train"]["num_dropped"] == 12


def test_an_input_with_its_own_ops_is_scored_whole_or_refused(page, run, monkeypatch):
    class OwnOps(page.base_input_generator.BaseInputGenerator):
        def _InputBatch(self):
            def Process(record):
                ids = page.tf.cast(page.tf.io.decode_raw(record, page.tf.uint8), page.tf.int32)
                return page.py_utils.NestedMap(ids=ids), page.tf.size(ids)

            buckets = {"bucket_upper_bound": [2], "bucket_batch_limit": [4]}
            return page.generic_input.GenericInput(
                Process, file_pattern="text:test.txt", **buckets
            )[0]

    monkeypatch.setattr(page.Model, "Test", lambda _: OwnOps.Params(num_samples=8))
    command, flags = run(), [f"--model_imports={page.__file__}", "--max_steps=1"]
    Path("test.txt").write_text("ab\n" * 7 + "abc\n")
    command(*flags, status=2).Says("test.txt, has examples that are too long")
    Path("test.txt").write_text("ab\n" * 8)
    assert command(*flags).result["eval_test"]["num_samples"] == 8


def test_damage_that_shows_only_in_training_is_the_users_to_mend(page, run, monkeypatch):
    monkeypatch.setattr(source, "VERIFIED_BYTES", 0)
    with page.tf.io.TFRecordWriter("a.rec") as writer:
        for i in range(2000):
            writer.write(b"%04d" % i)
    Path("a.rec").write_bytes(Path("a.rec").read_bytes().replace(b"1900", b"1901"))
    flags = [f"--model_imports={page.__file__}", "input.file_pattern:'tfrecord:a.rec'"]
    run()(*flags, status=2).Says("a.rec, record 1901 at byte 38000: fails its checksum")
