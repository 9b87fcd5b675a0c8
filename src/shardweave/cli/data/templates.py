"""Renders conversations with a chat template, and finds the answers in the text.

Few templates mark their answers, and many are not even the same for a conversation's beginning as
for all of it. So an answer is found by experiment: it is what changes when a placeholder stands in
for that one message.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from shardweave.cli.data.conversations import ASSISTANT, Conversation, Message
from shardweave.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN = (
    "{{ bos_token or '' }}{% if tools %}Tools:\n{{ tools | tojson }}{{ '\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\n' if not loop.first }}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\n' }}{% endif %}"
)
# Of Unicode's last private plane, so that no text begins or ends as they do.
_PLACEHOLDER, _NEIGHBOUR = "\U0010fff0", "\U0010fff1"
_LONGEST_CLOSING = 200
_LONGEST_CHANCE_MATCH = 20
_REASONING = ("reasoning_content", "reasoning", "thinking")
_REMEDY = "Change the conversation, or pass another --chat-template."


class Span(NamedTuple):
    """Characters of a text, from `start` and up to `end`."""

    start: int
    end: int


class Rendered(NamedTuple):
    text: str
    answers: list[Span]  # Each with its end of turn.
    lacks_tools: bool  # Whether the template has left out their definitions.
    shortened: int  # How many answers it has left a part out of, such as their reasoning.


class _Difference(NamedTuple):
    """Where a text differs from that with the placeholder, and what the latter has there."""

    span: Span
    before: str  # The placeholder.
    after: str


def _shared_length(one: str, other: str) -> int:
    """Of their common beginning. Bisecting leaves the comparisons to C."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _replaced(conversation: Conversation, changes: dict[int, Message]) -> Conversation:
    messages = [changes.get(index, each) for index, each in enumerate(conversation.messages)]
    return conversation._replace(messages=messages)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def _is_shortened(answer: Message, written: str) -> bool:
    parts = (answer.get(key) for key in ("content", *_REASONING))
    return len(written) < sum(len(part.strip()) for part in parts if isinstance(part, str))


class Template:
    """A tokenizer's chat template. Transformers runs it in Jinja's sandbox."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        special = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        question, answer = (
            {"role": "user", "content": "?"},
            {"role": ASSISTANT, "content": _PLACEHOLDER},
        )
        self._closing = self._after_answer([question, answer])
        self._missing_closing = ""
        # Some models end an answer by opening the user's turn, which their last answer then lacks.
        if not self._closing:
            opening = self._special.match(self._after_answer([question, answer, question]))
            self._closing = self._missing_closing = opening[0] if opening else ""

    def _after_answer(self, messages: list[Message]) -> str:
        try:
            text = str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template may raise anything.
            line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            raise UsageError(
                f"The chat template fails{line} even on one question and its answer, with "
                f"{_described(error)}. Mend it, or pass another --chat-template."
            ) from None
        if text.count(_PLACEHOLDER) != 1:
            raise UsageError(
                "The chat template must write the content of each of `messages` once. Pass another "
                "--chat-template."
            )
        return text.partition(_PLACEHOLDER)[2]

    @property
    def end_of_turn(self) -> str | None:
        """The special token that ends an answer, if one does."""
        scored = self._closing[: self._closing_length(self._closing)]
        return next(reversed(self._special.findall(scored)), None)

    def render(self, conversation: Conversation) -> Rendered:
        text = self._text(conversation)
        answers = [self._answer(conversation, text, index) for index in conversation.answers]
        self._check_context(conversation, text)
        lacks_tools = bool(conversation.tools) and text == self._text(
            conversation._replace(tools=None)
        )
        shortened = sum(
            _is_shortened(conversation.messages[index], text[start:end])
            for index, (start, end) in zip(conversation.answers, answers)
        )
        # After a tool call it is not the user's turn.
        if (
            answers
            and answers[-1].end == len(text)
            and "tool_calls" not in conversation.messages[-1]
        ):
            text += self._missing_closing
            answers[-1] = Span(answers[-1].start, len(text))
        return Rendered(text, answers, lacks_tools, shortened)

    def _check_context(self, conversation: Conversation, text: str) -> None:
        """Many templates pass over a role that they do not know. Its answer would have no ground."""
        for index, message in enumerate(conversation.messages):
            content = message["content"].strip()
            is_surely_there = len(content) > _LONGEST_CHANCE_MATCH and content in text
            if message["role"] == ASSISTANT or not content or is_surely_there:
                continue
            marked = _replaced(conversation, {index: {**message, "content": _NEIGHBOUR}})
            if self._text(marked) == text:
                raise UsageError(
                    f"{conversation.where}: the chat template leaves out message {index + 1}, whose "
                    f"role is {message['role']!r}. {_REMEDY}"
                )

    def _text(self, conversation: Conversation) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                conversation.messages, tools=conversation.tools, tokenize=False
            )
        except Exception as error:  # A template may raise anything.
            raise UsageError(
                f"{conversation.where}: the chat template fails with {_described(error)}. {_REMEDY}"
            ) from None
        return str(text)

    def _difference(self, conversation: Conversation, text: str, index: int) -> _Difference:
        stand_in = {"role": ASSISTANT, "content": _PLACEHOLDER}
        other = self._text(_replaced(conversation, {index: stand_in}))
        start = _shared_length(text, other)
        tail = _shared_length(text[start:][::-1], other[start:][::-1])
        before, found, after = other[start : len(other) - tail].partition(_PLACEHOLDER)
        if not found or _PLACEHOLDER in after:
            raise self._lost(conversation, index, "does not write exactly once")
        return _Difference(Span(start, len(text) - tail), before, after)

    def _answer(self, conversation: Conversation, text: str, index: int) -> Span:
        (start, end), before, after = self._difference(conversation, text, index)
        message = conversation.messages[index]
        if before or after or "tool_calls" in message:
            self._check_alone(conversation, index)
            # The content may begin with what the template writes by itself, such as "<think>".
            content = message["content"].strip()
            if content and text.endswith(content, 0, end):
                start = min(start, end - len(content))
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in text[start:end]:
                raise self._lost(conversation, index, "leaves out the tool calls of")
        if after.strip():  # This turn ends in its own way, which is a part of the difference.
            return Span(start, end)
        return Span(start, end + self._closing_length(text[end : end + _LONGEST_CLOSING]))

    def _check_alone(self, conversation: Conversation, index: int) -> None:
        """More than the content differs, and that must not reach into another message."""
        neighbours = {
            place: {**message, "content": _NEIGHBOUR}
            for place, message in enumerate(conversation.messages)
            if abs(place - index) == 1
        }
        marked = _replaced(conversation, neighbours)
        text = self._text(marked)
        start, end = self._difference(marked, text, index).span
        if _NEIGHBOUR in text[start:end]:
            raise self._lost(conversation, index, "mixes other messages with")

    def _closing_length(self, following: str) -> int:
        """How much of the text after an answer ends its turn, which the model must learn to write."""
        closing = following[: _shared_length(self._closing, following)]
        end_of_text = self._tokenizer.eos_token
        special = self._special.search(following)
        # Where nothing closes a turn, the next one's opening token is the sign to stop.
        if special and (special.start() < len(closing) or not following[: special.start()].strip()):
            is_followed = end_of_text and closing.startswith(end_of_text, special.end())
            return special.end() + (len(end_of_text) if is_followed else 0)
        return len(closing.rstrip() or closing)

    def _lost(self, conversation: Conversation, index: int, fault: str) -> UsageError:
        return UsageError(
            f"{conversation.where}: the chat template {fault} message {index + 1}, so that answer "
            f"cannot be scored. {_REMEDY}"
        )
