"""Measures how fast GenericInput reads TFRecords, and its peak memory at 1x and 10x the data.

    python benchmarks/input.py [--records 20000] [--threads 1] [--keep DIR]

It writes its own files. Each measurement has a process of its own, which checks the files and reads
one epoch. The exit status is 1 if peak memory grows by 10% or more.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path[0] = str(Path(__file__).resolve().parents[1])  # A checkout needs no installing.

SHARDS = 8
CASES = {
    "raw": {"bucket_upper_bound": [1], "bucket_batch_limit": [64]},
    "bucketed": {
        "bucket_upper_bound": [25, 50, 100],
        "bucket_batch_limit": [128, 64, 32],
        "dynamic_padding_dimensions": [0],
    },
    "packed": {"bucket_upper_bound": [100], "bucket_batch_limit": [8], "packed_length": 512},
}


def Write(folder, count):
    """`tf.train.Example`s of 1 to 100 ids and 800 random bytes: about 1 kB each."""
    import numpy as np
    import tensorflow as tf

    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    pool = []
    for _ in range(1000):
        example = tf.train.Example()
        ids = rng.integers(1, 30000, rng.integers(1, 101))
        example.features.feature["ids"].int64_list.value.extend(ids)
        example.features.feature["blob"].bytes_list.value.append(rng.bytes(800))
        pool.append(example.SerializeToString())
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"data-{shard:05d}-of-{SHARDS:05d}")) as writer:
            for index in rng.integers(len(pool), size=len(range(shard, count, SHARDS))):
                writer.write(pool[index])


def Measure(folder, count, case, threads):
    """Seconds to check the files and give a first batch, records a second, and peak megabytes."""
    import tensorflow as tf

    from lingo.core import generic_input, py_utils

    def Process(record):
        if case == "raw":
            return [record], 1
        spec = {"ids": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
        ids = tf.io.parse_single_example(record, spec)["ids"]
        return py_utils.NestedMap(ids=ids), tf.size(ids)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        start = time.perf_counter()
        batch, keys = generic_input.GenericInput(
            Process,
            file_pattern=f"tfrecord:{folder}/data@{SHARDS}",
            num_threads=threads,
            **CASES[case],
        )
        is_packed = case == "packed"
        size = tf.reduce_sum(tf.reduce_max(batch.segment_ids, 1)) if is_packed else tf.size(keys)
        Next = session.make_callable(size)
        Next()
        ready, read = time.perf_counter(), 0
        while read < count:
            read += Next()
        rate = read / (time.perf_counter() - ready)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return ready - start, rate, peak / (2**20 if sys.platform == "darwin" else 2**10)


def Apart(function, *args):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=20000, help="the size of the smaller set")
    parser.add_argument("--threads", type=int, default=1, help="GenericInput's num_threads")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", metavar="DIR", help="write the files here, and leave them")
    args = parser.parse_args()
    place = contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory()
    worst = 0
    with place as root:
        sets = {count: Path(root) / str(count) for count in (args.records, 10 * args.records)}
        for count, folder in sets.items():
            Apart(Write, folder, count)
        print(f"{'case':10}{'records':>10}{'start s':>9}{'records/s':>11}{'peak MB':>9}  growth")
        for case in args.cases:
            peaks = []
            for count, folder in sets.items():
                start, rate, peak = Apart(Measure, folder, count, case, args.threads)
                peaks.append(peak)
                growth = peak / peaks[0] - 1
                worst = max(worst, growth)
                print(f"{case:10}{count:10,}{start:9.2f}{rate:11,.0f}{peak:9.0f}  {growth:+.1%}")
    return int(worst >= 0.1)


if __name__ == "__main__":
    sys.exit(main())
