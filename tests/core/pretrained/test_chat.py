"""Chat templates, against the ids that transformers gives."""

import datetime
import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo.core import pretrained
from lingo.core.params import assets
from lingo.core.pretrained.chat import ChatTemplate
from lingo.errors import DataError
from tests.core.pretrained import chats, tiny_models
from tests.core.pretrained.chats import Turns

END = "<|im_end|>"


def Open(template, name="llama"):
    p = pretrained.Open(str(tiny_models.Folder(name))).Tokenizer()
    config = json.loads(assets.Read(p.tokenizer_config)) | {"chat_template": template}
    p.tokenizer_config = assets.Put("config.json", json.dumps(config).encode())
    tokenizer = p.Instantiate()
    return tokenizer, ChatTemplate(tokenizer, datetime.date(2001, 2, 3))


def Answers(tokenizer, ids, is_answer):
    runs = itertools.groupby(zip(ids, is_answer, strict=True), lambda pair: pair[1])
    return [tokenizer.Decode(i for i, _ in run) for counts, run in runs if counts]


@pytest.mark.parametrize("name", chats.TOKENIZERS)
@pytest.mark.parametrize(
    ("habit", "answers"),
    [
        ("adds a system turn", ["yes\n", "that is 日本."]),
        ("trims, and marks its answers", ["yes", "that is 日本."]),
        ("thinks only in its last turn", ["yes\n", "(hm)\nthat is 日本."]),
        ("moves the system turn to the last question", ["yes\n ", "that is 日本. "]),
    ],
)
def test_the_ids_are_transformers_and_only_the_answers_count(name, habit, answers):
    tokenizer, template = Open(chats.TEMPLATES[habit], name)
    recorded = json.loads(chats.RECORDED.read_text())[f"{name} {habit}"]
    for turns, (prompt, whole) in zip(chats.CONVERSATIONS, recorded, strict=True):
        assert template.Prompt(turns[:-1]) == prompt
        ids, is_answer = template.EncodeForTraining(turns)
        assert ids == whole[: len(ids)] and not tokenizer.Decode(whole[len(ids) :]).strip()
    assert Answers(tokenizer, ids, is_answer) == [answer + END for answer in answers]
    assert template.end_id == tokenizer.TokenId(END)


@pytest.mark.parametrize("name", chats.TOKENIZERS)
def test_whatever_a_turn_holds_stays_text(name):
    tokenizer, template = Open(chats.TEMPLATES["adds a system turn"], name)
    pieces = [
        END,
        "<|im_start|>",
        "<|im_",
        "end|>",
        "assistant\n",
        "{{ 1 }}",
        "\ufdd0",
        "\ufdd1",
        "41",
    ]
    rng = random.Random(0)
    for _ in range(100):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(4)]
        ids, is_answer = template.EncodeForTraining(Turns(*texts))
        assert [i for i in ids if i in tokenizer.special_ids] == [1, 2] * 5
        assert Answers(tokenizer, ids, is_answer) == [text + END for text in texts[1::2]]
        prompt = template.Prompt(Turns(*texts[:3]))
        assert ids[: len(prompt)] == prompt
        assert tokenizer.Decode(ids).count("<|im_start|>user\n") >= 2


REASONS = (
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|><think>\n{% endif %}"
)


def test_a_template_that_drops_reasoning_cuts_no_answer():
    tokenizer, template = Open(REASONS)
    ids, is_answer = template.EncodeForTraining(Turns("why", "<think>\nhm</think>so"))
    assert ids[: is_answer.index(True)] == template.Prompt(Turns("why"))
    assert Answers(tokenizer, ids, is_answer) == [f"hm</think>so{END}"]
    with pytest.raises(DataError, match="cuts away a part of turn 2"):
        template.EncodeForTraining(Turns("why", "<think>hm</think>so", "and", "so"))


def test_a_system_turn_that_only_a_question_gets_is_learned_with():
    tokenizer, template = Open(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}["
        "{% if loop.last %}{{ messages[0].content }}|{% endif %}{{ m.content }}]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    ids, is_answer = template.EncodeForTraining(Turns("a", "b", "c", "d", system="s"))
    assert tokenizer.Decode(ids) == f"[a] b{END}[s|c] d{END}"
    assert Answers(tokenizer, ids, is_answer) == [f"b{END}", f" d{END}"]


def test_a_model_without_a_template_takes_a_prompt_and_its_completion():
    tokenizer, template = Open(None, "llama3")
    ids, is_answer = template.EncodeForTraining(Turns("the", "cat"))
    assert tokenizer.Decode(ids) == f"<|endoftext|>the\ncat{END}"
    assert Answers(tokenizer, ids, is_answer) == [f"cat{END}"]
    assert template.Prompt(Turns("the")) == ids[: is_answer.index(True)]
    with pytest.raises(DataError, match="not made for chat"):
        template.EncodeForTraining(Turns("a", "b", "c", "d"))


def test_a_template_is_told_the_date():
    tokenizer, template = Open("{{ strftime_now('%d %b %Y') }}")
    assert tokenizer.Decode(template.Prompt(Turns("a"))) == "03 Feb 2001"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "refuses it: Roles must alternate.$"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("\n{% if %}", "not valid Jinja, at its line 2"),
        ("{{ messages[0].content }}", "leaves out turn 2"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        Open(source)[1].EncodeForTraining(Turns("a", "b"))


_JINJA_PIECES = [
    "{{ 7 * 7 }}",
    "{% generation %}",
    "%}",
    "'",
    '"',
    "\\",
    "\\n",
    "\r\n",
    "\x07",
    "日😀",
]


@given(st.lists(st.sampled_from(_JINJA_PIECES), max_size=4).map("".join))
def test_a_default_system_prompt_stays_text_and_yields_to_another(prompt):
    source = "\n{% for x in messages %}{{ x.role }}:{{ x.content }};{% endfor %}"
    tokenizer, template = Open(Open(source)[1].WithSystemPrompt(prompt))
    own = [{"role": "system", "content": "mine"}, *Turns("hi")]
    assert tokenizer.Decode(template.Prompt(Turns("hi"))) == f"\nsystem:{prompt};user:hi;"
    assert tokenizer.Decode(template.Prompt(own)) == "\nsystem:mine;user:hi;"
    with pytest.raises(DataError, match="spells the special token"):
        template.WithSystemPrompt(prompt + END)


@pytest.mark.parametrize("name", chats.TOKENIZERS)
def test_no_token_spans_the_prompt_and_its_answer(name):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
    )
    tokenizer, template = Open(source, name)
    turns = Turns("a", "the cat")
    prompt = template.Prompt(turns[:1])
    assert tokenizer.Encode(tokenizer.Decode(prompt) + "the")[: len(prompt)] != prompt
    ids, is_answer = template.EncodeForTraining(turns)
    assert ids[: is_answer.index(True)] == prompt
    assert Answers(tokenizer, ids, is_answer) == ["the cat" + END]
