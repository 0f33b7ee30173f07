"""The text format of tool calls in logged outputs and in labels."""

from dataclasses import dataclass
from typing import Any

import msgspec

from core.protocol.json_codec import DECODE_ERRORS, encode_json


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def parse_tool_calls(output: str) -> list[ToolCall]:
    """Parse tool calls in the stored format or in OpenAI's. Return [] unless all are valid."""
    try:
        value = msgspec.json.decode(output)
        if isinstance(value, dict):
            value = value.get("tool_calls", [value])
        return [_parse_tool_call(item) for item in msgspec.convert(value, list[dict[str, Any]])]
    except DECODE_ERRORS:
        return []


def format_tool_calls(calls: list[ToolCall]) -> str:
    return encode_json(calls).decode()


def describe_tool_calls(calls: list[ToolCall]) -> str:
    """Return the calls as prose. Served versions were tested with this text."""
    return ", and ".join(
        f"{call.name} with {encode_json(call.arguments).decode()}" for call in calls
    )


def _parse_tool_call(item: dict[str, Any]) -> ToolCall:
    function = item.get("function", item)
    if isinstance(function, dict) and function.keys() == {"name", "parameters"}:
        function = {"name": function["name"], "arguments": function["parameters"]}
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        function = function | {"arguments": msgspec.json.decode(function["arguments"] or "{}")}
    return msgspec.convert(function, ToolCall)
