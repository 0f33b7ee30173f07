"""Validation of a demonstration's output against the request's JSON schema or tool definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from core.prompt.request_template import RequestTemplate
from core.protocol.json_codec import DECODE_ERRORS
from core.protocol.tool_calls import parse_tool_calls
from core.text.normalization import normalize_text

Schema = Mapping[str, Any]


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _ToolDefinition(msgspec.Struct):
    function: Tool | None = None


class _JsonSchema(msgspec.Struct):
    schema: dict[str, Any] = {}


class _ResponseFormat(msgspec.Struct):
    type: str = "text"
    json_schema: _JsonSchema | None = None


class _StructuredOutputs(msgspec.Struct):
    choice: list[str] | None = None
    json: dict[str, Any] | None = None


@dataclass(frozen=True)
class OutputFormat:
    schema: Schema | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    choices: tuple[str, ...] = ()
    """If there are any, the backend can output nothing else."""

    @classmethod
    def from_template(cls, template: RequestTemplate) -> Self:
        response_format = _decode_or_default(
            template.fields.get("response_format", ""), _ResponseFormat, _ResponseFormat()
        )
        schema = response_format.json_schema.schema if response_format.json_schema else None
        definitions = _decode_or_default(
            template.fields.get("tools", ""), list[_ToolDefinition], []
        )
        tools = {tool.function.name: tool.function for tool in definitions if tool.function}
        schema = {"type": "object"} if response_format.type == "json_object" else schema
        constraints = _decode_or_default(
            template.fields.get("structured_outputs", ""), _StructuredOutputs, _StructuredOutputs()
        )
        return cls(constraints.json or schema, tools, tuple(constraints.choice or ()))

    def is_valid(self, output: str) -> bool:
        """Return whether `output` is valid tool calls, matches `schema`, or is non-empty text."""
        if calls := parse_tool_calls(output) if self.tools else []:
            return all(
                call.name in self.tools
                and matches_schema(call.arguments, self.tools[call.name].parameters)
                for call in calls
            )
        if self.choices:
            return normalize_text(output) in map(normalize_text, self.choices)
        return bool(output) if self.schema is None else is_json_matching_schema(output, self.schema)


def is_json_matching_schema(text: str, schema: Schema) -> bool:
    try:
        return matches_schema(msgspec.json.decode(text), schema)
    except DECODE_ERRORS:
        return False


def matches_schema(value: Any, schema: Schema | None) -> bool:
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        # An explicit empty registry prevents a $ref in the caller's schema from fetching a URL.
        return bool(validator_for(schema or {})(schema or {}, registry=Registry()).is_valid(value))
    except Exception:
        # The schema comes from the caller, and an invalid schema can raise any exception.
        return False


def _decode_or_default(text: str, value_type: Any, default: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=value_type)
    except DECODE_ERRORS:
        return default
