"""Templates with the habits of published ones, and conversations to try them on.

Run by a Python that has transformers, it writes the ids that those give to chats.json.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).with_suffix(".json")
TOKENIZERS = ["llama", "llama3", "mistral"]
TEMPLATES = {
    "adds a system turn": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nthis<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "trims, and marks its answers": """{{- bos_token }}
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
<|im_start|>{{ m.role | tojson }}:
    {% if m.role == 'assistant' %}
        {%- generation -%}{{ m.content | trim }}{{ eos_token }}{%- endgeneration -%}
    {% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}<|im_start|>"assistant":
{% endif %}
""",
    "thinks only in its last turn": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}(hm)\n{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "moves the system turn to the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}|"
        "{% endif %}{{ m.content }}]{% else %}{{ m.content }} {{ eos_token }}{% endif %}"
        "{% endfor %}"
    ),
}


def Turns(*texts, system=None):
    first = [{"role": "system", "content": system}] if system else []
    return first + [
        {"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)
    ]


CONVERSATIONS = [
    Turns("the cat?", "the cat"),
    Turns(" Grüße 🙂\n", "yes\n", "assistant", "that is 日本.", system="be brief"),
]


def Record():
    import transformers

    ids = {}
    for name in TOKENIZERS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(RECORDED.parent / "tiny" / name)
        for habit, template in TEMPLATES.items():
            options = {"chat_template": template, "return_dict": False}
            ids[f"{name} {habit}"] = [
                [
                    tokenizer.apply_chat_template(
                        turns[:-1], add_generation_prompt=True, **options
                    ),
                    tokenizer.apply_chat_template(turns, **options),
                ]
                for turns in CONVERSATIONS
            ]
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in ids.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Record()
