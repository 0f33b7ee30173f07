"""Conversion of the Responses API to chat completions, the format used to render and replay it."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec
from msgspec import Raw

from core.protocol.chat_request import (
    SYSTEM_ROLES,
    TEXT_PART_TYPES,
    ChatRequest,
    PromptAddition,
    append_message_text,
    find_last_user_index,
    prepend_message_text,
    prepend_to_conversation,
)
from core.protocol.json_codec import (
    JSON_NULL,
    JsonFields,
    decode_field,
    decode_fields,
    decode_raw_list,
    encode_json,
    encode_raw,
)

_HISTORY_FIELDS = ("previous_response_id", "conversation", "prompt", "previous_input_messages")
_RESPONSES_ONLY_FIELDS = {
    *("input", "instructions", "max_output_tokens", "max_tool_calls", "text", "reasoning"),
    *("include", "store", "background", "truncation", "top_logprobs", *_HISTORY_FIELDS),
}
_FINISH_REASON_BY_STATUS = {"completed": "stop", "incomplete": "length"}


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""


class _Item(msgspec.Struct):
    type: str | None = None
    role: str | None = None
    content: str | list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = ""
    output: str | list[_Part] | None = None

    @property
    def chat_tool_call(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class _Usage(msgspec.Struct):
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    input_tokens_details: Any = None


class _Response(msgspec.Struct):
    status: str | None = "completed"
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_input = msgspec.json.Decoder(str | list[_Item]).decode
_decode_response = msgspec.json.Decoder(_Response).decode


@dataclass(slots=True)
class ResponsesRequest(ChatRequest):
    """A Responses API request. `fields` and `messages` hold the equivalent chat request."""

    responses_fields: JsonFields
    has_backend_history: bool
    """Whether the backend stores part of the conversation, which makes replay impossible."""

    @classmethod
    def from_responses_fields(cls, fields: JsonFields) -> Self:
        """Build a request. Raise one of `DECODE_ERRORS` unless `fields` has a valid `input`."""
        input_ = _decode_input(fields.get("input", JSON_NULL))
        items = [_Item(role="user", content=input_)] if isinstance(input_, str) else input_
        instructions = msgspec.json.decode(fields.get("instructions", JSON_NULL), type=str | None)
        system_messages = [{"role": "system", "content": instructions}] if instructions else []
        chat_request = ChatRequest.from_fields(
            _convert_parameters(fields)
            | {"messages": encode_raw(system_messages + _convert_items_to_messages(items))}
        )
        has_backend_history = any(
            fields.get(name, JSON_NULL) != JSON_NULL for name in _HISTORY_FIELDS
        ) or any(item.type in (None, "item_reference") and not item.role for item in items)
        return cls(chat_request.fields, chat_request.messages, fields, has_backend_history)

    @property
    def is_replayable(self) -> bool:
        return (
            not self.has_backend_history and not self.has_media and not self._has_non_function_tools
        )

    @property
    def _has_non_function_tools(self) -> bool:
        """Return whether a tool is not a function, the only type that chat completions has."""
        return any(tool.type != "function" for tool in self.get_field("tools", list[_Part]) or ())

    @property
    def uses_stored_history(self) -> bool:
        """Return whether the request continues or starts a conversation that the backend stores.

        Injected demonstrations would persist in such a conversation as turns.
        """
        return self.has_backend_history or any(
            self.responses_fields.get(name) == Raw(b"true") for name in ("store", "background")
        )

    def convert_to_chat_body(self, body: bytes) -> bytes:
        return self.from_responses_fields(decode_fields(body)).encode()

    def encode_with_prompt(self, addition: PromptAddition) -> bytes:
        instruction, turns, hint, adds_system_message, preamble = addition
        fields = dict(self.responses_fields)
        input_ = _decode_input(fields["input"])
        if isinstance(input_, str):
            items, system_count = [encode_raw({"role": "user", "content": fields["input"]})], 0
            hinted_index: int | None = 0
        else:
            items = decode_raw_list(fields["input"])
            non_system_indexes = (
                index for index, item in enumerate(input_) if item.role not in SYSTEM_ROLES
            )
            system_count = next(non_system_indexes, len(input_))
            hinted_index = -1 if self.ends_with_tool_result else find_last_user_index(input_)
        if turns and "tools" in fields:
            turns = [
                encode_raw(item)
                for turn in msgspec.json.decode(encode_json(turns))
                for item in _convert_message_to_items(turn)
            ]
        if hint and hinted_index is not None:
            items[hinted_index] = append_message_text(
                items[hinted_index], hint, part_type="input_text"
            )
        instructions = decode_field(fields, "instructions", str)
        if preamble and instructions:
            instructions = f"{preamble}\n\n{instructions}"
            fields["instructions"] = encode_raw(instructions)
        elif preamble:
            items[0] = prepend_message_text(items[0], preamble, part_type="input_text")
        if instruction and system_count:
            items[system_count - 1] = append_message_text(
                items[system_count - 1], instruction, part_type="input_text"
            )
        elif instruction and not self.system_message_count and not adds_system_message:
            items, turns = prepend_to_conversation([*turns, *items], instruction, "input_text"), []
            fields["input"] = encode_raw(items)
        elif instruction:
            fields["instructions"] = encode_raw(
                "\n\n".join(filter(None, [instructions, instruction]))
            )
        if turns or system_count or hint:
            fields["input"] = encode_raw(items[:system_count] + turns + items[system_count:])
        return encode_json(fields)


def convert_to_chat_completion(body: bytes) -> bytes:
    """Convert a finished Responses API response to a chat completion.

    Raise one of `DECODE_ERRORS` if `body` is not a response object.
    """
    response = _decode_response(body)
    items, usage = response.output or [], response.usage
    contents = (item.content or "" for item in items if item.type == "message")
    texts = (
        content if isinstance(content, str) else "".join(part.text for part in content)
        for content in contents
    )
    message = {
        "content": "".join(texts),
        "tool_calls": [item.chat_tool_call for item in items if item.type == "function_call"],
    }
    finish_reason = _FINISH_REASON_BY_STATUS.get(response.status or "", "error")
    choice = {"message": message, "finish_reason": finish_reason}
    chat_usage = usage and {
        "prompt_tokens": usage.input_tokens or 0,
        "completion_tokens": usage.output_tokens or 0,
        "prompt_tokens_details": usage.input_tokens_details,
    }
    return encode_json({"choices": [choice], "usage": chat_usage, "error": response.error})


def _convert_items_to_messages(items: list[_Item]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        if item.role:
            messages.append({"role": item.role, "content": _convert_content(item.content)})
        elif item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append(item.chat_tool_call)
        elif item.type != "reasoning":
            result = {"tool_call_id": item.call_id, "content": _convert_content(item.output)}
            messages.append({"role": "tool", **result})
    return messages


def _convert_content(content: str | list[_Part] | None) -> object:
    if not isinstance(content, list):
        return content
    return [
        {"type": "text" if part.type in TEXT_PART_TYPES else part.type, "text": part.text}
        for part in content
    ]


def _convert_message_to_items(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert one chat message of a prompt block to Responses API input items."""
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output", **result}]
    call_items = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    return call_items or [message]


def _convert_parameters(responses_fields: JsonFields) -> JsonFields:
    """Return the chat completion equivalents of all fields except the messages."""
    fields = {name: value for name, value in responses_fields.items() if value != JSON_NULL}
    chat_fields = {
        name: value for name, value in fields.items() if name not in _RESPONSES_ONLY_FIELDS
    }
    if "max_output_tokens" in fields:
        chat_fields["max_tokens"] = fields["max_output_tokens"]
    if fields.get("truncation") == encode_raw("auto"):
        chat_fields["truncate_prompt_tokens"] = encode_raw(-1)
    if (effort := _get_nested_field(fields, "reasoning", "effort")) != JSON_NULL:
        chat_fields["reasoning_effort"] = effort
    if (text_format := _get_nested_field(fields, "text", "format")) != JSON_NULL:
        chat_fields["response_format"] = _nest_under_type(text_format, "json_schema")
    if "tools" in fields:
        chat_fields["tools"] = encode_raw(
            [_nest_under_type(tool, "function") for tool in decode_raw_list(fields["tools"])]
        )
    if bytes(fields.get("tool_choice", JSON_NULL)).startswith(b"{"):
        chat_fields["tool_choice"] = _nest_under_type(fields["tool_choice"], "function")
    return chat_fields


def _get_nested_field(fields: JsonFields, name: str, nested_name: str) -> Raw:
    return decode_fields(fields[name]).get(nested_name, JSON_NULL) if name in fields else JSON_NULL


def _nest_under_type(flat_object: Raw, type_name: str) -> Raw:
    """Convert `{"type": type_name, ...}` to chat's `{"type": type_name, type_name: {...}}`.

    An object of another type is returned unchanged.
    """
    fields = decode_fields(flat_object)
    if fields.pop("type", None) != encode_raw(type_name):
        return flat_object
    return encode_raw({"type": type_name, type_name: fields})
