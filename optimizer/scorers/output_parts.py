"""Splits an output into the classes and the fields that its task's scorer reads."""

from core.protocol.tool_calls import parse_tool_calls
from optimizer.scorers.base import Scorer
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.json_fields import JsonLeaf, parse_fields
from optimizer.scorers.lists import split_items
from optimizer.scorers.verdict import extract_verdicts, split_verdict

NO_TOOL_CALL = "(no tool call)"


def list_classes(text: str, scorer: Scorer, has_classes: bool) -> list[str]:
    """`has_classes` makes a whole output a class, unless the scorer reads only a part of it."""
    label_format = scorer.label_format
    text = label_format.extract_content(text) if label_format.allows_code_fence else text
    if scorer.name == "tool-call":
        return [call.name for call in parse_tool_calls(text)] or [NO_TOOL_CALL]
    if scorer.name == "verdict":
        verdicts = extract_verdicts(text, label_format.verdict_patterns)
        if label_format.has_verdict_sets:
            return [item for verdict in verdicts for item in split_verdict(verdict)]
        return verdicts
    if scorer.name == "set" or (
        scorer.name == "json-fields" and label_format.list_format.is_json_array
    ):
        return split_items(text, label_format.list_format) or []
    return [canonicalize_output(text)] if has_classes else []


def parse_scored_fields(text: str, scorer: Scorer) -> dict[str, set[JsonLeaf]] | None:
    """Return the fields of a JSON output or of tool calls, apart from any rationale."""
    if (fields := parse_fields(text)) is None:
        return None
    rationale_paths = scorer.label_format.json_format.rationale_paths
    rationale_names = {".".join(filter(None, path)) for path in rationale_paths}
    return {name: leaves for name, leaves in fields.items() if name not in rationale_names}
