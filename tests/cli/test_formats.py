"""Which columns are read, and the conversation that each chat format gives."""

import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from cli.chatting import opened, turns, write_lines
from shardweave import ShardweaveError

TURNS = turns("Add these.\n\n2, 2", " Four.\n")
SHAREGPT = [{"from": "human", "value": TURNS[0]["content"]}, {"from": "gpt", "value": " Four.\n"}]
PAIR = {"prompt": TURNS[0]["content"], "completion": " Four.\n"}
ALPACA = {"instruction": "Add these.", "input": "2, 2", "output": " Four.\n"}


def read(folder, *rows, **choice):
    return list(opened(write_lines(folder / "a.jsonl", rows), **choice).conversations())


def save_csv(path, row):
    with path.open("w", newline="") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
        csv.writer(file).writerows([row, cells])


SAVERS = {
    "a.jsonl": lambda path, row: write_lines(path, [row]),
    "a.json": lambda path, row: path.write_text(json.dumps([row], indent=1)),
    "a.parquet": lambda path, row: parquet.write_table(pa.Table.from_pylist([row]), path),
    "a.csv": save_csv,
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "row",
    [
        {"source": "support", "messages": TURNS},
        {"id": "row_0", "conversations": SHAREGPT},
        {"prompt": "Add these.", "dialog": TURNS},
        PAIR,
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {name.title(): value for name, value in ALPACA.items()},
    ],
    ids=range(6),
)
def test_every_format_in_every_kind_of_file_gives_the_same_conversation(tmp_path, name, row):
    SAVERS[name](tmp_path / name, row)
    (found,) = opened(tmp_path / name).conversations()
    assert (found.messages, found.answers) == (TURNS, [1])


def test_what_is_only_context_is_not_scored(tmp_path):
    four = turns("a", "b", "c", "d")
    assert read(tmp_path, {"messages": four})[0].answers == [1, 3]
    assert read(tmp_path, {"prompt": four[:3], "completion": four[3:]})[0].answers == [3]
    (weighted,) = read(tmp_path, {"messages": [four[0], four[1] | {"weight": 0}, *four[2:]]})
    assert (weighted.messages, weighted.answers) == (four, [3])
    assert read(tmp_path, {"prompt": "a", "completion": None})[0].answers == []


def test_a_system_prompt_a_history_and_parts_of_text(tmp_path):
    system = [{"role": "system", "content": "Be brief."}]
    row = {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}
    assert read(tmp_path, row | {"system": "Be brief."})[0].messages == system + turns(*"abcd")
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert read(tmp_path, {"messages": turns(parts, "c")})[0].messages == turns("ab", "c")


def test_tools_and_their_arguments_are_decoded(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [*turns("a"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    (found,) = read(tmp_path, {"messages": messages, "tools": '[{"name": "add"}]'})
    assert (found.tools, found.answers) == ([{"name": "add"}], [1])
    assert found.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"chosen": TURNS, "rejected": TURNS}], "--column 'chosen'.*--column 'rejected'"),
        ([{"messages": TURNS, **PAIR}], "--column 'messages'.*--format prompt-completion"),
        ([{"messages": TURNS, "text": "A title"}], "--column 'messages'.*--column 'text'"),
        ([{"id": "row_0", "dialog": ["Hello there", "Good day"]}], "cannot tell.*'id', 'dialog'"),
        ([{"id": "row_0", "input_ids": [1, 2]}], "cannot tell"),
        ([{"id": "a", "story": ""}, {"id": "b", "story": "Once upon a time"}], "cannot tell"),
        ([{"messages": TURNS}, {"conversation": TURNS}], "line 2: there is no column 'messages'"),
        ([{"messages": [{"speaker": "a", "text": "b"}]}], "a turn needs 'role' and 'content'"),
        ([{"messages": [{"role": "agent", "content": "b"}]}], "the role 'agent' is unknown"),
        ([{"messages": turns([{"type": "image"}], "b")}], "Only text is read"),
        ([{"messages": str(TURNS)}], "is not JSON"),
        ([{"prompt": "Two and two?", "completion": 4}], "expected text, found int"),
    ],
)
def test_doubt_and_faults_are_refused_by_cause(tmp_path, rows, message):
    with pytest.raises(ShardweaveError, match=message):
        read(tmp_path, *rows)


def test_flags_settle_a_doubt(tmp_path):
    row = {"messages": turns("a", "b"), "text": "A title", **PAIR}
    assert read(tmp_path, row, column="messages")[0].messages == turns("a", "b")
    assert read(tmp_path, row, format="prompt-completion")[0].messages == TURNS
    for choice in ({"format": "text"}, {"column": "text"}, {"prefers_text": True}):
        assert [each.text for each in opened(tmp_path / "a.jsonl", **choice).texts()] == ["A title"]
    with pytest.raises(ShardweaveError, match="not in the format alpaca"):
        read(tmp_path, row, format="alpaca")


@pytest.mark.parametrize(
    "row",
    [
        {"text": "### Add these.\n2, 2\n### Four.", **ALPACA},
        {"review": "### Add these.\n2, 2\n### Four.", "tags": ["sums"], "vector": [0.5] * 99},
        {"messages": "### Add these.\n2, 2\n### Four."},
    ],
)
def test_what_the_first_release_read_as_text_is_still_text(tmp_path, row):
    dataset = opened(write_lines(tmp_path / "a.jsonl", [row]))
    assert [each.text for each in dataset.texts()] == ["### Add these.\n2, 2\n### Four."]
