"""The filters with which templates format values."""

import re
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from markupsafe import Markup, escape

from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest, find_last_user_index
from core.protocol.json_codec import encode_json
from core.protocol.tool_calls import parse_tool_calls
from core.text.counts import format_count
from optimizer.services.schemas.audit import AuditEntryResponse

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "min": 60}
_CODE_SPAN = re.compile(r"`([^`]+)`")
_SKIP_REASON_DESCRIPTIONS: dict[str, str] = {
    SkipReason.NO_ACTIVE_VERSION: "no version was active",
    SkipReason.BYPASSED: "asked for no block",
    SkipReason.UNKNOWN_VERSION: "asked for an unknown version",
    SkipReason.HOLDOUT: "in the holdout group",
    SkipReason.MODEL_MISMATCH: "for another model",
    SkipReason.TEMPLATE_MISMATCH: "another instruction or format",
    SkipReason.MEDIA_OR_TOOL_RESULTS: "media, or tool results that the version was not tested on",
    SkipReason.STORED_HISTORY: "the backend stores the conversation",
    SkipReason.PROMPT_ECHO: "asked for the prompt to be returned",
    SkipReason.CONTEXT_WINDOW_EXCEEDED: "no room in the context window",
    SkipReason.RETRIEVAL_UNAVAILABLE: "retrieval failed",
    SkipReason.PREDICTOR_UNAVAILABLE: "the predictor was unavailable",
    SkipReason.NO_PREDICTION: "the predictor had no prediction",
    SkipReason.REJECTED_BY_BACKEND: "the backend rejected the block",
    SkipReason.INTERNAL_ERROR: "an internal error",
}


class TranscriptMessage(NamedTuple):
    role: str
    text: str
    tool_calls: list[str]


class Transcript(NamedTuple):
    earlier: list[TranscriptMessage]
    current: list[TranscriptMessage]
    """The last user message, and the messages after it."""


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M UTC")


def _format_age(timestamp: float) -> str:
    age_seconds = time.time() - timestamp
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if age_seconds >= unit_seconds:
            return f"{age_seconds // unit_seconds:.0f} {unit} ago"
    return "just now"


def _format_code_spans(text: str) -> Markup:
    """Return `text`, escaped, with each span between backticks in a `code` element."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(text))))


def _format_output(output: str) -> str:
    """Return `output`, with tool calls as `name(arguments)` instead of doubly encoded JSON."""
    lines = [
        f"{call.name}({msgspec.json.format(encode_json(call.arguments), indent=0).decode()})"
        for call in parse_tool_calls(output)
    ]
    return "\n".join(lines) if output.startswith("[") and lines else output


def _describe_change(entry: AuditEntryResponse) -> str:
    def format_value(name: str, value: object) -> str:
        if name in ("before", "after"):
            target = f"version {value}" if value else "no block"
            return f"{'from' if name == 'before' else 'to'} {target}"
        text = value if isinstance(value, str) else encode_json(value).decode()
        return f"{name} = {text}"

    details = [
        format_value(name, value)
        for name, value in entry.details.items()
        if name not in ("run", "evaluation")
    ]
    action = entry.action.replace("-", " ").capitalize()
    return f"{action}: {', '.join(details)}" if details else action


def _split_transcript(source: ChatRequest | Sequence[dict[str, Any]]) -> Transcript:
    request = source if isinstance(source, ChatRequest) else ChatRequest.from_messages([*source])
    messages = []
    for message, raw_message in zip(request.messages, request.get_raw_messages(), strict=True):
        fields = msgspec.json.decode(raw_message, type=dict[str, msgspec.Raw])
        call_texts = [
            _format_output(bytes(fields[name]).decode(errors="replace"))
            for name in ("tool_calls", "function_call")
            if name in fields and bytes(fields[name]) not in (b"null", b"[]")
        ]
        messages.append(TranscriptMessage(message.role, message.text, call_texts))
    index = find_last_user_index(messages) or 0
    return Transcript(messages[:index], messages[index:])


TEMPLATE_FILTERS: dict[str, Callable[..., Any]] = {
    "format_percent": lambda fraction: "" if fraction is None else f"{fraction:.0%}",
    "format_points": lambda gain: "" if gain is None else f"{round(gain * 100):+d}",
    "format_number": lambda count: f"{count:,.0f}",
    "format_score": lambda score: f"{score:g}",
    "format_count": format_count,
    "format_time": _format_time,
    "format_age": _format_age,
    "format_code_spans": _format_code_spans,
    "format_output": _format_output,
    "describe_change": _describe_change,
    "describe_skip_reason": lambda reason: _SKIP_REASON_DESCRIPTIONS.get(reason, "not eligible"),
    "split_transcript": _split_transcript,
}
