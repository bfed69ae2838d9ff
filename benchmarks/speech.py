"""Times a trained recogniser, and checks that its texts depend on neither batch nor format.

python benchmarks/speech.py runs/digits fsdd/recordings/*_[0-4].wav
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile

import lingo
from lingo.tasks.asr import audio


def StereoCopy(path, target):
    """At 44.1 kHz and 16 bits, by another filter than lingo's."""
    samples, rate = soundfile.read(path, always_2d=True)
    copy = scipy.signal.resample_poly(samples.mean(1), 44100, rate).clip(-1, 1)
    soundfile.write(target, np.stack([copy, copy], 1), 44100)
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logdir")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()
    run = lingo.Load(args.logdir)

    def Texts(files, batch):
        chunks = (files[start : start + batch] for start in range(0, len(files), batch))
        return np.array([line["text"] for chunk in chunks for line in run.Predict(chunk)])

    Texts(args.files[:1], 1)  # It builds the model, which is not to be timed.
    start = time.process_time()
    texts = Texts(args.files, len(args.files))
    cpu_seconds = time.process_time() - start
    seconds = sum(audio.Inspect(path).seconds for path in args.files)
    with tempfile.TemporaryDirectory() as folder:
        copies = [StereoCopy(x, Path(folder, f"{n}.wav")) for n, x in enumerate(args.files)]
        figures = {
            "recordings": len(texts),
            "seconds": round(seconds, 1),
            "times_real_time_on_one_core": round(seconds / cpu_seconds),
            "distinct_texts": len(set(texts)),
            "differ_at_batch_1": int((Texts(args.files, 1) != texts).sum()),
            "differ_as_stereo_copies": int((Texts(copies, 32) != texts).sum()),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
