"""The steps of an agent's episode: their types, and the text that stands for one in a block."""

from enum import StrEnum
from typing import Any

import msgspec

from core.protocol.chat_request import TOOL_ROLES, ChatRequest, find_last_user_index
from core.protocol.json_codec import DECODE_ERRORS
from core.protocol.tool_calls import describe_tool_calls, parse_tool_calls
from core.text.clipping import clip_middle

_MAX_TRANSCRIPT_MESSAGES = 5
_MESSAGE_END_CHARACTERS = 150


class StepType(StrEnum):
    """The values are the names in a breakdown."""

    BEFORE_TOOLS = "before any tool result"
    AFTER_TOOL_RESULT = "directly after a tool result"
    LATER_USER_TURN = "user turn after a tool result"


class _ToolCalls(msgspec.Struct):
    tool_calls: list[Any] | None = None


def get_step_type(request: ChatRequest) -> StepType:
    if not request.has_tool_results:
        return StepType.BEFORE_TOOLS
    return StepType.AFTER_TOOL_RESULT if request.ends_with_tool_result else StepType.LATER_USER_TURN


def format_step(request: ChatRequest) -> str:
    """Return the input or, once the history has a tool result, a transcript of its end.

    A step after a tool result has the same input as the step that made the call. Served versions
    were tested with this format, so it must not change.
    """
    return _format_transcript(request) if request.has_tool_results else request.input


def format_predictor_input(request: ChatRequest) -> str:
    """Do as `format_step` does, also before the first call, whose arguments earlier turns have."""
    is_agent_turn = request.has_tools and request.has_history
    return _format_transcript(request) if is_agent_turn else format_step(request)


def _format_transcript(request: ChatRequest) -> str:
    messages, raw_messages = request.messages, request.get_raw_messages()
    user_index = find_last_user_index(messages) or 0
    # A user's reply, such as "Yes", means little without the message that it answers.
    start = max(user_index - (user_index == len(messages) - 1), request.system_message_count)
    indexes = list(range(start, len(messages)))
    del indexes[1 : 1 - _MAX_TRANSCRIPT_MESSAGES]
    lines = []
    for index in indexes:
        message = messages[index]
        if calls := _describe_calls(raw_messages[index]):
            lines.append(f"(You called the tool {_clip_text(calls)}.)")
        else:
            speaker = "Tool result" if message.role in TOOL_ROLES else message.role.capitalize()
            lines.append(f"{speaker}: {_clip_text(message.text)}")
    return "\n".join(lines)


def _clip_text(text: str) -> str:
    return clip_middle(text, " … ", _MESSAGE_END_CHARACTERS)


def _describe_calls(message: msgspec.Raw) -> str:
    try:
        calls = msgspec.json.decode(message, type=_ToolCalls).tool_calls
    except DECODE_ERRORS:
        return ""
    return describe_tool_calls(parse_tool_calls(msgspec.json.encode(calls or []).decode()))
