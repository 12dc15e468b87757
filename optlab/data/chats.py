"""Chats: reading their record formats, applying a template, and finding the assistant's tokens."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from optlab.data.tables import Record, text_of
from optlab.errors import InputError

MESSAGE_KEYS = ("messages", "conversations", "conversation")
_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TEMPLATES = {"tokenizer": None, "chatml": _CHATML}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_MARKS_ASSISTANT = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLACEHOLDER = "\ue000"


@dataclass(frozen=True)
class Chat:
    messages: list[Record]
    prompt_turns: int = 0
    """The first turns, which are a prompt and do not count whoever speaks them."""
    tools: Any = None


def from_messages(record: Record, key: str, place: str) -> Chat:
    """`messages`, or ShareGPT's `conversations`."""
    turns = _turns(record, key, place)
    if record.get("system") and turns[0]["role"] != "system":
        turns.insert(0, _turn("system", text_of(record, "system", place)))
    return Chat(turns, tools=_list(record, "tools", place))


def from_pair(record: Record, prompt: str, completion: str, place: str) -> Chat:
    """A prompt and a completion, each a text or a list of messages."""
    before, after = (
        _turns(record, key, place)
        if is_conversation(record.get(key))
        else [_turn(role, text_of(record, key, place))]
        for key, role in ((prompt, "user"), (completion, "assistant"))
    )
    return Chat(before + after, len(before), _list(record, "tools", place))


def from_alpaca(record: Record, instruction: str, extra: str, output: str, place: str) -> Chat:
    turns = [_turn("system", text_of(record, "system", place))] if record.get("system") else []
    for pair in _list(record, "history", place) or ():
        if not isinstance(pair, list) or [type(each) for each in pair] != [str, str]:
            raise InputError(f"{place}: 'history' must list pairs of a request and a response")
        turns += [_turn("user", pair[0]), _turn("assistant", pair[1])]
    request = [text_of(record, instruction, place)]
    if record.get(extra) not in (None, ""):
        request.append(text_of(record, extra, place))
    turns.append(_turn("user", "\n".join(filter(None, request))))
    return Chat([*turns, _turn("assistant", text_of(record, output, place))])


def is_conversation(value: Any) -> bool:
    return isinstance(value, list)


def _turn(role: str, content: str) -> Record:
    return {"role": role, "content": content}


def _list(record: Record, key: str, place: str) -> list[Any] | None:
    """A cell of CSV holds its list as JSON."""
    if not (value := record.get(key)):
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(f"{place}: '{key}' must be a list, in JSON")
    return value or None


def _turns(record: Record, key: str, place: str) -> list[Record]:
    if key not in record:
        raise InputError(f"{place}: has no '{key}', only {list(record)}")
    turns = []
    for number, given in enumerate(_list(record, key, place) or (), 1):
        at = f"{place}: message {number} of '{key}'"
        if not isinstance(given, dict):
            raise InputError(f"{at} must be an object with a role and a content")
        # Parquet gives every message the keys of all the others, as nulls.
        renamed = {"from": "role", "value": "content"}
        turn = {renamed.get(name, str(name)): x for name, x in given.items() if x is not None}
        if (role := text_of(turn, "role", at).strip().lower()) not in _ROLES:
            raise InputError(f"{at} has the role '{role}'. Use system, user, assistant or tool.")
        if isinstance(parts := turn.get("content"), list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
                raise InputError(f"{at} has a part that is not text")
            turn["content"] = "".join(text_of(part, "text", at) for part in parts)
        elif "tool_calls" in turn:
            turn.setdefault("content", "")
        turns.append(turn | _turn(_ROLES[role], text_of(turn, "content", at)))
    if not turns:
        raise InputError(f"{place}: '{key}' has no message")
    return turns


class Template:
    """A tokenizer with a chat template. Its tokens are those of `apply_chat_template`."""

    def __init__(self, name: str, tokenizer: Any, template: str | None) -> None:
        if not (template or tokenizer.chat_template):
            raise InputError(
                f"{name}: has no chat template. Choose an instruct model, or set template to "
                "chatml or a .jinja file."
            )
        if not tokenizer.is_fast:
            raise InputError(
                f"{name}: its tokenizer gives no offsets, which are needed to find the assistant's "
                "tokens. Choose a model that has a tokenizer.json."
            )
        self._tokenizer, self._template = tokenizer, template

    def encode(self, chat: Chat, place: str) -> tuple[np.ndarray, np.ndarray]:
        """The chat's tokens, and which of them belong to an assistant's turn."""
        try:
            text, spans = self._spans(chat)
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            raise InputError(f"{place}: the chat template cannot be applied: {error}") from None
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        counts = np.zeros(len(starts), bool)
        for start, end in spans:
            # A token of spaces alone may have offsets of no width, at its end.
            counts |= (ends > start) & ((starts < end) | (ends <= end))
        return np.array(encoded["input_ids"], np.int64), counts

    def _spans(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._tokenizer.get_chat_template(self._template, chat.tools)

        def render(messages: list[Record], **options: bool) -> tuple[str, Any]:
            texts, spans = render_jinja_template(
                [messages],
                chat.tools,
                chat_template=template,
                **options,
                **self._tokenizer.special_tokens_map,
            )
            return texts[0], spans[0] if spans else []

        turns, first = chat.messages, chat.prompt_turns
        if _MARKS_ASSISTANT.search(template):
            text, spans = render(turns, return_assistant_tokens_mask=True)
            in_prompt = render(turns[:first], return_assistant_tokens_mask=True)[1] if first else []
            return text, spans[len(in_prompt) :]
        text, spans = render(turns)[0], []
        for at in (i for i in range(first, len(turns)) if turns[i]["role"] == "assistant"):
            before = render(turns[:at], add_generation_prompt=True)[0] if at else None
            through = text if at == len(turns) - 1 else render(turns[: at + 1])[0]
            if before is not None and through.startswith(before) and text.startswith(through):
                spans.append((len(before), len(through)))
            else:  # The template writes a turn differently once another follows it.
                blanked = [*turns[:at], _turn("assistant", _PLACEHOLDER), *turns[at + 1 :]]
                spans.append(self._difference(text, render(blanked)[0]))
        return text, spans

    def _difference(self, text: str, blanked: str) -> tuple[int, int]:
        """Where the text has a turn in place of the placeholder, with the token that ends it."""
        start = _shared(text, blanked)
        end = len(text) - _shared(text[start:][::-1], blanked[start:][::-1])
        rest = text[end:].lstrip(" ")
        closing = [token for token in self._tokenizer.get_added_vocab() if rest.startswith(token)]
        return start, len(text) - len(rest) + max(map(len, closing)) if closing else end


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
