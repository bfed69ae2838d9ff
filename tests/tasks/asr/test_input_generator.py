import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo.core import cluster_factory
from lingo.core.hyperparams import ParamsError
from lingo.errors import DataError
from lingo.tasks.asr import augmentation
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
    p.Set(joined_share=0.7, nonspeech_share=0.3, clipped_share=0.5, bucket_batch_limit=[2, 4])
    whole = Batches(p)
    resumed = Batches(p.Set(cache_megabytes=0), position=whole[6][0], count=3)
    np.testing.assert_equal(resumed, whole[7:])


def test_wideband_training_also_hears_narrow_bands(tmp_path):
    made_up.Save(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 3200), 16000)
    (tmp_path / "train.csv").write_text("path,text\na.wav,a\n")
    p = SpeechInput.Params(data_dir=str(tmp_path), **made_up.UNCHANGED).Set(narrowband_share=0.5)

    def HasTreble(batches):
        spectra = [np.abs(np.fft.rfft(x.samples[0] * np.hanning(3200))) for _, x in batches]
        return [spectrum[1300:].mean() > 0.1 for spectrum in spectra]  # Above 6.5 kHz.

    found = HasTreble(Batches(p, count=30))
    assert 7 < sum(found) < 23
    assert HasTreble(Batches(p, position=15, count=15)) == found[15:]
    assert all(HasTreble(Batches(p.Set(narrowband_share=1.0), once=True)))


def TrainingRows(folder, **params):
    """The samples and the text of each row of 30 batches."""
    p = SpeechInput.Params(data_dir=str(folder), sample_rate=8000, **made_up.UNCHANGED | params)
    return [
        (samples[:length], text.decode())
        for _, batch in Batches(p, count=30)
        for samples, length, text in zip(
            batch.samples, batch.lengths, batch.transcripts, strict=True
        )
    ]


@pytest.mark.parametrize(("letters", "separator"), [("abcd", " "), ("一二三四", "")])
def test_joined_utterances_have_their_transcripts_in_order(tmp_path, letters, separator):
    pitches = dict(zip(letters, (500, 1000, 1500, 2000), strict=True))
    for hertz in pitches.values():
        tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(3200) / 8000)
        made_up.Save(tmp_path / f"{hertz}.wav", np.pad(tone, 2400))
    table = "".join(f"{hertz}.wav,{letter}\n" for letter, hertz in pitches.items())
    (tmp_path / "train.csv").write_text(f"path,text\n{table}", "utf-8")
    counts, gaps = [], []
    for samples, text in TrainingRows(tmp_path, joined_share=0.5, most_joined=2):
        spectra = np.abs(np.fft.rfft(samples[: len(samples) // 80 * 80].reshape([-1, 80])))
        times = {x: np.flatnonzero(spectra[:, hertz // 100] > 6) for x, hertz in pitches.items()}
        heard = sorted((x for x in letters if len(times[x])), key=lambda x: times[x][0])
        assert text == separator.join(heard)
        counts.append(len(heard))
        gaps += [times[b][0] - times[a][-1] for a, b in itertools.pairwise(heard)]
    assert set(counts) == {1, 2} and sum(counts) == 30 * 4
    assert min(gaps) < 0 and 15 < max(gaps) < 30  # In hundredths of a second.


def test_a_joined_utterance_may_be_made_quieter(tmp_path):
    for hertz in (500, 2000):
        tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(3200) / 8000)
        made_up.Save(tmp_path / f"{hertz}.wav", np.pad(tone, 2400))
    (tmp_path / "train.csv").write_text("path,text\n500.wav,a\n2000.wav,b\n")

    def WidestGap(share):
        rows = TrainingRows(tmp_path, joined_share=1.0, quieter_share=share)
        bands = (np.array_split(np.abs(np.fft.rfft(samples)) ** 2, 4)[:3] for samples, _ in rows)
        return max(abs(10 * np.log10(a.sum() / (b.sum() + c.sum()))) for a, b, c in bands)

    assert WidestGap(0.0) < 1 and 15 < WidestGap(0.5) < 26


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=4), st.integers(0, 99))
def test_joining_cuts_nothing_away(lengths, seed):
    random = np.random.default_rng(seed)
    parts = [np.zeros(n) for n in lengths]
    parts[0] = random.normal(size=lengths[0]) * np.geomspace(1, 1e-3, lengths[0])
    parts[0] -= parts[0].mean()
    joined = augmentation.Join(parts, 8000, random)
    assert np.sum(np.abs(joined)) == pytest.approx(np.sum(np.abs(parts[0])), rel=1e-5)


def test_training_has_clipped_speech_and_other_sounds_without_text(tmp_path):
    speech = made_up.Voice()
    made_up.Save(tmp_path / "a.wav", speech, subtype="FLOAT")
    (tmp_path / "train.csv").write_text("path,text\na.wav,a\n")
    rows = TrainingRows(tmp_path, nonspeech_share=0.5)
    assert 7 < sum(not text for _, text in rows) < 23
    for samples, text in rows:
        assert (abs(np.corrcoef(samples, speech)[0, 1]) > 0.5) == (text == "a")
    rows = [samples for samples, _ in TrainingRows(tmp_path, clipped_share=1.0)]
    flat_shares = [np.mean(np.abs(x) == np.abs(x).max()) for x in rows]
    assert min(flat_shares) < 0.05 and max(flat_shares) > 0.8
    np.testing.assert_allclose(np.std(rows, axis=1), speech.std(), rtol=1e-4)


@given(st.integers(1, 20000), st.sampled_from([1000, 8000, 44100]), st.integers(0, 2**32))
def test_a_made_up_sound_has_any_length_and_one_level(length, rate, seed):
    sound = augmentation.NonSpeech(length, rate, np.random.default_rng(seed))
    assert sound.shape == (length,)
    assert sound.std() == pytest.approx(1) or sound.std() == 0


def _WriteTones(folder, rows):
    """Writes a steady tone of 0.4 s for each `(hertz, text)`."""
    for n, (hertz, _) in enumerate(rows):
        made_up.Save(
            folder / f"{n}.wav", 0.3 * np.sin(2 * np.pi * hertz * np.arange(3200) / 8000 + n)
        )
    table = "".join(f"{n}.wav,{text}\n" for n, (_, text) in enumerate(rows))
    (folder / "train.csv").write_text(f"path,text\n{table}")


def _Pitch(samples):
    return int(np.abs(np.fft.rfft(samples, 8000)).argmax())


def test_speech_at_a_wrong_speed_is_labelled_unknown(tmp_path):
    _WriteTones(tmp_path, [(600, "go home")])
    rows = TrainingRows(tmp_path, wrong_speed_share=0.7)
    assert {_Pitch(x) for x, text in rows if text == "go home"} == {600}
    garbled = {_Pitch(x) for x, text in rows if text == "<unk>"}
    assert min(garbled) < 450 and max(garbled) > 800 and not any(450 < x < 800 for x in garbled)

    p = SpeechInput.Params(data_dir=str(tmp_path), **made_up.UNCHANGED).Set(wrong_speed_share=1.0)
    [(_, batch)] = Batches(p, count=1)
    assert batch.labels.tolist() == [[p.tokenizer.Instantiate().unk_id]]


def test_a_word_spliced_with_another_is_unknown_and_with_its_like_is_itself(tmp_path):
    _WriteTones(tmp_path, [(500, "a"), (500, "a"), (1500, "b"), (1500, "b")])
    rows = TrainingRows(tmp_path, nonword_share=0.5)
    found = {(_Pitch(x[:400]) // 400, _Pitch(x[-400:]) // 400, text) for x, text in rows}
    spliced, reversed_ = {(1, 3, "<unk>"), (3, 1, "<unk>")}, {(1, 1, "<unk>"), (3, 3, "<unk>")}
    assert found == {(1, 1, "a"), (3, 3, "b")} | spliced | reversed_

    _WriteTones(tmp_path, [(500, "a"), (700, "b"), (900, "c"), (900, "d")])  # An open vocabulary.
    assert {text for _, text in TrainingRows(tmp_path, nonword_share=0.5)} == set("abcd")


def test_a_nonword_in_a_run_of_words_has_the_unknown_label_and_a_gap(tmp_path):
    _WriteTones(tmp_path, [(500, "a"), (500, "a"), (1500, "b"), (1500, "b")])
    p = SpeechInput.Params(data_dir=str(tmp_path), sample_rate=8000, **made_up.UNCHANGED)
    p.Set(joined_share=1.0, most_joined=2, nonword_share=0.6)
    tokenizer, found = p.tokenizer.Instantiate(), set()
    for _, batch in Batches(p, count=20):
        for row, text in enumerate(map(bytes.decode, batch.transcripts)):
            found.add(text)
            assert tokenizer.Decode(batch.labels[row, : batch.label_lengths[row]]) == text
            if "<unk>" in text:
                assert batch.label_lengths[row] == 3
                assert np.sum(batch.samples[row, : batch.lengths[row]] == 0) >= 0.06 * 8000
    assert found >= {"a <unk>", "<unk> b", "a b"}


@given(st.integers(1, 3000), st.integers(1, 3000), st.booleans(), st.integers(0, 99))
def test_a_splice_is_never_empty_or_longer_than_its_words(first, second, is_silent, seed):
    random = np.random.default_rng(seed)
    words = [random.normal(size=first), random.normal(size=second) * (not is_silent)]
    spliced = augmentation.Splice(*words, 8000, random)
    assert 0 < len(spliced) <= max(first, second) and np.isfinite(spliced).all()
    assert 0 < len(augmentation.AtWrongSpeed(np.float32(words[0]), 8000, random)) <= first


def test_a_rare_word_is_repeated_but_a_lone_transcript_is_not(tmp_path):
    texts = ["a"] * 40 + ["b"] * 4 + ["c"]
    for n, text in enumerate(texts):
        made_up.Save(tmp_path / f"{n}.wav", made_up.Speak(text, take=n))
    table = "".join(f"{n}.wav,{text}\n" for n, text in enumerate(texts))
    (tmp_path / "train.csv").write_text(f"path,text\n{table}")
    for share, rare in ((0.4, 16), (0.0, 4)):
        rows = TrainingRows(tmp_path, rare_class_share=share, batch_size=99)
        found = collections.Counter(text for _, text in rows)
        assert found == {"a": 30 * 40, "b": 30 * rare, "c": 30}
    sentences = "".join(
        f"{n}.wav,{text if n > 9 else 'd' * (n + 1)}\n" for n, text in enumerate(texts)
    )
    (tmp_path / "train.csv").write_text(f"path,text\n{sentences}")
    assert len(TrainingRows(tmp_path, rare_class_share=0.4, batch_size=99)) == 30 * len(texts)


def test_training_adds_noise_that_outlasts_the_speech(tmp_path):
    speech = made_up.Speak("abc")
    made_up.Save(tmp_path / "a.wav", speech, subtype="FLOAT")
    (tmp_path / "train.csv").write_text("path,text\na.wav,a\n")
    rows = [samples for samples, _ in TrainingRows(tmp_path, noisy_share=0.5)]
    noisy = [row for row in rows if len(row) > len(speech)]
    assert 7 < len(noisy) < 23
    for row in noisy:
        before = np.correlate(row, speech).argmax()
        noise = row - np.pad(speech, (before, len(row) - len(speech) - before))
        assert 7.9 < 20 * np.log10(speech.std() / noise.std()) < 45.5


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
