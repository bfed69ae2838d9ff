"""GShardDecode against the model that it serves, and its queue."""

import concurrent.futures
import socket
import threading

import pytest
import sentencepiece

from lingo.core import base_model, checkpointer, gshard_builder
from lingo.core.gshard_decode import GShardDecode
from lingo.core.serving.gshard_decode import WorkQueue
from lingo.errors import RunError, UserError

WORDS = ["one two three", "two three four", "héllo 🙂 five", "four five six"]


def Vocabulary(folder, size):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS * 4),
        model_prefix=str(folder / f"spm{size}"),
        vocab_size=size,
        model_type="bpe",
        minloglevel=2,
    )
    return folder / f"spm{size}.model"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A decoder, the task that it was saved from, and SentencePiece's own tokenizer."""
    run = tmp_path_factory.mktemp("run")
    p = gshard_builder.UniTransformer.Params(name="t", vocab_size=30, num_transformer_layers=1)
    p.builder = gshard_builder.DenseBuilder.Params(
        model_dim=8, ff_dim=32, attention_key_value_dim=4
    )
    p.Set(max_length=12, batch_size=2, decoder_bos_id=1, decoder_eos_id=2, decoder_max_steps=4)
    p.decode.strategy = "greedy"
    model = base_model.SingleTaskModel.Params(p).Instantiate()
    checkpointer.Checkpointer(run / "train", model).Save()
    (run / "control").mkdir()
    (run / "control" / "params.txt").write_text(model.params.ToText())
    vocabulary = Vocabulary(run, 30)
    with GShardDecode(worker_job_name="worker", prefix_max_len=9, capacity=2) as decoder:
        decoder.load_spm(vocabulary)
        decoder.load_model(run)
        yield decoder, model.GetTask(), sentencepiece.SentencePieceProcessor(str(vocabulary))


def test_streams_what_the_model_gives_for_each_prefix_alone(served):
    decoder, task, spm = served
    batches = [["one two", "", "four"], [], ["two"]]
    results = list(decoder.stream(batches))
    assert list(map(len, results)) == [3, 0, 1]
    for prefix, got in zip(sum(batches, []), sum(results, []), strict=True):  # noqa: RUF017
        ids = spm.encode(prefix)
        alone = task.Continue(task.theta, [ids or [0]], [len(ids)])
        assert got.ids == alone.ids[0, 0, : alone.lengths[0, 0]].numpy().tolist()
        assert got.log_prob == pytest.approx(float(alone.log_probs[0, 0]), abs=1e-5)
        assert 0 in got.ids or prefix + got.text == spm.decode(ids + got.ids)
    assert any(one.text for one in results[0])


def test_reads_no_further_ahead_than_its_capacity(served):
    source = iter([["one"], ["two"], ["three"], ["four"]])
    stream = served[0].stream(source)
    next(stream)
    assert len(list(source)) >= 2
    stream.close()
    assert list(map(len, served[0].stream([["one"] * 3]))) == [3]


def test_an_error_reaches_the_caller_and_later_batches_go_on(served):
    decoder = served[0]
    decoder.put(["one", "one two " * 9])
    decoder.put(["one"])
    with pytest.raises(UserError, match=r"Prefix 1 has \d+ tokens, but .* allow 9"):
        decoder.get()
    assert len(decoder.get()) == 1


@pytest.mark.slow
def test_another_vocabulary_is_refused(served, tmp_path):
    with pytest.raises(UserError, match="of 29 pieces, is not the vocabulary of 30"):
        served[0].load_spm(Vocabulary(tmp_path, 29))
    assert served[0].spm.vocab_size == 30


@pytest.mark.parametrize("tpu", [None, "my-tpu", "grpc://127.0.0.1:99999"])
def test_a_tpu_needs_an_address(tpu, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    with pytest.raises(UserError, match="tpu must be an address"):
        GShardDecode(tpu, is_cloud_tpu_node=True)


def test_a_server_that_is_not_there_is_named(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        decoder = GShardDecode(f"grpc://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(UserError, match=r"Nothing answers at 127\.0\.0\.1"):
            decoder.load_model(tmp_path)


def test_a_full_queue_waits_and_stop_wakes_it():
    queue, started, release, ran = WorkQueue(2), threading.Event(), threading.Event(), []
    queue.Put(lambda: (started.set(), release.wait(), ran.append(1)))
    queue.Put(lambda: ran.append(2))
    started.wait()
    with pytest.raises(TimeoutError, match="still full"):
        queue.Put(list, timeout=0.01)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(queue.Put, list), threads.submit(queue.Get)]
        threads.submit(queue.Stop)
        errors = [call.exception(60) for call in waiting]
        release.set()
    assert [type(error) for error in errors] == [RunError] * 2
    assert ran == [1]
