"""A lazily parsed chat completion request. Fields that are not read keep the caller's bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Raw

from core.protocol.json_codec import (
    JSON_NULL,
    JsonFields,
    decode_field,
    decode_fields,
    decode_raw_list,
    encode_json,
    encode_raw,
)
from core.text.normalization import compute_digest

T = TypeVar("T")

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = frozenset(("tool", "function"))
TEXT_PART_TYPES = ("text", "input_text", "output_text")
NON_MEDIA_PART_TYPES = (*TEXT_PART_TYPES, "refusal", "thinking", "redacted_thinking", "reasoning")
_PROMPT_ECHO_FIELDS = {
    # vLLM. `echo` also returns the prompt's logprobs.
    *("echo", "prompt_logprobs", "return_prompt_text", "return_token_ids"),
    "enable_response_messages",
    # llama.cpp returns the rendered prompt in `__verbose`.
    "verbose",
    # SGLang.
    *("return_prompt_token_ids", "return_hidden_states"),
}


class ContentPart(msgspec.Struct):
    type: str
    text: str = ""


def extract_text(content: str | list[ContentPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in content if part.type in TEXT_PART_TYPES)
    return content or ""


class Message(msgspec.Struct):
    role: str
    content: str | list[ContentPart] | None = None

    @property
    def text(self) -> str:
        return self.content if type(self.content) is str else extract_text(self.content)

    @property
    def has_media(self) -> bool:
        parts = self.content if isinstance(self.content, list) else ()
        return any(part.type not in NON_MEDIA_PART_TYPES for part in parts)


_decode_messages = msgspec.json.Decoder(list[Message]).decode


def append_message_text(message: Raw, text: str, part_type: str = "text") -> Raw:
    """Return `message` with `text` appended to its content after a blank line."""
    fields = decode_fields(message)
    # A tool result of the Responses API has its content in `output`.
    key = "output" if "output" in fields and "content" not in fields else "content"
    content = fields.get(key, JSON_NULL)
    if bytes(content).startswith(b"["):
        new_part = {"type": part_type, "text": f"\n\n{text}"}
        content = encode_raw([*decode_raw_list(content), new_part])
    else:
        content = encode_raw("\n\n".join(filter(None, [msgspec.json.decode(content), text])))
    return encode_raw({**fields, key: content})


def prepend_message_text(message: Raw, text: str, part_type: str = "text") -> Raw:
    """Return `message` with `text` and a blank line before its content."""
    fields = decode_fields(message)
    content = fields.get("content", JSON_NULL)
    if bytes(content).startswith(b"["):
        new_part = {"type": part_type, "text": f"{text}\n\n"}
        content = encode_raw([new_part, *decode_raw_list(content)])
    else:
        content = encode_raw(f"{text}\n\n{msgspec.json.decode(content) or ''}")
    return encode_raw({**fields, "content": content})


def prepend_to_conversation(messages: list[Raw], text: str, part_type: str = "text") -> list[Raw]:
    """Return `messages` with `text` in the first user message, or in a new one if there is none."""
    # An item may hold several messages, which this separates.
    messages = decode_raw_list(encode_json(messages))
    for index, message in enumerate(messages):
        if decode_field(decode_fields(message), "role", str) == "user":
            extended = prepend_message_text(message, text, part_type)
            return [*messages[:index], extended, *messages[index + 1 :]]
    return [encode_raw({"role": "user", "content": text}), *messages]


def find_last_user_index(messages: Sequence[Any]) -> int | None:
    """Return the index of the last of `messages` whose `role` is "user"."""
    return next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), None)


class PromptAddition(NamedTuple):
    instruction: str
    """It is appended to the system prompt."""
    turns: list[Raw]
    """They precede the conversation."""
    hint: str
    """It is appended to the last user message, or to a tool result that ends the request."""
    adds_system_message: bool
    """Without a system prompt, `instruction` becomes one, or else starts the first user message."""
    preamble: str = ""
    """It precedes the system prompt, which must exist."""


@dataclass(slots=True)
class ChatRequest:
    """A request's raw JSON fields and its decoded messages. Instances are never mutated."""

    fields: JsonFields
    messages: list[Message]
    system_message_count: int = field(init=False)
    """The number of leading system or developer messages."""
    has_history: bool = field(init=False)
    """Whether the conversation has earlier turns or tool results, or no user message."""
    has_tool_results: bool = field(init=False)
    has_media: bool = field(init=False)

    def __post_init__(self) -> None:
        # One pass, since the relay reads each of these several times for every request.
        roles: list[str] = []
        self.has_media = False
        for message in self.messages:
            if roles or message.role not in SYSTEM_ROLES:
                roles.append(message.role)
            if type(message.content) is list and message.has_media:
                self.has_media = True
        self.system_message_count = len(self.messages) - len(roles)
        self.has_tool_results = not TOOL_ROLES.isdisjoint(roles)
        self.has_history = self.has_tool_results or roles[:1] != ["user"] or roles.count("user") > 1

    @classmethod
    def from_fields(cls, fields: JsonFields) -> Self:
        """Build a request. Raise one of `DECODE_ERRORS` unless `fields` has a list of messages."""
        return cls(fields, _decode_messages(fields.get("messages", JSON_NULL)))

    @classmethod
    def from_messages(cls, messages: list[Any]) -> Self:
        return cls.from_fields({"messages": encode_raw(messages)})

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.from_fields(decode_fields(body))

    def encode(self) -> bytes:
        return encode_json(self.fields)

    def convert_to_chat_body(self, body: bytes) -> bytes:
        """Return `body`, a result of `encode_with_prompt`, in the chat completions format."""
        return body

    def encode_with_prompt(self, addition: PromptAddition) -> bytes:
        """Return the request body with `addition` injected."""
        instruction, turns, hint, adds_system_message, preamble = addition
        messages, system_count = self.get_raw_messages(), self.system_message_count
        if hint and (index := self.hinted_index) is not None:
            messages[index] = append_message_text(messages[index], hint)
        if preamble:
            messages[0] = prepend_message_text(messages[0], preamble)
        if instruction and system_count:
            messages[system_count - 1] = append_message_text(
                messages[system_count - 1], instruction
            )
        messages[system_count:system_count] = turns
        if instruction and not system_count and adds_system_message:
            messages.insert(0, encode_raw({"role": "system", "content": instruction}))
        elif instruction and not system_count:
            messages = prepend_to_conversation(messages, instruction)
        return encode_json({**self.fields, "messages": messages})

    def get_field(self, name: str, value_type: type[T]) -> T | None:
        """Return the value of field `name`, or None if it is absent or not a `value_type`.

        Rejecting an invalid value is left to the backend.
        """
        return decode_field(self.fields, name, value_type)

    def get_raw_messages(self) -> list[Raw]:
        return decode_raw_list(self.fields["messages"])

    def with_messages(self, messages: list[Any]) -> Self:
        return self.from_fields({**self.fields, "messages": encode_raw(messages)})

    def with_fields(self, **values: Any) -> Self:
        new_fields = {name: encode_raw(value) for name, value in values.items()}
        return replace(self, fields=self.fields | new_fields)

    def without_fields(self, *names: str) -> Self:
        kept_fields = {name: value for name, value in self.fields.items() if name not in names}
        return replace(self, fields=kept_fields)

    @property
    def byte_count(self) -> int:
        """Return the approximate size of the encoded request."""
        return sum(map(len, self.fields.values()))

    @property
    def model(self) -> str:
        return self.get_field("model", str) or ""

    @property
    def max_tokens(self) -> int | None:
        return self.get_field("max_completion_tokens", int) or self.get_field("max_tokens", int)

    @property
    def end_user(self) -> str | None:
        return self.get_user_id("safety_identifier") or self.get_user_id("user")

    def get_user_id(self, field_name: str) -> str | None:
        """Return the end-user id in field `field_name`, which may be a string or an integer."""
        if field_name not in self.fields:
            return None
        user_id = self.get_field(field_name, str) or self.get_field(field_name, int)
        return None if user_id is None else str(user_id)

    @property
    def system_text(self) -> str:
        return "\n".join(message.text for message in self.messages[: self.system_message_count])

    @property
    def user_texts(self) -> list[str]:
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def input(self) -> str:
        """Return the text of the last user message, or "" if there is none."""
        for message in reversed(self.messages):
            if message.role == "user":
                return message.text
        return ""

    @property
    def ends_with_tool_result(self) -> bool:
        return bool(self.messages) and self.messages[-1].role in TOOL_ROLES

    @property
    def hinted_index(self) -> int | None:
        return -1 if self.ends_with_tool_result else find_last_user_index(self.messages)

    @property
    def messages_digest(self) -> str:
        """Return a hash of the exact roles and texts of the messages."""
        return compute_digest(
            encode_json([(message.role, message.text) for message in self.messages])
        )

    @property
    def is_replayable(self) -> bool:
        return not self.has_media

    @property
    def has_tools(self) -> bool:
        return "tools" in self.fields and bool(self.get_field("tools", list[Raw]))

    @property
    def uses_stored_history(self) -> bool:
        return False

    @property
    def requests_prompt_echo(self) -> bool:
        """Return whether the response would expose the text, tokens or logprobs of the prompt."""
        return not _PROMPT_ECHO_FIELDS.isdisjoint(self.fields) and any(
            bytes(self.fields[name]) not in (b"null", b"false")
            for name in _PROMPT_ECHO_FIELDS & self.fields.keys()
        )
