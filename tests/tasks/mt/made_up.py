"""A toy language pair, in each layout that the translation models read."""

import csv
import gzip
import random
import zlib

WORDS = {"red": "rot", "green": "grün", "dog": "Hund", "cat": "Katze", "big": "groß", "sun": "☀"}


def Pairs(count, seed=0):
    """Sentences of one to four different words, which are translated word for word.

    Those of seed 0 are for training, and no other seed gives any of them.
    """
    rng, sentences = random.Random(seed), []
    while len(sentences) < count:
        words = rng.sample(sorted(WORDS), rng.randint(1, 4))
        is_held_out = len(words) > 2 and zlib.crc32(" ".join(words).encode()) % 8 == 0
        if is_held_out == bool(seed):
            sentences.append(words)
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def _Text(pairs, side):
    return "".join(f"{pair[side]}\n" for pair in pairs).encode()


def Write(folder):
    """Parallel files, for `mt.own.Transformer`."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate([("train", 300), ("test", 12)]):
        for side, suffix in enumerate(["src", "tgt"]):
            (folder / f"{split}.{suffix}").write_bytes(_Text(Pairs(count, seed), side))
    return folder


def WriteTable(folder):
    """One table, for `mt.own.Transformer`."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("source", "target"), *Pairs(300)])
    return folder


def WriteMulti30k(folder):
    """For `mt.multi30k.Transformer`."""
    (folder / "tok").mkdir(parents=True)
    for seed, (stem, count) in enumerate([("train", 300), ("val", 5), ("test_2016_flickr", 7)]):
        for side, language in enumerate(["en", "de"]):
            path = folder / "tok" / f"{stem}.lc.norm.tok.{language}.gz"
            path.write_bytes(gzip.compress(_Text(Pairs(count, seed), side)))
    return folder
