"""Reports a task's versions, and compares two of them."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from core.prompt.block import PromptBlock
from optimizer.services import previews
from optimizer.services.context import ServiceContext
from optimizer.services.run_reports import (
    OutputChange,
    RunHistory,
    RunSummary,
    load_output_changes,
    load_run_history,
    summarize_runs,
)
from optimizer.services.schemas.evaluations import EvaluationResponse
from optimizer.services.schemas.versions import VersionResponse
from optimizer.services.version_states import VersionSummary, summarize_versions
from store import runs, tasks, versions
from store.evidence import GateEvidence
from store.pagination import PageRequest

_MAX_LISTED_VERSIONS, _MAX_LISTED_EVALUATIONS = 25, 10
# `SequenceMatcher` is quadratic in the number of tokens.
_MAX_DIFFED_TOKENS = 2000
_MIN_LINE_SIMILARITY = 0.5
_TOKEN = re.compile(r"\w+\s*|\W\s*")

Change = Literal["kept", "removed", "added"]


class DiffSegment(NamedTuple):
    change: Change
    text: str


class DiffLine(NamedTuple):
    change: Change | Literal["edited"]
    segments: list[DiffSegment]


@dataclass(frozen=True)
class VersionHistory:
    versions: list[VersionSummary]
    """A page of versions, newest first, and any older ones that are served."""
    next_start: int | None
    active_version: int | None
    evaluations: list[EvaluationResponse]


@dataclass(frozen=True)
class VersionReport:
    version: VersionResponse
    summary: VersionSummary
    active_number: int | None
    messages: list[dict[str, Any]]
    base_number: int | None
    """The version that `diff` starts from, or None if there is none."""
    diff: list[DiffLine]
    runs: list[RunSummary]
    """The runs that created or tested the version, newest first."""
    output_changes: list[OutputChange]
    """Those of the newest of `runs`."""
    contributions: list[float | None]
    """The score that each demonstration added during the search. Empty if it was not measured."""
    run_history: RunHistory


def get_version_history(context: ServiceContext, task_id: str, start: int | None) -> VersionHistory:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        numbers = versions.list_latest_numbers(session, task_id, start, _MAX_LISTED_VERSIONS + 1)
        served = [task.active_version, *versions.get_numbers_by_model(session, task).values()]
        summaries = summarize_versions(session, task, [*numbers[:_MAX_LISTED_VERSIONS], *served])
        evaluations = runs.list_page(
            session, task_id, PageRequest(_MAX_LISTED_EVALUATIONS), of_evaluations=True
        )
        return VersionHistory(
            versions=list(summaries.values()),
            next_start=next(iter(numbers[_MAX_LISTED_VERSIONS:]), None),
            active_version=task.active_version,
            evaluations=list(map(EvaluationResponse.from_run, evaluations.rows)),
        )


def get_version_report(
    context: ServiceContext, task_id: str, number: int, base_number: int | None
) -> VersionReport:
    """Return a version with its diff from `base_number`, by default the version it replaced."""
    messages = previews.get_version_messages(context, task_id, number).messages
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        version = versions.get_version(session, task_id, number)
        base = versions.find_version(
            session, task_id, base_number or version.predecessor_number or number - 1
        )
        version_runs = runs.list_by_versions(session, task_id, [number])
        evidence = next((run.evidence for run in version_runs if run.version == number), None)
        return VersionReport(
            version=VersionResponse.from_version(version, task),
            summary=summarize_versions(session, task, [number])[number],
            active_number=task.active_version,
            messages=messages,
            base_number=base.number if base else None,
            diff=_diff_blocks(base.block, version.block) if base else [],
            runs=summarize_runs(session, task, version_runs),
            output_changes=load_output_changes(session, version_runs[0].id) if version_runs else [],
            contributions=evidence.contributions if isinstance(evidence, GateEvidence) else [],
            run_history=load_run_history(session, task, PageRequest(1)),
        )


def _diff_blocks(old_block: PromptBlock, new_block: PromptBlock) -> list[DiffLine]:
    old_lines, new_lines = old_block.describe(), new_block.describe()
    matcher = SequenceMatcher(None, old_lines, new_lines)
    diff: list[DiffLine] = []
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for old, new in zip_longest(old_lines[old_start:old_end], new_lines[new_start:new_end]):
            diff += _diff_line(old or "", new or "")
    return diff


def _diff_line(old_line: str, new_line: str) -> list[DiffLine]:
    """Return one line with its changed words marked or, if little is shared, both lines."""
    if old_line == new_line:
        return [DiffLine("kept", [DiffSegment("kept", old_line)])]
    old_tokens, new_tokens = _TOKEN.findall(old_line), _TOKEN.findall(new_line)
    is_short = max(len(old_tokens), len(new_tokens)) <= _MAX_DIFFED_TOKENS
    matcher = SequenceMatcher(None, old_tokens, new_tokens)
    if not is_short or matcher.ratio() < _MIN_LINE_SIMILARITY:
        lines = [DiffSegment("removed", old_line), DiffSegment("added", new_line)]
        return [DiffLine(line.change, [line]) for line in lines if line.text]
    segments = []
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        old_text = "".join(old_tokens[old_start:old_end])
        if operation == "equal":
            segments.append(DiffSegment("kept", old_text))
        else:
            new_text = "".join(new_tokens[new_start:new_end])
            segments += [DiffSegment("removed", old_text), DiffSegment("added", new_text)]
    return [DiffLine("edited", [segment for segment in segments if segment.text])]
