"""The answers that are found in what a chat template writes."""

import functools
from importlib import resources

import pytest

from cli import chatting
from cli.chatting import CHATML, turns
from shardweave import ShardweaveError
from shardweave.cli.data.conversations import Conversation
from shardweave.cli.data.templates import PLAIN, Template

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_A_CALL = [
    *turns("Add"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two"},
]


@functools.cache
def tokenizer():
    made = chatting.tokenizer()
    ends = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|endoftext|>", "<|user|>"]
    made.add_tokens(ends, special_tokens=True)
    made.bos_token = "<|start|>"
    return made


def published(name):
    """TRL keeps copies of the templates of many models."""
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def render(template, messages, tools=None):
    tokenizer().chat_template = template
    scored = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    return Template(tokenizer()).render(Conversation(messages, scored, tools, "line 7"))


def answers(template, messages):
    rendered = render(template, messages)
    assert rendered.text.startswith(tokenizer().apply_chat_template(messages, tokenize=False))
    return [rendered.text[start:end] for start, end in rendered.answers]


def each_message(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, [" assistant \n<|end|>", "<|end|>"]),
        (PLAIN, [" assistant \n<eos>", "<eos>"]),
        (
            each_message("{{ m.role }}: {{ m.content | trim | upper }} <eos>"),
            ["ASSISTANT <eos>", " <eos>"],
        ),
        (each_message("{{ m.role }}: {{ m.content }}[STOP]\n"), [" assistant \n[STOP]", "[STOP]"]),
        (
            each_message("<|start|>{{ m.role }} {{ m.content }}"),
            [" assistant \n<|start|>", "<|start|>"],
        ),
        (
            each_message("{{ m.content }}<|end|>") + "<|start|>assistant",
            [" assistant \n<|end|>", "<|end|>"],
        ),
    ],
    ids=["chatml", "plain", "rewritten", "ended by text", "not ended", "always prompting"],
)
def test_an_answer_is_its_content_and_its_end_of_turn(template, expected):
    """One answer is also in the question and in the header, and the other is empty."""
    assert answers(template, turns(" assistant \n", " assistant \n", "Well?", "")) == expected


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("llama3", ["<|eot_id|>"] * 2),
        ("llama3_2", ["<|eot_id|>"] * 2),
        ("qwen3", ["<|im_end|>"] * 2),
        ("gemma3", ["<end_of_turn>"] * 2),
        ("mistral", ["<eos>"] * 2),
        ("phi3", ["<|end|>"] * 2),
        ("glm4moe", ["<|user|>"] * 2),
        ("gptoss", ["<|end|>", "<|return|>"]),
    ],
)
def test_published_templates(name, ends):
    found = answers(published(name), turns("One", "One", "And?", "Two"))
    assert found == [f"One{ends[0]}", f"Two{ends[1]}"]


def test_reasoning_is_scored_where_the_template_keeps_it():
    thought = "<think>\nHmm\n</think>\n\nYes"
    found = answers(published("qwen3"), turns("hi", thought, "think", thought))
    assert found == ["Yes<|im_end|>", f"{thought}<|im_end|>"]


def test_a_tool_call_is_scored_and_its_result_is_not():
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert answers(published("qwen3"), WITH_A_CALL) == [call, "Two<|im_end|>"]
    assert answers(PLAIN, WITH_A_CALL) == [
        '{"name": "add", "arguments": {"a": 1}}<eos>',
        "Two<eos>",
    ]


def test_what_a_template_leaves_out_is_counted():
    thought, tools = f"<think>\n{'Hmm. ' * 9}\n</think>\n\nYes", [{"name": "add"}]
    messages = turns("a", thought, "b", thought)
    assert render(published("qwen3"), messages, tools)[2:] == (False, 1)
    assert render(CHATML, messages, tools)[2:] == (True, 0)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHATML, WITH_A_CALL, "line 7: .*leaves out the tool calls of message 2"),
        (published("gemma4_v5"), WITH_A_CALL, "mixes other messages with message 2"),
        (published("gemma3"), turns("a", "b")[::-1], "line 7: .*roles must alternate"),
        (
            "{{ messages[-1].content }}<eos>",
            turns(*"abcd"),
            "does not write exactly once message 2",
        ),
        (published("phi3"), [*turns("2"), WITH_A_CALL[2], WITH_A_CALL[3]], "leaves out message 2"),
        ("\n{% if %}", turns(*"ab"), "fails in line 2 even on one question"),
        ("{{ prompt }}", turns(*"ab"), "must write the content"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", turns(*"ab"), "SecurityError"),
    ],
    ids=range(8),
)
def test_what_cannot_be_scored_is_refused(template, messages, message):
    with pytest.raises(ShardweaveError, match=message):
        answers(template, messages)
