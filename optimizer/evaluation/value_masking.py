"""Replaces the values of demonstrations with placeholders, which leave a model nothing to leak."""

import json
import re
from collections.abc import Iterable
from typing import Any

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import ToolCall, format_tool_calls, parse_tool_calls
from core.text.entities import extract_entities, extract_numbers
from optimizer.scorers.base import strip_code_fence

# A single digit is not an entity.
_NUMBER_PLACEHOLDER = 1


def mask_block(block: PromptBlock) -> PromptBlock:
    """Return `block` with the names, numbers and JSON values of its fixed demonstrations masked."""
    return block.with_demonstrations(dict.fromkeys(map(_mask_demonstration, block.demonstrations)))


def build_placeholder_demonstrations(outputs: Iterable[str]) -> list[Demonstration]:
    """Return a demonstration for each distinct structure in the JSON `outputs`, without values."""
    rows = []
    for output in outputs:
        placeholders: dict[str, str] = {}
        if masked := _mask_json_output(output, placeholders, keeps_tool_names=False):
            rows.append(Demonstration(" ".join(placeholders.values()) or "…", masked))
    return list({row.output: row for row in rows}.values())


def _mask_demonstration(row: Demonstration) -> Demonstration:
    placeholders: dict[str, str] = {}
    output = _mask_json_output(row.output, placeholders, keeps_tool_names=True)
    numbers = extract_numbers(row.input, row.output)
    for entity in extract_entities(row.input, row.output):
        placeholders.setdefault(entity, "[number]" if entity in numbers else "[name]")
    input_text = _replace_values(row.input, placeholders)
    output = output or _replace_values(row.output, placeholders)
    if (input_text, output) == (row.input, row.output):
        return row
    source = row.source if row.example_id is None else "rewritten"
    return Demonstration(input_text, output, source, row.example_id)


def _mask_json_output(
    output: str, placeholders: dict[str, str], *, keeps_tool_names: bool
) -> str | None:
    """Return `output` masked, or None if it is not JSON. Add each value to `placeholders`."""

    def mask_value(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: mask_value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [mask_value(item, key) for item in value]
        if value is None or isinstance(value, bool) or value == "":
            return value
        masked = f"[{key}]" if isinstance(value, str) else _NUMBER_PLACEHOLDER
        placeholders.setdefault(str(value).casefold(), str(masked))
        return masked

    if calls := parse_tool_calls(output) if keeps_tool_names else []:
        return format_tool_calls([ToolCall(c.name, mask_value(c.arguments, "")) for c in calls])
    if (container := parse_json_container(text := strip_code_fence(output))) is None:
        return None
    separators = None if '": ' in output else (",", ":")
    masked_text = json.dumps(
        mask_value(container, "value"), ensure_ascii=False, separators=separators
    )
    return output.replace(text, masked_text)


def _replace_values(text: str, placeholders: dict[str, str]) -> str:
    if not placeholders:
        return text
    values = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
    return re.sub(
        rf"(?<![^\W\u2e80-\uffff])(?:{values})(?![^\W\u2e80-\uffff])",
        lambda match: placeholders.get(match[0].casefold(), match[0]),
        text,
        flags=re.IGNORECASE,
    )
