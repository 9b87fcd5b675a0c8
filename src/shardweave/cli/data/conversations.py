"""Turns a row of any chat format into the messages that a chat template takes."""

import json
import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardweave.cli.data.formats import Format, is_encoded_list
from shardweave.cli.data.rows import Row
from shardweave.errors import listing

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = {
    **{role: role for role in ("system", "user", ASSISTANT, "tool")},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
}
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_WEIGHTS = ("weight", "loss_weight", "train")  # By each, some tools leave an answer unscored.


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
        *asked, answered = format.columns
        prompt = (
            _text_or_turns(row, asked[0], "user") if len(asked) == 1 else [_question(row, asked)]
        )
        # Answers within the prompt are only context.
        turns = [_Turn(turn.message, False) for turn in prompt]
        turns += _text_or_turns(row, answered, ASSISTANT)
    else:
        turns = _turns(row, format.columns[0])
    system = row.get("system")
    has_system = any(turn.message["role"] == "system" for turn in turns)
    if isinstance(system, str) and system.strip() and not has_system:
        turns.insert(0, _said(row, "system", system))
    answers = [index for index, turn in enumerate(turns) if turn.is_scored]
    tools = _listed(row, "tools", row.get("tools")) or None
    return Conversation([turn.message for turn in turns], answers, tools, row.where)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # As pandas writes it.


def _text(row: Row, value: object) -> str:
    if _is_missing(value):
        return ""
    if type(value) in (int, float):
        return str(value)
    remedy = "Save a record for each conversation, with its texts in quotes."
    return row.as_text(value, remedy)


def _said(row: Row, role: str, content: object) -> _Turn:
    message = {"role": role, "content": _text(row, content)}
    return _Turn(message, role == ASSISTANT and not _is_missing(content))


def _question(row: Row, columns: Sequence[str]) -> _Turn:
    texts = (_text(row, row.cell(column)) for column in columns)
    return _said(row, "user", "\n\n".join(text for text in texts if text.strip()))


def _alpaca(row: Row) -> list[_Turn]:
    turns = []
    for pair in _listed(row, "history", row.get("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise row.fault("'history' must be a list of [question, answer] pairs.")
        turns += [_said(row, "user", pair[0]), _said(row, ASSISTANT, pair[1])]
    asked = ["instruction"] if row.get("input") is None else ["instruction", "input"]
    return [*turns, _question(row, asked), _said(row, ASSISTANT, row.cell("output"))]


def _text_or_turns(row: Row, column: str, role: str) -> list[_Turn]:
    value = row.cell(column)
    # An answer may itself be JSON, so only the keys of turns make it a list of them.
    is_encoded_turns = is_encoded_list(value) and all(
        key in str(value) for key in ('"role"', '"content"')
    )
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
    if value and not isinstance(value, list) and not _is_missing(value):
        raise row.fault(f"{column!r} must be a list, not {type(value).__name__}.")
    return value if isinstance(value, list) else []


def _turns(row: Row, column: str) -> list[_Turn]:
    return [_turn(row, entry) for entry in _listed(row, column, row.cell(column))]


def _turn(row: Row, entry: object) -> _Turn:
    # Parquet gives every turn all the keys of any turn, with null for those that it lacked.
    fields = {k: v for k, v in entry.items() if v is not None} if isinstance(entry, dict) else {}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    has_content = isinstance(entry, dict) and entry.keys() & _CONTENT_KEYS
    if speaker is None or not has_content:
        raise row.fault(
            f"a turn needs 'role' and 'content', or 'from' and 'value', but one is {reprlib.repr(entry)}."
        )
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise row.fault(
            f"the role {speaker!r} is unknown. Use one of: {listing(_ROLES, len(_ROLES))}."
        )
    content = fields.pop("content", fields.pop("value", None))
    if isinstance(content, list):
        content = "".join(_text_part(row, part) for part in content)
    weights = [fields.pop(key) for key in _WEIGHTS if key in fields]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise row.fault(f"a turn's weight must be 0 or 1, not {odd[0]!r}.")
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":  # ShareGPT's, whose value is the JSON of one call or of several.
        calls, content = content, None
    if calls:
        fields["tool_calls"] = _calls(row, calls)
    message = {**fields, **_said(row, role, content).message}
    is_answer = role == ASSISTANT and (content is not None or bool(calls))
    return _Turn(message, is_answer and all(weights))


def _text_part(row: Row, part: object) -> str:
    fields = part if isinstance(part, dict) and part.get("type") == "text" else {}
    text = fields.get("text", fields.get("value"))
    if text is None:
        raise row.fault(
            f"a turn's content holds {reprlib.repr(part)}. Only text is read, as a string or as parts "
            "with the type 'text' and the key 'text'."
        )
    return _text(row, text)


def _calls(row: Row, given: Any) -> list[Message]:
    """As templates expect them: each under the key "function", with its arguments as an object."""
    try:
        decoded = json.loads(given) if isinstance(given, str) else given
        calls = [
            call if call.get("function") else {"type": "function", "function": call}
            for call in (decoded if isinstance(decoded, list) else [decoded])
        ]
        for function in (call["function"] for call in calls):
            if not isinstance(function["name"], str):
                raise TypeError
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise row.fault(
            f"a tool call needs a 'name', and 'arguments' in JSON, but a turn has {reprlib.repr(given)}."
        ) from None
    return calls
