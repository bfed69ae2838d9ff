"""The translation models, from the user's files to a SavedModel."""

import json
import shutil

import pytest
import sacrebleu
import tensorflow as tf

from lingo import trainer
from tests.docs import pages
from tests.tasks.mt import made_up

STACK = "task.encoder.transformer_stack"
TINY = (
    "task.encoder.model_dim=32",
    f"{STACK}.num_transformer_layers=1",
    f"{STACK}.transformer_tpl.tr_fflayer_tpl.hidden_dim=32",
    "task.decoder.num_trans_layers=1",
    "task.decoder.trans_tpl.tr_fflayer_tpl.hidden_dim=32",
    "task.decode.strategy=greedy",
    "input.batch_size=2",
    "train.fuse_kernels=False",
)
LEARNING = (*TINY, "train.learning_rate=0.01", "train.save_interval_steps=595", "--max_steps=600")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up.Write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(new_run, data):
    run = new_run("mt.own.Transformer")
    run.outcome = run(f"--data_dir={data}", *LEARNING)
    return run


@pytest.fixture
def moved(trained, tmp_path):
    return trained.CopyTo(tmp_path).As(None)


@pytest.mark.slow
def test_it_learns_and_writes_what_it_scored(trained):
    sources, references = zip(*made_up.Pairs(12, seed=1), strict=True)
    folder, scores = trained.path / "decoder_test", trained.outcome.result["decoder_test"]
    hypotheses = (folder / "hypotheses.txt").read_text(encoding="utf-8").splitlines()
    assert scores["chrf"] > 80 and scores["num_samples"] == 12
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [references]).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(hypotheses, [references]).score)
    assert "|tok:13a|" in scores["bleu_signature"]
    assert scores["bleu_signature"] in (folder / "bleu.txt").read_text()
    lines = trained.Lines("decoder_test", "predictions.jsonl")
    written = [(x["key"], x["prediction"]["translation"]) for x in lines]
    assert written == list(zip(sources, hypotheses, strict=True))


@pytest.mark.slow
def test_it_resumes_exactly(trained, moved):
    for path in (moved.path / "train").glob("ckpt-00000600.*"):
        path.unlink()
    assert moved("--job=trainer").result["start_step"] == 595
    moved.AssertSameAs(trained)


@pytest.mark.slow
def test_steps_beyond_the_schedule_are_pointed_out(trained, moved):
    longer = "--max_steps=601", "--job=controller"
    assert "learning rate is 0" not in moved(*longer).Says("goes from 600 to 601").err
    moved(*longer, "train.lr_schedule.total_steps:600").Says("learning rate is 0 after step 600")
    assert "learning rate is 0" not in trained.outcome.err


@pytest.mark.slow
def test_predict_and_the_saved_model_translate_as_the_decoder_did(trained, moved, tmp_path, capsys):
    sources = [source for source, _ in made_up.Pairs(12, seed=1)]
    wanted = (trained.path / "decoder_test/hypotheses.txt").read_text("utf-8").splitlines()
    file = tmp_path / "new.txt"
    file.write_text(
        "\r\n".join([*sources[1:], "", "red " * 20, sources[0].upper()]), encoding="utf-16"
    )
    flags = "--mode=predict", f"--prompt={sources[0]}", f"--inputs={file}"
    (config := tmp_path / "training.toml").write_text('encoding = "utf-16"')
    assert trainer.main([f"--logdir={moved.path}", f"--config={config}", *flags]) == 2
    assert f"{file}, line 1: not UTF-8 text" in capsys.readouterr().err
    assert trainer.main([f"--logdir={moved.path}", *flags[:2], "--encoding=utf-16"]) == 2
    assert "--encoding is that of --inputs" in capsys.readouterr().err
    assert trainer.main([f"--logdir={moved.path}", *flags, "--encoding=utf-16"]) == 2
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["translation"] for line in lines] == [*wanted, "", wanted[0]]
    assert lines[-1]["input"] == f"{file}:14"
    assert f"{file}:13: The source has a sentence of over" in err
    assert not any("truncated" in line for line in lines)

    moved("--mode=write_inference_graph")
    export = shutil.move(moved.path / "export/saved_model", tmp_path / "export")
    shutil.rmtree(moved.path)
    model = tf.saved_model.load(str(export))
    serve = model.signatures["serving_default"]
    found = serve(src_strings=tf.constant(sources))["translation"].numpy()
    assert [text.decode().strip() for text in found] == wanted
    ids = model.signatures["ids"](src_ids=tf.zeros([1, 0], tf.int32), src_lens=tf.constant([0]))
    assert ids["translation"].numpy().tolist() == [b""]
    with pytest.raises(tf.errors.InvalidArgumentError, match="the longest in training had 17"):
        serve(src_strings=tf.constant(["red " * 20]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="limit of 256 tokens"):
        model.signatures["ids"](src_ids=tf.ones([1, 256], tf.int32), src_lens=tf.constant([256]))


@pytest.mark.slow
def test_the_exports_of_a_beam_search_translate_as_predict_does(moved):
    sources, beam = [source for source, _ in made_up.Pairs(12, seed=1)], "task.decode.strategy:beam"
    moved("--mode=write_inference_graph", "--export_format=onnx", beam)
    out = moved("--mode=predict", beam, *(f"--prompt={source}" for source in sources)).out
    wanted = [json.loads(line)["translation"] for line in out.splitlines()]
    script = "translation.md", "onnxruntime", moved.path, "export"
    for source, translation in zip(sources[:4], wanted, strict=False):
        assert pages.RunWithoutTensorFlow(*script, source) == translation + "\n"
    model = tf.saved_model.load(str(moved.path / "export/saved_model"))
    found = model.signatures["serving_default"](src_strings=tf.constant(sources))["translation"]
    assert [text.decode().strip() for text in found.numpy()] == wanted


@pytest.mark.slow
def test_another_vocabulary_is_refused(new_run, trained, tmp_path):
    for suffix in ("src", "tgt"):
        (tmp_path / f"train.{suffix}").write_text("".join(f"word {i}\n" for i in range(50)))
    flags = f"--data_dir={tmp_path}", f"--init_from={trained.path}"
    new_run("mt.own.Transformer")(*flags, *TINY, status=2).Says("sentencepiece")


def test_bad_data_is_refused_before_a_run_is_made(new_run, tmp_path):
    run = new_run("mt.own.Transformer")
    (made_up.Write(tmp_path) / "test.tgt").write_text("one\n")
    run(f"--data_dir={tmp_path}", status=2).Says("test.src has 12 lines", "test.tgt has 1")
    assert not (run.path / "train").exists()
    run(*TINY, status=2).Says("Add --data_dir")


def test_multi30k_has_both_held_out_sets_and_scores_tokenised_text(main, tmp_path):
    flags = "--model=mt.multi30k.Transformer", f"--data_dir={made_up.WriteMulti30k(tmp_path)}"
    assert main(*flags, "--mode=inspect_decoder").out.strip() == "dev;test;train"
    assert "task.bleu_tokenizer : 'none'" in main(*flags, "--mode=inspect_params").out


def test_the_search_has_room_for_the_longest_sentence(main):
    flags = "--model=mt.own.Transformer", "--model_params_override=input.max_length=999"
    assert "task.decode.max_steps : 999" in main(*flags, "--mode=inspect_params").out
