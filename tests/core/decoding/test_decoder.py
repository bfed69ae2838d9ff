"""The strategies, against a NumPy model whose state depends on every token so far."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from lingo.core.base.shapes import InputError
from lingo.core.decoding import Decoder
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap

VOCAB, EOS, DIM = 4, 2, 6
_rng = np.random.default_rng(3)
EMB, POS, MIX, OUT = (
    _rng.normal(size=shape).astype(np.float32)
    for shape in [(VOCAB, DIM), (12, DIM), (DIM, DIM), (DIM, VOCAB)]
)
PROMPTS = [[1, 3, 0], [3], [0, 1], [1, 1, 1, 3]]


def NextLogProbs(tokens, penalty=1):
    h = np.zeros(DIM)
    for position, token in enumerate(tokens):
        h = np.tanh(h @ MIX + EMB[token] + POS[position])
    logits = 0.5 * h @ OUT
    for token in set(tokens):
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    return logits - np.log(np.exp(logits).sum())


def LogProb(prompt, tokens, penalty=1):
    return sum(
        NextLogProbs([*prompt, *tokens[:i]], penalty)[token] for i, token in enumerate(tokens)
    )


def Step(ids, state, position):
    h = tf.tanh(state.h @ MIX + tf.gather(EMB, ids) + tf.gather(POS, position))
    return 0.5 * h @ OUT, NestedMap(h=h, calls=state.calls + 1)


def Prefill(ids, paddings, state):
    def Feed(h, t):
        new = Step(ids[:, t], NestedMap(state, h=h), t)[1].h
        return tf.where(paddings[:, t, None] > 0, h, new)

    return NestedMap(state, h=tf.foldl(Feed, tf.range(tf.shape(ids)[1]), state.h))


def Run(ids, lengths, limits=None, eos_id=EOS, seed=None, **settings):
    state = NestedMap(h=tf.zeros([tf.shape(ids)[0], DIM]), calls=0)
    options = {"eos_id": eos_id, "prefill": Prefill, "limits": limits, "seed": seed}
    return Decoder.Params(**settings).Instantiate().Decode(Step, state, ids, lengths, **options)


def Padded(prompts, junk=3):
    width = max(map(len, prompts))
    ids = [prompt + [junk] * (width - len(prompt)) for prompt in prompts]
    return tf.constant(ids), tf.constant([len(prompt) for prompt in prompts])


def Tokens(hyps):
    """For each prompt, each hypothesis with its end of sequence."""
    hyps = tf.nest.map_structure(np.asarray, dict(hyps))
    assert not hyps["ids"][np.arange(hyps["ids"].shape[2]) >= hyps["lengths"][..., None]].any()
    return [
        [ids[:n].tolist() + [EOS] * int(ended) for ids, n, ended in zip(*row, strict=True)]
        for row in zip(hyps["ids"], hyps["lengths"], hyps["ended"], strict=True)
    ]


def test_greedy_takes_the_likeliest_token():
    hyps = Run(*Padded(PROMPTS), max_steps=6)
    for prompt, [found], [log_prob] in zip(PROMPTS, Tokens(hyps), hyps.log_probs, strict=True):
        expected = []
        while len(expected) < 6 and EOS not in expected:
            expected.append(int(NextLogProbs(prompt + expected).argmax()))
        assert found == expected
        assert float(log_prob) == pytest.approx(LogProb(prompt, expected), abs=1e-5)
    assert len(set(hyps.lengths[:, 0].numpy())) > 1


@pytest.mark.parametrize("power", [0.0, 0.6, 2.0])
def test_a_wide_beam_is_exhaustive_search(power):
    limits = [4, 3, 4, 2]
    settings = {"beam_size": VOCAB**4, "num_hyps": 5, "length_normalization": power}
    hyps = Run(*Padded(PROMPTS), limits, strategy="beam", **settings)
    for prompt, limit, found, scores in zip(
        PROMPTS, limits, Tokens(hyps), hyps.scores, strict=True
    ):
        scored = sorted(
            (-LogProb(prompt, tokens) / n**power, list(tokens))
            for n in range(1, limit + 1)
            for tokens in itertools.product(range(VOCAB), repeat=n)
            if EOS not in tokens[:-1] and (tokens[-1] == EOS or n == limit)
        )[:5]
        assert found == [tokens for _, tokens in scored]
        np.testing.assert_allclose(-scores, [score for score, _ in scored], atol=1e-5)


def test_a_narrow_beam_is_the_textbook_one():
    hyps = Run(*Padded(PROMPTS), strategy="beam", beam_size=2, num_hyps=2, max_steps=7)
    for prompt, found in zip(PROMPTS, Tokens(hyps), strict=True):
        live, finished = [[]], []
        for t in range(7):
            options = [[*tokens, token] for tokens in live for token in range(VOCAB)]
            options.sort(key=lambda tokens, prompt=prompt: -LogProb(prompt, tokens))
            finished += [tokens for tokens in options[:2] if tokens[-1] == EOS or t == 6]
            live = [tokens for tokens in options if tokens[-1] != EOS][:2]
        assert found == sorted(finished, key=lambda x, p=prompt: -LogProb(p, x) / len(x))[:2]


def test_a_beam_stops_once_nothing_can_win_and_marks_missing_hypotheses():
    positions = []

    def Ending(ids, state, position):
        positions.append(int(position[0]))
        return tf.one_hot(tf.where(position < 2, 1, EOS), VOCAB, 0.0, -np.inf), state

    decoder = Decoder.Params(strategy="beam", num_hyps=2).Instantiate()
    hyps = decoder.Decode(Ending, (), [[0]], eos_id=EOS)
    assert positions == [0, 1, 2]
    assert Tokens(hyps) == [[[1, 1, EOS], []]]
    assert hyps.scores.numpy().tolist() == [[0, -np.inf]]


STRATEGIES = [
    {"strategy": "beam", "beam_size": 3, "num_hyps": 2},
    {"strategy": "sample", "num_hyps": 3, "top_p": 0.95},
]


@pytest.mark.parametrize("settings", STRATEGIES, ids=lambda settings: settings["strategy"])
def test_an_exported_batch_gives_what_each_prompt_gives_alone(settings, tmp_path):
    module = tf.Module()
    module.run = tf.function(
        lambda *args: dict(Run(*args, max_steps=9, **settings)),
        [tf.TensorSpec([None] * rank, tf.int32) for rank in (2, 1, 1)],
        autograph=False,
    )
    tf.saved_model.save(module, str(tmp_path))
    # The last prompt would run off the end of POS if it went on as long as the others.
    prompts, limits = [*PROMPTS, [1] * 11], [9, 0, 30, 5, 2]
    together = tf.saved_model.load(str(tmp_path)).run(*Padded(prompts), tf.constant(limits))
    for row, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        alone = Run(*Padded([prompt]), limit, max_steps=9, **settings)
        assert Tokens(together)[row] == Tokens(alone)[0]
        np.testing.assert_allclose(together["scores"][row], alone.scores[0], atol=1e-5)
    assert not together["lengths"][1].numpy().any()


@pytest.mark.parametrize("settings", STRATEGIES, ids=lambda settings: settings["strategy"])
def test_a_time_major_state_under_xla(settings):
    def Transposed(ids, h, position):
        logits, state = Step(ids, NestedMap(h=tf.transpose(h), calls=0), position)
        return logits, tf.transpose(state.h)

    decoder, ids = Decoder.Params(max_steps=5, **settings).Instantiate(), tf.constant([[1], [3]])
    run = tf.function(
        lambda ids: decoder.Decode(Transposed, tf.zeros([DIM, 2]), ids, eos_id=EOS, row_axis=1),
        autograph=False,
        jit_compile=True,
    )
    assert Tokens(run(ids)) == Tokens(Run(ids, None, max_steps=5, **settings))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 3, 1), (1, 0, 0.7), (2, 3, 0.6), (1, 99, 1), (1, 0, 1e-9)],
)
def test_samples_come_as_often_as_they_should(temperature, top_k, top_p):
    def Expected(tokens):
        probs = np.exp(NextLogProbs(tokens) / temperature)
        order = np.argsort(-probs)[: top_k or None]
        order = order[: np.searchsorted(probs[order].cumsum() / probs[order].sum(), top_p) + 1]
        probs[~np.isin(np.arange(VOCAB), order)] = 0
        return probs / probs.sum()

    count, prompt = 20_000, PROMPTS[0]
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "num_hyps": count}
    hyps = Run(*Padded([prompt]), eos_id=None, strategy="sample", max_steps=2, **settings)
    seen = np.bincount(hyps.ids[0].numpy() @ [VOCAB, 1], minlength=VOCAB**2) / count
    pairs = np.concatenate([p * Expected([*prompt, i]) for i, p in enumerate(Expected(prompt))])
    assert (np.abs(seen - pairs) <= 4 * np.sqrt(pairs * (1 - pairs) / count)).all()


def test_samples_vary_with_either_seed_and_with_the_prompt():
    def Flat(ids, state, position):
        return tf.zeros([len(ids), 50]), state

    def Draw(prompts, seed=None, param=0):
        decoder = Decoder.Params(strategy="sample", max_steps=8, seed=param).Instantiate()
        hyps = decoder.Decode(Flat, (), prompts, eos_id=None, seed=seed)
        return [tuple(ids) for ids in hyps.ids[:, 0].numpy()]

    draws = [*Draw([[0], [1]]), *Draw([[0], [0]], [1, 2]), *Draw([[0]], param=2**40)]
    assert len(set(draws)) == 5
    assert Draw([[1]]) == draws[1:2]


def test_a_temperature_of_zero_is_greedy():
    cold = Run(*Padded(PROMPTS), strategy="sample", temperature=0, max_steps=6)
    assert Tokens(cold) == Tokens(Run(*Padded(PROMPTS), max_steps=6))


def test_mistakes_are_named():
    with pytest.raises(ParamsError, match="needs the strategy beam or sample"):
        Decoder.Params(num_hyps=2).Instantiate()
    with pytest.raises(ParamsError, match=r"more than beam_size \(4\)"):
        Decoder.Params(strategy="beam", num_hyps=5).Instantiate()
    with pytest.raises(InputError, match="length must be from 1"):
        Run([[1, 1]], [0])
    decoder = Decoder.Params().Instantiate()
    with pytest.raises(InputError, match="need a prefill"):
        decoder.Decode(Step, (), [[1, 1]], eos_id=EOS)
    with pytest.raises(InputError, match="must keep the shapes of its state"):
        decoder.Decode(
            lambda i, s, p: (tf.ones([1, 3]), tf.tile(s, [2])), tf.ones(1), [[1]], eos_id=2
        )


@pytest.mark.parametrize("strategy", ["greedy", "beam"])
def test_any_of_several_tokens_ends_a_sequence(strategy):
    def Step(ids, state, position):
        return 9 * tf.one_hot(ids + 1, 8), state

    decoder = Decoder.Params(strategy=strategy, max_steps=5).Instantiate()
    hyps = decoder.Decode(Step, (), [[0], [3]], eos_id=[6, 2])
    assert hyps.lengths[:, 0].numpy().tolist() == [1, 2]
    assert hyps.ended.numpy().all()


@pytest.mark.parametrize("strategy", ["beam", "sample"])
def test_tokens_that_have_occurred_are_penalised(strategy):
    settings = {"strategy": strategy, "num_hyps": 3, "max_steps": 5, "repetition_penalty": 3}
    hyps = Run(*Padded(PROMPTS), **settings)
    for prompt, found, log_probs in zip(PROMPTS, Tokens(hyps), hyps.log_probs, strict=True):
        np.testing.assert_allclose(log_probs, [LogProb(prompt, x, 3) for x in found], atol=1e-4)


def test_a_penalty_follows_its_rows_as_finished_prompts_are_dropped():
    def Preferring(ids, state, position):
        return tf.tile([[1.0, 4.0, 2.0, 3.0]], [tf.size(ids), 1]), state

    @tf.function(input_signature=[tf.TensorSpec([None, 1], tf.int32)], autograph=False)
    def Decode(prompts):
        decoder = Decoder.Params(max_steps=4, repetition_penalty=9).Instantiate()
        options = {"eos_id": 0, "row_axis": 1, "step_for": lambda _: Preferring}
        return decoder.Decode(Preferring, (), prompts, limits=prompts[:, 0], **options).ids[:, 0]

    assert Decode([[1], [2], [3]]).numpy().tolist() == [[3, 0, 0], [1, 3, 0], [1, 2, 0]]
