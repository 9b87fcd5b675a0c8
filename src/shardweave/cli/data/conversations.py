"""Turns a row of any chat format into the messages that a chat template takes."""

import json
from typing import Any, NamedTuple

from shardweave.cli.data.formats import Format, is_encoded_list
from shardweave.cli.data.rows import Row
from shardweave.errors import listing

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_QUOTE_IT = "Put the value in quotes."


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # The indices of the assistant's messages that are scored.
    tools: list[Any] | None
    where: str


class _Turn(NamedTuple):
    message: Message
    is_scored: bool


def conversation(row: Row, format: Format) -> Conversation:
    if format.name == "alpaca":
        turns = _alpaca(row)
    elif format.name == "prompt-completion":
        # Answers within the prompt are only context.
        turns = [_Turn(turn.message, False) for turn in _text_or_turns(row, "prompt", "user")]
        turns += _text_or_turns(row, "completion", ASSISTANT)
    else:
        turns = _turns(row, format.columns[0])
    system = row.get("system")
    has_system = any(turn.message["role"] == "system" for turn in turns)
    if isinstance(system, str) and system.strip() and not has_system:
        turns.insert(0, _said(row, "system", system))
    answers = [index for index, turn in enumerate(turns) if turn.is_scored]
    tools = _listed(row, "tools", row.get("tools")) or None
    return Conversation([turn.message for turn in turns], answers, tools, row.where)


def _said(row: Row, role: str, content: object) -> _Turn:
    message = {"role": role, "content": row.as_text(content, _QUOTE_IT)}
    return _Turn(message, role == ASSISTANT and content is not None)


def _alpaca(row: Row) -> list[_Turn]:
    turns = []
    for pair in _listed(row, "history", row.get("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise row.fault("'history' must be a list of [question, answer] pairs.")
        turns += [_said(row, "user", pair[0]), _said(row, ASSISTANT, pair[1])]
    asked = [row.as_text(text, _QUOTE_IT) for text in (row.cell("instruction"), row.get("input"))]
    question = "\n\n".join(text for text in asked if text.strip())
    return [*turns, _said(row, "user", question), _said(row, ASSISTANT, row.cell("output"))]


def _text_or_turns(row: Row, column: str, role: str) -> list[_Turn]:
    value = row.cell(column)
    is_encoded_turns = is_encoded_list(value) and '"role"' in str(value)[:100]
    if isinstance(value, list) or is_encoded_turns:
        return _turns(row, column)
    return [_said(row, role, value)]


def _listed(row: Row, column: str, value: object) -> list[Any]:
    """A table, and many sets on the hub, hold a list as its JSON."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise row.fault(
                f"the text in {column!r} is not JSON ({error}). Save the data as JSON Lines or Parquet."
            ) from None
    if value and not isinstance(value, list):
        raise row.fault(f"{column!r} must be a list, not {type(value).__name__}.")
    return value if isinstance(value, list) else []


def _turns(row: Row, column: str) -> list[_Turn]:
    return [_turn(row, entry) for entry in _listed(row, column, row.cell(column))]


def _turn(row: Row, entry: object) -> _Turn:
    # Parquet gives every turn all the keys of any turn, with null for those that it lacked.
    fields = {k: v for k, v in entry.items() if v is not None} if isinstance(entry, dict) else {}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    has_content = isinstance(entry, dict) and entry.keys() & {"content", "value", "tool_calls"}
    if speaker is None or not has_content:
        raise row.fault(
            f"a turn needs 'role' and 'content', or 'from' and 'value', but one is {entry!r:.100}."
        )
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise row.fault(f"the role {speaker!r} is unknown. Use one of: {listing(_ROLES, 7)}.")
    content = fields.pop("content", fields.pop("value", None))
    if isinstance(content, list):
        content = "".join(_text_part(row, part) for part in content)
    weight = fields.pop("weight", 1)
    if weight not in (0, 1):
        raise row.fault(f"a turn's weight must be 0 or 1, not {weight!r}.")
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [_call(row, call) for call in _listed(row, "tool_calls", calls)]
    message = {**fields, **_said(row, role, content).message}
    is_answer = role == ASSISTANT and (content is not None or bool(calls))
    return _Turn(message, is_answer and weight == 1)


def _text_part(row: Row, part: object) -> str:
    if not isinstance(part, dict) or part.get("type") != "text" or "text" not in part:
        raise row.fault(
            f"a turn's content holds {part!r:.100}. Only text is read, as a string or as parts "
            "with the type 'text' and the key 'text'."
        )
    return row.as_text(part["text"], _QUOTE_IT)


def _call(row: Row, call: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON, where templates expect an object."""
    try:
        function = call.get("function") or call
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"])
    except (AttributeError, ValueError):
        raise row.fault(
            f"a tool call needs a 'name' and 'arguments' in JSON, but one is {call!r:.100}."
        ) from None
    return call
