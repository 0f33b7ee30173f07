"""Converts the conversations of fine-tuning and evaluation files to OpenAI's messages."""

import ast
import warnings
from typing import Any

from core.protocol.json_codec import parse_json_container

Messages = list[dict[str, Any]]

_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "type"), ("content", "value", "parts")
_MAX_LITERAL_CHARACTERS = 100_000
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "ai", "model", "bot", "chatbot"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function")},
}


def read_messages(value: Any) -> Messages | None:
    """Return `value` as messages, or None unless it is one or a list, or the JSON text of one."""
    if isinstance(value, str):
        value = _parse_list(value) if value.startswith("[") else None
    elif isinstance(value, dict):
        match value:
            case {"choices": [{"message": dict(response_message)}, *_]}:
                value = [response_message]
            case _:
                value = value.get("messages", [value])
    if not isinstance(value, list) or not value:
        return None
    messages = []
    for item in value:
        if (message := _read_message(item)) is None:
            return None
        messages.append(message)
    return messages


def _parse_list(text: str) -> Any:
    """Parse JSON, or Python's spelling of messages, in which pandas exports a cell."""
    if not text.startswith(("[{'role'", "[{'content'", "[{'from'")):
        return parse_json_container(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_CHARACTERS else None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def read_text(content: Any) -> Any:
    """Return `content` as a string if it has only parts of text, and otherwise unchanged."""
    parts = content.get("parts") if isinstance(content, dict) else content
    is_untyped_text = isinstance(parts, list) and all(
        isinstance(part, dict) and part.keys() == {"text"} and isinstance(part["text"], str)
        for part in parts
    )
    return "\n".join(part["text"] for part in parts) if parts and is_untyped_text else content


def _read_message(item: Any) -> dict[str, Any] | None:
    # LangChain writes a message as a pair.
    match item:
        case ["system" | "human" | "user" | "ai" | "assistant" as role_name, str(content)]:
            item = {"role": role_name, "content": content}
    if not isinstance(item, dict):
        return None
    role_key = next((key for key in _ROLE_KEYS if key in item), "")
    if (role := _ROLES.get(str(item.get(role_key)).lower())) is None:
        return None
    # LangChain nests a message's fields.
    fields = item["data"] if role_key == "type" and isinstance(item.get("data"), dict) else item
    content_key = next((key for key in _CONTENT_KEYS if key in fields), None)
    if role_key == "type" and content_key == "value":
        # This is an entity, such as {"type": "model", "value": "X5"}.
        return None
    if content_key is None:
        return item | {"role": role} if "tool_calls" in item else None
    others = {
        key: value for key, value in item.items() if key not in (role_key, content_key, "data")
    }
    return {"role": role, "content": read_text(fields[content_key]), **others}
