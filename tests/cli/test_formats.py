"""Which columns are read, and the conversation that each chat format gives."""

import csv
import json
import math

import pyarrow as pa
import pytest
from pyarrow import parquet

from cli.chatting import opened, turns, write_lines
from shardweave import ShardweaveError
from shardweave.cli.data import summary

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
    for mark in ({"weight": 0}, {"loss_weight": 0.0}, {"train": False}):
        (weighted,) = read(tmp_path, {"messages": [four[0], four[1] | mark, *four[2:]]})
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
        ([{"prompt": "Two and two?", "completion": {"0": "4"}}], "expected text, found dict"),
    ],
)
def test_doubt_and_faults_are_refused_by_cause(tmp_path, rows, message):
    with pytest.raises(ShardweaveError, match=message):
        read(tmp_path, *rows)


@pytest.mark.parametrize(
    "turn",
    [
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
    ],
)
def test_other_spellings_of_a_tool_call(tmp_path, turn):
    messages = [{"role": "developer", "content": "a"}, turn, {"role": "ipython", "content": "b"}]
    (found,) = read(tmp_path, {"messages": messages})
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert found.messages[1] == {"role": "assistant", "content": "", "tool_calls": [call]}
    assert [each["role"] for each in found.messages] == ["system", "assistant", "tool"]


@pytest.mark.parametrize("name", SAVERS)
def test_columns_of_other_names_make_a_prompt_and_its_completion(tmp_path, name):
    SAVERS[name](tmp_path / name, {"Ask": "Add.", "context": "2, 2", "answer": 4, "topic": "sums"})
    dataset = opened(tmp_path / name, column="ask,context,answer")
    assert [each.messages for each in dataset.conversations()] == [turns("Add.\n\n2, 2", "4")]
    assert summary.origin(dataset)[1] == "Not used: 'topic'."


def test_an_answer_that_is_json_stays_text(tmp_path):
    answer = '[{"role": "manager", "name": "A"}]'
    assert read(tmp_path, {"prompt": "a", "completion": answer})[0].messages == turns("a", answer)


def test_what_pandas_writes_for_an_empty_cell_is_missing(tmp_path):
    rows = [{"instruction": "a", "input": math.nan, "output": each} for each in ("b", math.nan)]
    first, second = read(tmp_path, *rows)
    assert first.messages == turns("a", "b") and second.answers == []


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
