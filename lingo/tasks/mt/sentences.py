"""Splits text into sentences and words, and joins translations, in plain ops that an export has."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import tensorflow as tf

from lingo.core.data import unicode_text
from lingo.core.data.tokenizers import ops
from lingo.core.params.nested_map import NestedMap

_CUT = "\x1e"  # ASCII's record separator marks the end of a sentence.
_CLOSERS = "\"'\u201c\u201d\u2019\u00ab\u00bb)\\]\u300d\u300f\uff09"
_SPACE = r"[\s\pZ]"
# Full stops and question marks, with those of Arabic, Urdu, Hindi, Armenian, Amharic and so on.
_STOPS, _WIDE_STOPS = ".!?\u2026\u061f\u06d4\u0964\u0589\u1362\u104b\u17d4", "\u3002\uff01\uff1f"
_END = f"([{_STOPS}][{_CLOSERS}]*)"
_END_WITHOUT_SPACE = f"([{_WIDE_STOPS}]+[\u201d\u2019\u300d\u300f\uff09]*)"
_INNER_STOP = re.compile(f"[{_STOPS}{_WIDE_STOPS}\n].", re.DOTALL)
_TITLES = "mr|mrs|ms|dr|prof|st|mt|jr|sr|sra|mme|vs|nr|ca|bzw|gen|gov|sen|rev|col|lt|sgt|capt|vgl"
_BEFORE_NUMBERS = "no|fig|vol|pp?|art|sec|ch|abs|approx|jan|feb|mar|apr|aug|sept?|oct|nov|dec"
# An initial, `e.g.`, an ordinal as German writes it, or a title.
_ABBREVIATION = rf"((?:^|{_SPACE}|\()(?:\p{{Lu}}|(?:\pL\.)+\pL|\d\d?|(?i:{_TITLES}))\.)"

_MAX_TYPICAL_WORDS = 100
_RARER_IN_OTHERS = 20
_LEAST_TYPICAL_COUNT = 5


def Split(texts: tf.Tensor) -> tf.RaggedTensor:
    """The sentences of each of `[batch]` texts. A blank text has one, which is empty."""
    marked = tf.strings.regex_replace(texts, f"{_END}({_SPACE})", rf"\1{_CUT}\2")
    marked = tf.strings.regex_replace(marked, _END_WITHOUT_SPACE, rf"\1{_CUT}")
    marked = tf.strings.regex_replace(marked, _ABBREVIATION + _CUT, r"\1")
    marked = tf.strings.regex_replace(
        marked, rf"((?:^|{_SPACE}|\()(?i:{_BEFORE_NUMBERS})\.){_CUT}({_SPACE}+\d)", r"\1\2"
    )
    # In text that has capitals, no sentence starts with a small letter.
    has_capitals = tf.strings.regex_full_match(texts, r"(?s).*\p{Lu}.*")
    unmarked = tf.strings.regex_replace(marked, rf"{_CUT}({_SPACE}*\p{{Ll}})", r"\1")
    marked = tf.where(has_capitals, unmarked, marked)
    # In any text, a small letter after an ellipsis goes on with the sentence.
    marked = tf.strings.regex_replace(marked, rf"(\.\.|\x{{2026}}){_CUT}( *\p{{Ll}})", r"\1\2")
    # A blank line ends a heading, which has no full stop.
    marked = tf.strings.regex_replace(marked, rf"([^\s{_CUT}])[ \t\r]*\n\s*\n", rf"\1{_CUT}")
    # Punctuation alone is no sentence. Tokenised text spells some of it as `&quot;`.
    marked = tf.strings.regex_replace(marked, rf"{_CUT}((?:[^\pL\pN]|&\w+;)*)({_CUT}|$)", r"\1\2")
    sentences = tf.strings.split(marked, _CUT)
    return sentences.with_values(Strip(sentences.values))


def SplitPairs(pairs: Sequence[tuple[str, str]], most: int) -> list[list[tuple[str, str]]]:
    """Returns, for each source and translation, the pairs to train on.

    If `most` is 0, or the source has at most that many sentences, that is the pair itself.
    Otherwise it is each sentence with its translation, or nothing if the two sides have different
    numbers of sentences.
    """
    found = [[pair] for pair in pairs]
    indices = [n for n, (source, _) in enumerate(pairs) if most and _INNER_STOP.search(source)]
    if indices:
        with tf.__internal__.eager_context.eager_mode():  # The caller may be building a graph.
            sides = [Split(tf.constant([pairs[n][side] for n in indices])) for side in (0, 1)]
            parts = [side.to_list() for side in sides]
        for index, sources, targets in zip(indices, *parts, strict=True):
            if len(sources) > most:
                aligned = zip(sources, targets, strict=True) if len(sources) == len(targets) else ()
                found[index] = [(source.decode(), target.decode()) for source, target in aligned]
    return found


def TypicalWords(sources: Sequence[str], targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """For each side, the commonest of its words that the other side almost never has."""
    with tf.__internal__.eager_context.eager_mode():  # The caller may be building a graph.
        sides = [_Words(tf.constant(side)).values.numpy() for side in (sources, targets)]
    in_sources, in_targets = (collections.Counter(side) for side in sides)
    return _Typical(in_sources, in_targets), _Typical(in_targets, in_sources)


def _Typical(
    counts: collections.Counter[bytes], in_others: collections.Counter[bytes]
) -> list[str]:
    words = [
        word.decode()
        for word, count in counts.most_common()
        if count >= max(_LEAST_TYPICAL_COUNT, _RARER_IN_OTHERS * in_others[word])
    ]
    return words[:_MAX_TYPICAL_WORDS]


def AreInTargetLanguage(
    texts: tf.Tensor, source_words: Sequence[str], target_words: Sequence[str]
) -> tf.Tensor:
    """Whether each of `[batch]` texts reads as a translation, by each side's `TypicalWords`.

    It does if the target's words are two or more, a third of all, and over twice the source's.
    """
    words = _Words(texts)

    def Count(typical: Sequence[str]) -> tf.Tensor:
        found = ops.Table(dict.fromkeys(typical, 0)).Find(words.values)
        is_typical = tf.cast(tf.not_equal(found, ops.MISSING), tf.int64)
        return tf.reduce_sum(words.with_values(is_typical), 1)

    count = Count(target_words)
    return (count >= 2) & (3 * count >= words.row_lengths()) & (count > 2 * Count(source_words))


def _Words(texts: tf.Tensor) -> tf.RaggedTensor:
    """The words of `[batch]` texts, in lower case. A Chinese or Japanese character is a word."""
    texts = tf.strings.regex_replace(texts, r"[^\pL\pM]+", " ")
    texts = tf.strings.regex_replace(texts, f"[{unicode_text.HAN}{unicode_text.KANA}]", r" \0 ")
    return tf.strings.split(tf.strings.lower(texts, "utf-8"))


def Strip(texts: tf.Tensor) -> tf.Tensor:
    """Texts without spaces of any kind at their ends."""
    return tf.strings.regex_replace(texts, f"^{_SPACE}+|{_SPACE}+$", "")


def Join(sentences: tf.Tensor, owners: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Joins `[sentences, ...]` into `[count, ...]` texts, with spaces if their script has those."""
    joined = tf.strings.unsorted_segment_join(sentences, owners, count, separator=_CUT)
    wide = f"{unicode_text.HAN}{unicode_text.KANA}\u3000-\u303f\uff01-\uff60"
    joined = tf.strings.regex_replace(joined, f"([{wide}][{_CLOSERS}]*){_CUT}", r"\1")
    return tf.strings.regex_replace(joined, _CUT, " ")


def JoinTranslations(found: NestedMap, parts: tf.RaggedTensor) -> NestedMap:
    """Joins the nth translations of a source's sentences into its nth, with their mean score."""
    owners, count = parts.value_rowids(), parts.nrows()
    num_hyps = found.topk_lens.shape[1]
    is_token = tf.sequence_mask(found.topk_lens, tf.shape(found.topk_ids)[2])
    sentence, hyp, _ = tf.unstack(tf.where(is_token), 3, axis=1)
    rows = tf.gather(owners, sentence) * num_hyps + hyp
    ids = tf.ragged.stack_dynamic_partitions(found.topk_ids[is_token], rows, count * num_hyps)
    ids = ids.to_tensor()
    cut_short = tf.math.segment_sum(tf.cast(found.topk_truncated, tf.int32), owners)
    return NestedMap(
        topk_ids=tf.reshape(ids, [count, num_hyps, tf.shape(ids, tf.int64)[1]]),
        topk_lens=tf.math.segment_sum(found.topk_lens, owners),
        topk_scores=tf.math.segment_mean(found.topk_scores, owners),
        topk_truncated=cut_short > 0,
        topk_decoded=Join(found.topk_decoded, owners, count),
    )
