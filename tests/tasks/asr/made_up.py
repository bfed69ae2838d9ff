"""Made-up speech in each layout: every letter is a tone of its own."""

import av
import numpy as np
import soundfile

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SENTENCES = ["a cab", "be bad", "ace", "add a bee", "dab", "cede a deed"]
UNCHANGED = {
    f"{kind}_share": 0.0
    for kind in ("narrowband", "noisy", "clipped", "nonspeech", "joined", "quieter")
} | {"wrong_speed_share": 0.0, "nonword_share": 0.0}
"""With these params, an input trains on its recordings as they are."""


def Speak(text, rate=8000, seconds_a_letter=0.08, take=0):
    """Each take has noise of its own, so that it is no copy of another."""
    time = np.arange(round(rate * seconds_a_letter)) / rate
    pitches = [200 if c == " " else 400 + 520 * (ord(c) % 97) % 3000 for c in text.lower()]
    tones = np.concatenate([np.hanning(len(time)) * np.sin(2 * np.pi * f * time) for f in pitches])
    return 0.3 * tones + np.random.default_rng(len(text) + 1000 * take).normal(0, 0.003, len(tones))


def Voice(seconds=0.3, rate=8000, whispered=False):
    """A syllable like "why": its pitch falls, and its second formant rises."""
    time = np.arange(round(seconds * rate)) / rate
    share = time / seconds
    frequencies = np.outer(np.arange(1, 25), 140 - 35 * share)
    phases = 2 * np.pi * np.cumsum(frequencies, 1) / rate
    if whispered:
        random = np.random.default_rng(0)
        frequencies = random.uniform(100, 3500, [400, 1])
        phases = 2 * np.pi * (frequencies * time + random.uniform(size=[400, 1]))
    formants = (700 - 350 * share, 1000 + 1300 * share)
    gains = sum(1 / (1 + ((frequencies - formant) / 120) ** 2) for formant in formants)
    samples = np.sin(np.pi * share) ** 0.5 * (gains * np.sin(phases)).sum(0)
    return 0.5 * samples / np.abs(samples).max()


def Save(path, samples, rate=8000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def Encode(path, samples, codec, rate=16000, variable_rate=False, **options):
    """Saves mono audio as FFmpeg does. `options` are those of the container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        quality = {"flags": "+qscale", "global_quality": "236"} if variable_rate else {}
        stream = file.add_stream(codec, rate=rate, layout="mono", options=quality)
        if codec == "wmav2":  # It has no default.
            stream.bit_rate = 64000
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def WriteDigits(folder):
    """For `asr.fsdd.*`."""
    for digit, word in enumerate(DIGITS):
        for index in (4, 5):
            Save(folder / "recordings" / f"{digit}_tones_{index}.wav", Speak(word, take=index))
    return folder


def WriteLibriSpeech(folder):
    """For `asr.librispeech.*`."""
    for speaker, subset in enumerate(["train-clean-100", "train-other-500", "test-other"], 1):
        chapter, lines = folder / "LibriSpeech" / subset / str(speaker) / "7", []
        for number, text in enumerate(SENTENCES[:2]):
            Save(chapter / f"{speaker}-7-{number:04}.flac", Speak(text, 16000, take=speaker), 16000)
            lines.append(f"{speaker}-7-{number:04} {text.upper()}\n")
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(lines))
    return folder


def Write(folder):
    """For `asr.own.Conformer`."""
    for take, split in enumerate(["train", "test"]):
        rows = ["path,text"]
        for number, text in enumerate(SENTENCES):
            Save(folder / split / f"{number}.wav", Speak(text, take=take))
            rows.append(f"{split}/{number}.wav,{text}")
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")
    return folder
