"""The tool-call scorer: F1 over the arguments of calls to the same tools, in any order."""

from typing import Any

from core.protocol.json_codec import encode_json, parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from optimizer.scorers.base import ScorerInput
from optimizer.scorers.json_fields import compute_leaf_f1, iter_json_leaves


def score_tool_calls(scorer_input: ScorerInput) -> float:
    actual_calls = _list_calls(scorer_input.output)
    # If the reference has no call, any text is correct, except an empty output or a malformed call.
    if not actual_calls and (
        not scorer_input.output.strip() or _resembles_tool_call(scorer_input.output)
    ):
        return 0
    return max(
        compute_leaf_f1(actual_calls, _list_reference_calls(reference))
        for reference in scorer_input.references
    )


def _list_calls(output: str) -> list[dict[str, Any]]:
    """Return each call's arguments under its name. A call without any counts as one value."""
    return [
        {call.name: call.arguments if any(iter_json_leaves(call.arguments)) else True}
        for call in parse_tool_calls(output)
    ]


def _list_reference_calls(reference: str) -> list[dict[str, Any]]:
    """Only in a reference is a lone `name` key surely a call."""
    value = parse_json_container(reference)
    if isinstance(value, dict) and value.keys() == {"name"}:
        reference = encode_json(value | {"arguments": {}}).decode()
    return _list_calls(reference)


def _resembles_tool_call(output: str) -> bool:
    return '"name"' in output and ('"arguments"' in output or '"parameters"' in output)
