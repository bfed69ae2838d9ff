import os
import re

import av
import numpy as np
import pytest
import scipy.signal
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.errors import DataError
from lingo.tasks.asr import audio, handler
from tests.tasks.asr.made_up import Encode, Save, Speak


def Tone(hertz, rate):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "tolerance"),
    [
        ("a.wav", "PCM_16", 16000, 1e-4),
        ("a.wav", "PCM_U8", 8000, 2e-2),
        ("a.wav", "ULAW", 8000, 3e-2),
        ("with space.WAV", "PCM_24", 44100, 1e-4),
        ("a.wav", "PCM_32", 11025, 1e-4),
        ("a.wav", "FLOAT", 96000, 1e-4),
        ("a.flac", "PCM_24", 22050, 1e-4),
    ],
)
def test_any_rate_width_and_channels_give_the_same_tone(tmp_path, name, subtype, rate, tolerance):
    tone = Tone(1000, rate)
    path = Save(tmp_path / name, np.outer(tone, [1.5, 0.5, 1]), rate, subtype=subtype)
    samples = audio.Read(path, 16000)
    assert (samples.dtype, len(samples)) == (np.float32, audio.Inspect(path).SamplesAt(16000))
    np.testing.assert_allclose(samples[200:3800], Tone(1000, 16000)[200:3800], atol=tolerance)


@pytest.mark.parametrize(
    ("gains", "expected"), [([1, -1], 1), ([-0.6, 1], 0.8), ([1, 0], 0.5), ([1, -1, 1], 1)]
)
def test_channels_do_not_cancel(tmp_path, gains, expected):
    tone = Tone(1000, 8000)
    path = Save(tmp_path / "a.wav", np.outer(tone, gains), subtype="FLOAT")
    np.testing.assert_allclose(audio.Read(path, 8000), expected * tone, atol=1e-6)


def test_a_run_of_format_1_goes_on_averaging_its_channels(tmp_path):
    tone = Tone(440, 8000)
    soundfile.write(path := tmp_path / "a.wav", np.stack([tone, -tone / 2], 1), 8000, "FLOAT")
    samples, _ = audio.Decode(path, audio.Segment(as_in_format_1=True))
    np.testing.assert_allclose(samples, tone / 4, atol=1e-6)


@pytest.mark.parametrize("is_older", [False, True])
def test_predict_resamples_with_zeros_beyond_the_ends_only_in_format_1(tmp_path, is_older):
    soundfile.write(path := tmp_path / "a.wav", np.full(999, 0.5), 16000, "FLOAT")
    [(_, samples)] = handler.AudioHandler(8000, 10, as_in_format_1=is_older).Read(path)
    assert (samples[0] < 0.45) == is_older


@pytest.mark.parametrize("bits", [15, 23, 31])
def test_floats_on_the_scale_of_integers_give_the_same_samples(tmp_path, bits):
    tone = Tone(440, 8000)
    soundfile.write(path := tmp_path / "a.wav", tone * 2**bits, 8000, "FLOAT")
    np.testing.assert_allclose(audio.Read(path, 8000), tone, atol=1e-6)


def test_two_speakers_on_their_own_channels_are_averaged(tmp_path):
    first, second = Tone(1000, 8000), Tone(700, 8000)
    channels = np.stack([first + 0.4, second - 0.1 * first - 0.4], 1)
    path = Save(tmp_path / "a.wav", channels, subtype="FLOAT")
    np.testing.assert_allclose(audio.Read(path, 8000), channels.mean(1), atol=1e-6)


SPEECH = Speak("the quick brown fox jumps over the lazy dog", 16000)  # 3.44 s
CODECS = {
    "a.mp3": "libmp3lame",
    "a.m4a": "aac",
    "lossless.m4a": "alac",
    "a.aac": "aac",
    "a.opus": "libopus",
    "a.webm": "libopus",
    "a.ogg": None,
    "a.aiff": None,
}


@pytest.fixture(params=CODECS)
def compressed(request, tmp_path):
    path, codec = tmp_path / request.param, CODECS[request.param]
    return Encode(path, SPEECH, codec) if codec else Save(path, SPEECH, 16000)


def Likeness(found, expected):
    """Their correlation, at the delay that makes it greatest."""
    return scipy.signal.correlate(found, expected).max() / np.sum(expected**2)


def test_every_format_gives_the_same_sound(compressed):
    samples = audio.Read(compressed, 16000)
    assert audio.IsAudio(compressed)
    assert 0 <= len(samples) - len(SPEECH) < 0.15 * 16000
    assert Likeness(samples, SPEECH) == pytest.approx(1, abs=0.1)


def test_a_segment_is_that_part_of_the_whole(compressed):
    whole, rate = audio.Decode(compressed)
    part, _ = audio.Decode(compressed, audio.Segment(2.0, 2.5))
    expected = whole[2 * rate :][: rate // 2]
    assert len(part) == len(expected)
    assert Likeness(part, expected) == pytest.approx(1, abs=0.01)
    assert audio.Seconds(compressed) == len(whole) / rate


def test_a_compressed_file_that_is_cut_short_is_named(compressed):
    content = compressed.read_bytes()
    compressed.write_bytes(content[: 2 * len(content) // 3])
    with pytest.raises(DataError, match=f"{compressed.name}: .*(truncated|cut short)"):
        audio.Read(compressed, 16000)


def test_an_mp3_file_is_read_whole_without_a_true_length_header(tmp_path):
    # Its first frames are its largest, so a length that is estimated from them is too short.
    sound = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 4000), np.zeros(32000), SPEECH])
    bare = {"id3v2_version": "0", "write_xing": "0"}
    path = Encode(tmp_path / "a.mp3", sound, "libmp3lame", variable_rate=True, **bare)
    headed = Encode(tmp_path / "b.mp3", np.zeros(8000), "libmp3lame")
    headed.write_bytes(headed.read_bytes() + path.read_bytes())
    for file in (path, headed):
        assert Likeness(audio.Read(file, 16000), SPEECH) == pytest.approx(1, abs=0.1)


def test_resampling_keeps_the_band_and_stops_aliases():
    def Peak(hertz):
        return np.abs(audio.Resample(Tone(hertz, 44100), 44100, 8000)[200:-200]).max()

    assert Peak(3601) == pytest.approx(0.5, abs=1e-3)
    assert Peak(4400) < 1e-4


@pytest.mark.parametrize("form", ["WAV", "RF64", "FLAC"])
def test_a_file_that_is_cut_anywhere_is_named(tmp_path, form):
    noise = np.random.default_rng(0).uniform(-1, 1, 10000)
    content = Save(tmp_path / "a.wav", noise, format=form).read_bytes()
    for size in (0, 3, 20, 44, 45, 200, len(content) // 2, len(content) - 2):
        (tmp_path / "cut.wav").write_bytes(content[:size])
        with pytest.raises(DataError, match=r"cut\.wav: .*(empty|truncated|cut short)"):
            audio.Inspect(tmp_path / "cut.wav")


def test_a_wav_file_from_a_pipe_is_whole(tmp_path):
    content = bytearray(Save(tmp_path / "a.wav", Tone(500, 8000)).read_bytes())
    content[4:8] = content[40:44] = b"\xff\xff\xff\xff"
    (tmp_path / "a.wav").write_bytes(content)
    assert audio.Inspect(tmp_path / "a.wav").frames == 2000


def test_a_wav_file_that_goes_on_beyond_its_header_is_refused(tmp_path):
    path = Save(tmp_path / "a.wav", SPEECH, 16000)
    content = path.read_bytes()
    for more in (content[44:], content):  # A recorder was cut off, or two files were joined.
        path.write_bytes(content + more)
        with pytest.raises(DataError, match=f"a.wav: its header covers only {len(content):,} of"):
            audio.Read(path, 16000)
    for harmless in (bytes(5000), b"ID3" + 5000 * b"x"):
        path.write_bytes(content + harmless)
        assert len(audio.Read(path, 16000)) == len(SPEECH)


@pytest.mark.parametrize("seconds", [1, 30])
@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_file_of_several_streams_is_read_whole(tmp_path, subtype, seconds):
    noise = np.random.default_rng(0).normal(0, 0.01, seconds * 16000)
    parts = [
        Save(tmp_path / f"{n}.ogg", part, 16000, subtype=subtype).read_bytes()
        for n, part in enumerate([noise[:8000], np.concatenate([noise, SPEECH])])
    ]
    (tmp_path / "a.ogg").write_bytes(b"".join(parts))
    assert Likeness(audio.Read(tmp_path / "a.ogg", 16000), SPEECH) == pytest.approx(1, abs=0.1)


def test_a_videos_sound_keeps_its_times(tmp_path):
    """Its sound starts after 2 s, and drops out for the fourth second."""
    expected = np.zeros(6 * 8000, np.float32)
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        pictures = file.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = file.add_stream("pcm_f32le", rate=8000, layout="mono")
        for second in range(6):
            picture = av.VideoFrame.from_ndarray(np.zeros([16, 16, 3], np.uint8))
            picture.pts = second
            file.mux(pictures.encode(picture))
            if second in (2, 4, 5):
                samples = expected[None, second * 8000 :][:, :8000]
                samples[:] = np.linspace(0, second / 8, 8000)
                frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
                frame.sample_rate, frame.pts = 8000, second * 8000
                file.mux(sound.encode(frame))
    for start in (0, 1.9, 2.5, 3.5, 5.25):
        found, _ = audio.Decode(tmp_path / "a.mkv", audio.Segment(start))
        np.testing.assert_array_equal(found, expected[round(start * 8000) :])


def test_other_faults(tmp_path):
    Save(tmp_path / "none.wav", np.zeros(0))
    Save(tmp_path / "nan.wav", [0, np.nan], subtype="FLOAT")
    Save(tmp_path / "slow.wav", np.zeros(9), 10)
    Save(tmp_path / "long.flac", np.zeros(3_600_001, np.int16), 1000)
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    (tmp_path / "a.raw").write_text("samples")
    Save(tmp_path / "other.wav", Tone(500, 8000))
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile other.wav\n")
    os.mkfifo(tmp_path / "pipe.wav")
    faults = {
        "none.wav": "no samples",
        "nan.wav": "not numbers",
        "slow.wav": "10 Hz",
        "long.flac": "over 60 minutes",
        "page.wav": "not WAV, FLAC, MP3",
        "a.raw": "not WAV, FLAC, MP3",
        "list.m4a": "not WAV, FLAC, MP3",
        "pipe.wav": "not a regular file",
        "gone.wav": "No such file",
    }
    for name, fault in faults.items():
        with pytest.raises(DataError, match=f"{re.escape(name)}: .*{fault}"):
            audio.Read(tmp_path / name, 8000)


@pytest.fixture(scope="module", params=["a.wav", "a.flac", "a.m4a", "a.webm"])
def good(request, tmp_path_factory):
    path, codec = tmp_path_factory.mktemp("audio") / request.param, CODECS.get(request.param)
    return Encode(path, Tone(500, 8000), codec, 8000) if codec else Save(path, Tone(500, 8000))


@settings(max_examples=30)
@given(st.dictionaries(st.integers(0, 100), st.integers(0, 255), max_size=3))
def test_a_damaged_header_gives_facts_or_a_data_error(good, changes):
    content = bytes(changes.get(i, byte) for i, byte in enumerate(good.read_bytes()))
    (path := good.with_stem("b")).write_bytes(content)
    try:
        facts = audio.Inspect(path)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert len(audio.Read(path, facts.rate)) == facts.frames > 0


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.au", "pcm_s16be"),
        ("a.wma", "wmav2"),
        ("a.mov", "aac"),
        ("a.3gp", "aac"),
        ("a.mkv", "aac"),
        ("a.mka", "aac"),
        ("a.mp2", "mp2"),
        ("a.w64", "pcm_s16le"),
    ],
)
def test_less_usual_containers_count_as_recordings(tmp_path, name, codec):
    path = Encode(tmp_path / name, SPEECH, codec)
    assert audio.IsAudio(path)
    found = audio.Read(path, 16000)
    assert scipy.signal.correlate(found, SPEECH).max() == pytest.approx(SPEECH @ SPEECH, rel=0.1)


def test_amr(tmp_path):
    frame = b"\x3c" + bytes(31)  # 20 ms at 12.2 kbit/s. FFmpeg has no encoder for it.
    (path := tmp_path / "a.amr").write_bytes(b"#!AMR\n" + 50 * frame)
    assert audio.Inspect(path)[:2] == (8000, 8000)


@pytest.mark.parametrize("rates", [(44100, 16000), (8000, 16000)])
def test_resampling_makes_no_click_of_a_constant_offset(rates):
    offset = np.full(999, 0.5, np.float32)
    np.testing.assert_allclose(audio.Resample(offset, *rates), 0.5, rtol=0, atol=2e-5)
    assert audio.Resample(offset, *rates, as_in_format_1=True)[-1] < 0.45


@pytest.mark.parametrize("rates", [(8000, 8000), (44100, 16000), (48000, 8000), (11025, 16000)])
@settings(max_examples=10)
@given(cuts=st.lists(st.integers(0, 2000), max_size=8))
def test_resampling_in_chunks_gives_what_resampling_the_whole_does(rates, cuts):
    samples, resampler = np.float32(Speak("abcd")[:1999] + 0.1), audio.Resampler(*rates)
    parts = [resampler.Feed(chunk) for chunk in np.split(samples, sorted(cuts))]
    rest = resampler.Finish()
    assert len(rest) < 0.05 * rates[1]
    np.testing.assert_allclose(
        np.concatenate([*parts, rest]), audio.Resample(samples, *rates), atol=1e-6
    )
