"""The request template: the part of a request that the application, not the user, wrote."""

import msgspec

from core.protocol.chat_request import ChatRequest
from core.protocol.json_codec import JSON_NULL, encode_raw
from core.text.patterns import Pattern, matches_pattern

TEMPLATE_FIELDS = ("tools", "response_format", "structured_outputs")
# vLLM's older fields, and those of SGLang and llama.cpp, count as `structured_outputs`.
_CONSTRAINT_FIELDS = {
    **{f"guided_{name}": name for name in ("choice", "json", "regex", "grammar")},
    **{"json_schema": "json", "regex": "regex", "grammar": "grammar", "ebnf": "grammar"},
}


def format_field(request: ChatRequest, name: str) -> str:
    """Return the field `name` as JSON without whitespace. An empty list counts as null."""
    fields = request.fields
    value = fields.get(name)
    if value is None and name == "structured_outputs" and _CONSTRAINT_FIELDS.keys() & fields:
        pairs = ((key, fields.get(field, JSON_NULL)) for field, key in _CONSTRAINT_FIELDS.items())
        value = encode_raw({key: raw for key, raw in pairs if raw != JSON_NULL} or None)
    if value is None:
        return "null"
    compact = msgspec.json.format(value, indent=-1)
    return "null" if compact == b"[]" else compact.decode(errors="replace")


class RequestTemplate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    system_pattern: Pattern = msgspec.field(name="system")
    user_pattern: Pattern = msgspec.field(name="template")
    """The text around the user's input in the last user message."""
    fields: dict[str, str] = msgspec.field(name="fields")
    """Those of `TEMPLATE_FIELDS` that do not vary, as `format_field` returns them."""
    prefix_turn_count: int = msgspec.field(name="opening", default=0)
    """How many user messages start every conversation, such as the application's own examples."""
    allows_tool_results: bool = msgspec.field(name="tool_results", default=False)
    """Whether the version was validated on requests whose history has a tool result."""

    def matches_request(self, request: ChatRequest) -> bool:
        return (
            matches_pattern(self.system_pattern, request.system_text)
            and matches_pattern(self.user_pattern, request.input)
            and all(format_field(request, name) == text for name, text in self.fields.items())
        )
