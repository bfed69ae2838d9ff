import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo.core import cluster_factory
from lingo.core.hyperparams import ParamsError
from lingo.errors import DataError
from lingo.tasks.asr.buckets import Buckets
from lingo.tasks.asr.input_generator import SpeechInput
from tests.tasks.asr import made_up


@given(st.lists(st.integers(1, 30), min_size=1, max_size=30), st.integers(0, 2**63 - 1))
def test_an_epoch_has_each_example_once_and_in_its_bucket(lengths, seed):
    buckets = Buckets(lengths, [10, 20, 30], [4, 3, 2], seed)
    count = buckets.batches_per_epoch
    for batches in (buckets.OnePass(), [buckets.Batch(7 * count + n) for n in range(count)]):
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
        for batch in batches:
            (bucket,) = {(lengths[index] - 1) // 10 for index in batch}
            assert len(batch) <= 4 - bucket


def test_epochs_and_seeds_differ():
    orders = [Buckets([1] * 20, [1], [20], seed).Batch(n) for seed in (0, 1) for n in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


@pytest.fixture
def p(tmp_path):
    return SpeechInput.Params(
        data_dir=str(made_up.Write(tmp_path)),
        sample_rate=8000,
        bucket_upper_bound=[45, 100],
        bucket_batch_limit=[2, 1],
    )


def Batches(p, position=0, once=False, count=10):
    return list(p.Instantiate().Stream(position, once).take(count).as_numpy_iterator())


def test_one_pass_has_the_recordings_and_their_labels(p):
    tokenizer, texts = p.tokenizer.Instantiate(), []
    for _, batch in Batches(p, once=True):
        for row, text in enumerate(map(bytes.decode, batch.transcripts)):
            samples = batch.samples[row]
            np.testing.assert_allclose(
                samples[: batch.lengths[row]], made_up.Speak(text), atol=1e-4
            )
            assert tokenizer.Decode(batch.labels[row, : batch.label_lengths[row]]) == text
            texts.append(text)
    assert sorted(texts) == sorted(made_up.SENTENCES)
    [(_, batch)] = Batches(p.Set(batch_size=9, num_samples=2, bucket_upper_bound=[100]), once=True)
    names = [f"train/{made_up.SENTENCES.index(x.decode())}.wav" for x in batch.transcripts]
    assert len(set(names)) == 2 and batch.sample_ids.tolist() == list(map(str.encode, names))


def test_resuming_anywhere_with_or_without_the_cache(p):
    whole = Batches(p)
    resumed = Batches(p.Set(cache_megabytes=0), position=whole[6][0], count=3)
    np.testing.assert_equal(resumed, whole[7:])


def test_wideband_training_also_hears_narrow_bands(tmp_path):
    made_up.Save(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 3200), 16000)
    (tmp_path / "train.csv").write_text("path,text\na.wav,a\n")
    p = SpeechInput.Params(data_dir=str(tmp_path), narrowband_share=0.5, noisy_share=0.0)

    def HasTreble(batches):
        spectra = [np.abs(np.fft.rfft(x.samples[0] * np.hanning(3200))) for _, x in batches]
        return [spectrum[1300:].mean() > 0.1 for spectrum in spectra]  # Above 6.5 kHz.

    found = HasTreble(Batches(p, count=30))
    assert 7 < sum(found) < 23
    assert HasTreble(Batches(p, position=15, count=15)) == found[15:]
    assert all(HasTreble(Batches(p.Set(narrowband_share=1.0), once=True)))


def test_training_adds_noise_that_outlasts_the_speech(tmp_path):
    speech = made_up.Speak("abc")
    made_up.Save(tmp_path / "a.wav", speech, subtype="FLOAT")
    (tmp_path / "train.csv").write_text("path,text\na.wav,a\n")
    p = SpeechInput.Params(data_dir=str(tmp_path), sample_rate=8000, noisy_share=0.5)
    rows = [batch.samples[0, : batch.lengths[0]] for _, batch in Batches(p, count=30)]
    noisy = [row for row in rows if len(row) > len(speech)]
    assert 7 < len(noisy) < 23
    for row in noisy:
        before = np.correlate(row, speech).argmax()
        noise = row - np.pad(speech, (before, len(row) - len(speech) - before))
        assert 19.9 < 20 * np.log10(speech.std() / noise.std()) < 45.5


def test_each_split_gets_a_row(p):
    with cluster_factory.ForTestingWorker(gpus=2):
        assert sorted(len(batch.lengths) for _, batch in Batches(p, count=3)) == [2, 2, 3]


def test_a_file_that_changes_during_the_run_is_named(p, tmp_path):
    generator = p.Set(batch_size=9, bucket_upper_bound=[100]).Instantiate()
    generator.Summary()
    made_up.Save(tmp_path / "train/3.wav", np.zeros(99))
    with pytest.raises(DataError, match=r"3\.wav: it has changed"), generator.ExplainingErrors():
        generator.GetPreprocessedInputBatch()


def test_the_fingerprint_follows_the_sound_and_not_the_place(p, tmp_path_factory):
    same, other = (made_up.Write(tmp_path_factory.mktemp("copy")) for _ in range(2))
    made_up.Save(other / "train/2.wav", made_up.Speak("ace")[::-1] / 2)
    prints = [p.Set(data_dir=str(x)).Instantiate().Fingerprint() for x in (p.data_dir, same, other)]
    assert prints[0] == prints[1] != prints[2]


def test_mistakes(p):
    with pytest.raises(DataError, match=r"5\.wav: it lasts 0\.88 s, over the limit of 0\.8"):
        p.Copy().Set(bucket_upper_bound=[45, 80]).Instantiate().Summary()
    with pytest.raises(DataError, match="has no dev set"):
        p.Copy().Set(split="dev").Instantiate().Summary()
    with pytest.raises(DataError, match="Add --data_dir"):
        p.Copy().Set(data_dir=None).Instantiate().Summary()
    with pytest.raises(ParamsError, match="must rise"):
        p.Copy().Set(bucket_upper_bound=[5, 5]).Instantiate()
    with pytest.raises(ParamsError, match="set batch_size"):
        p.Copy().Set(bucket_batch_limit=[1]).Instantiate()
