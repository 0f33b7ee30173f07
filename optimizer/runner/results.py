"""Saves a run's outcome, and applies its decision."""

from collections.abc import Sequence
from typing import assert_never

from msgspec import structs
from sqlmodel import Session

from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.redactable_text import RedactableText
from core.text.normalization import compute_fingerprint
from optimizer.gate.result import (
    AcceptProposal,
    AwaitABTest,
    AwaitLabels,
    Decision,
    OutputPair,
    Promote,
    Reject,
    Retain,
    Rollback,
    RunResult,
    Unfinished,
)
from optimizer.lifecycle.proposals import accept_proposal, open_ab_test
from optimizer.lifecycle.provenance import build_provenance
from optimizer.lifecycle.revocation import get_component_sizes, has_stale_fit, is_mostly_intact
from optimizer.lifecycle.runs import close_pending_proposal, mark_run_due, transition_run
from optimizer.runner.dispatch import RunOutcome
from optimizer.runner.run_sources import RunSources
from store import examples, response_cache, runs, tasks, versions
from store.evaluations import Evaluation
from store.run_state import RunKind, RunState
from store.tables import Completion, Example, LabelRequest, OutputDiff, Run, Task

_MAX_OUTPUT_DIFFS = 50
# A retry gets further than the run before it, through the response cache, but may never finish.
_MAX_SEARCHES_WITHOUT_NEW_LABELS = 3
_SUPERSEDED = "Superseded by a later run."


def save_outcome(
    session: Session,
    run: Run,
    baseline_version: int | None,
    outcome: RunOutcome,
    sources: RunSources,
) -> None:
    """`baseline_version` is the version that was active in the run's snapshot."""
    task, result = tasks.get_task(session, run.task_id), outcome.result
    if run.kind is not RunKind.LABEL_RESOLUTION:
        run.baseline_version = baseline_version
    run.baseline_score, run.score, run.evidence = (
        result.baseline_score,
        result.score,
        result.evidence,
    )
    if outcome.excluded_ids_by_reason is not None:
        examples.set_exclusion_reasons(session, task.id, outcome.excluded_ids_by_reason)
    if breakdown := result.breakdown:
        run.breakdown = breakdown.without_examples(sources.find_changed_ids(session, task))
    run.teacher_report = outcome.teacher_report
    _save_output_diffs(session, run, result)
    _apply_decision(session, task, run, outcome, sources)


def _apply_decision(
    session: Session, task: Task, run: Run, outcome: RunOutcome, sources: RunSources
) -> None:
    result = outcome.result
    decision = result.decision
    served_number = versions.get_served_number(session, task, run.model)
    if served_number != run.baseline_version and _needs_current_baseline(run, decision):
        reason = "The active version changed during the run, so its comparison is out of date."
        transition_run(session, run, RunState.CANCELLED, reason)
        mark_run_due(task)
        return
    match decision.proposal if isinstance(decision, AwaitLabels) else decision:
        case Reject():
            transition_run(session, run, RunState.REJECTED, result.reason)
            return
        case Unfinished():
            transition_run(session, run, RunState.REJECTED, result.reason)
            if _can_retry_help(session, run):
                mark_run_due(task)
            return
        case Retain():
            transition_run(session, run, RunState.RETAINED, result.reason)
            return
        case Promote(block) | AwaitABTest(block):
            _add_version(session, task, run, block, outcome, sources)
        case Rollback(target_version):
            run.rollback_of_version, run.version = run.baseline_version, target_version
            # New weights under the same model name may be the cause of the drift.
            response_cache.delete_by_task(session, task.id)
        case AcceptProposal():
            pass
        case unexpected:
            assert_never(unexpected)
    _advance_proposal(session, task, run, result)


def _needs_current_baseline(run: Run, decision: Decision) -> bool:
    """Return whether `decision` is void against another baseline, even as a proposal."""
    if isinstance(decision, AcceptProposal):
        return run.rollback_of_version is not None
    return isinstance(decision, Rollback | AwaitLabels | AwaitABTest)


def _can_retry_help(session: Session, run: Run) -> bool:
    has_made_calls = run.kind is not RunKind.DRIFT_CHECK and run.usage.get("calls", 0) > 0
    search_count = runs.count_searches(session, run.task_id, run.label_changes)
    return has_made_calls and search_count < _MAX_SEARCHES_WITHOUT_NEW_LABELS


def _advance_proposal(session: Session, task: Task, run: Run, result: RunResult) -> None:
    """Activate the version that `run` has stored, or move the run to the state that it awaits."""
    if not _is_servable(session, run):
        reason = "An example that the block quotes was unshared or corrected during the run."
        transition_run(session, run, RunState.CANCELLED, reason)
        mark_run_due(task)
    elif versions.get_served_number(session, task, run.model) != run.baseline_version:
        suffix = " But the active version changed in the meantime."
        transition_run(session, run, RunState.PROPOSED, RedactableText(result.reason, suffix))
        if task.active_version != run.version:
            mark_run_due(task)
    elif isinstance(result.decision, AwaitLabels):
        close_pending_proposal(session, task.id, _SUPERSEDED)
        _save_label_requests(session, run, result.decision.requests)
        transition_run(session, run, RunState.AWAITING_LABELS, result.reason)
    elif isinstance(result.decision, AwaitABTest):
        close_pending_proposal(session, task.id, _SUPERSEDED)
        open_ab_test(session, task, run, result.reason)
    else:
        accept_proposal(session, task, run, result.reason)


def _add_version(
    session: Session,
    task: Task,
    run: Run,
    block: PromptBlock,
    outcome: RunOutcome,
    sources: RunSources,
) -> None:
    """Store `block` without the examples that have become unusable, unless too many have."""
    scope = outcome.scope
    assert scope is not None
    reduced = block.erase(sources.find_erased_data(session, task))
    original_sizes = get_component_sizes(block)
    if is_mostly_intact(block, reduced, original_sizes):
        parent = versions.find_version(session, task.id, run.baseline_version)
        provenance = build_provenance(session, task, reduced, scope.template, parent)
        version = versions.add_version(session, task.id, reduced, scope)
        version.provenance = structs.replace(provenance, original_sizes=original_sizes)
        is_revalidation = parent and parent.method and run.kind is RunKind.REVALIDATION
        source = (
            parent
            if is_revalidation
            else versions.find_version(session, task.id, run.candidate_version)
        )
        version.method = source.method if source else outcome.method
        if reduced.get_component(Predictor) or reduced.get_component(Retrieval):
            version.fitted_label_changes = run.label_changes
        version.needs_refit = has_stale_fit(block, reduced)
        run.version = version.number


def _is_servable(session: Session, run: Run) -> bool:
    if run.version is None:
        return run.rollback_of_version is not None
    return versions.find_servable_id(session, run.task_id, run.version) is not None


def _save_output_diffs(session: Session, run: Run, result: RunResult) -> None:
    if (evidence := result.evidence) is None:
        return
    pairs = {pair.case.example_id: pair for pair in result.changed_outputs}
    for example_ids, is_improvement in (
        (evidence.improved_example_ids, True),
        (evidence.regressed_example_ids, False),
    ):
        for example_id in example_ids[:_MAX_OUTPUT_DIFFS]:
            if (pair := pairs.get(example_id)) and session.get(Example, example_id):
                diff = OutputDiff(
                    run_id=run.id,
                    example_id=example_id,
                    before=pair.baseline_output,
                    after=pair.candidate_output,
                    is_improved=is_improvement,
                )
                session.add(diff)


def _save_label_requests(session: Session, run: Run, pairs: Sequence[OutputPair]) -> None:
    for pair in pairs:
        request, completion_id = pair.case.request, pair.case.completion_id
        if completion_id and session.get(Completion, completion_id):
            row = LabelRequest(
                run_id=run.id,
                completion_id=completion_id,
                input_fingerprint=None
                if request.has_history
                else compute_fingerprint(request.input),
                before=pair.baseline_output,
                after=pair.candidate_output,
            )
            session.add(row)


def save_evaluation(
    session: Session, run: Run, evaluation: Evaluation, sources: RunSources
) -> None:
    changed_ids = sources.find_changed_ids(session, tasks.get_task(session, run.task_id))
    run.evaluation = evaluation.without_examples(changed_ids)
    transition_run(session, run, RunState.COMPLETED, "Every version was scored on every model.")
