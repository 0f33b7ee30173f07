"""Computes a run's result from its snapshot, according to its kind, without the database."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from core.errors import OutOfBudgetError, RunError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.served_version import ServedVersion
from core.protocol.steps import StepType
from core.redactable_text import RedactableText
from core.settings import Settings
from optimizer.dataset.cases import filter_labelled
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.evaluation.run_progress import RunProgress
from optimizer.gate.drift_check import check_drift, trails_empty_block
from optimizer.gate.label_requests import resolve_label_requests
from optimizer.gate.result import Reject, Retain, RunResult, Unfinished
from optimizer.llm.budget import Budget
from optimizer.llm.roles import PRIVATE_DATA, ModelRoles
from optimizer.methods import get_methods
from optimizer.methods.base import Method, MethodParams, SearchContext
from optimizer.runner.pipeline import OptimizationPipeline
from optimizer.runner.run_sources import RunSources
from optimizer.runner.scoring import create_scorer
from optimizer.runner.setup import RunSetup, filter_matching_versions, set_up_run
from optimizer.runner.teacher import Teacher
from store.evaluations import TeacherReport
from store.run_state import RunKind
from store.versions import VersionScope


@dataclass(frozen=True)
class RunOutcome:
    result: RunResult
    scope: VersionScope | None = None
    """What a new version is validated for. None if the run replayed nothing."""
    excluded_ids_by_reason: Mapping[str, Sequence[int]] | None = None
    method: str | None = None
    """The method that made the proposed block."""
    teacher_report: TeacherReport | None = None


async def compute_outcome(
    settings: Settings,
    snapshot: RunSnapshot,
    models: ModelRoles,
    budget: Budget,
    progress: RunProgress,
    sources: RunSources,
    teacher: Teacher | None,
) -> RunOutcome:
    if snapshot.run.kind is RunKind.LABEL_RESOLUTION:
        sources.reference_digest = None
        scorer = create_scorer(settings, snapshot, models, [PRIVATE_DATA])
        return RunOutcome(await resolve_label_requests(snapshot, scorer, budget))
    if not snapshot.task_type.is_scorer_trusted:
        return RunOutcome(RunResult(Reject(), RedactableText(snapshot.task_type.scorer_reason)))
    setup = await set_up_run(
        settings, snapshot, models, budget, progress, sources.erased_completions
    )
    sources.reference_digest = setup.split.reference_digest
    result = await _check_drift(snapshot, setup, budget) or await _run_pipeline(snapshot, setup)
    if models.target.client.cache.was_stale:
        progress.add_note("The model's responses have changed, so the response cache was cleared.")
    if result.recommendation:
        progress.add_recommendation(result.recommendation)
    traffic = snapshot.traffic
    template = structs.replace(
        traffic.require_template(),
        prefix_turn_count=traffic.prefix_turn_count,
        allows_tool_results=_is_validated_on_tool_results(snapshot, setup, result),
    )
    scope = VersionScope(models.target.name, template)
    method = "+".join(filter(None, [snapshot.run.method, progress.finalist_method]))
    report = (
        await teacher.build_report(setup.promotion_gate, result, models, budget)
        if teacher
        else None
    )
    return RunOutcome(result, scope, setup.split.excluded_ids_by_reason, method, report)


def _is_validated_on_tool_results(
    snapshot: RunSnapshot, setup: RunSetup, result: RunResult
) -> bool:
    """A gain on an episode's first steps does not extend a block to the later ones."""
    if not setup.split.has_tool_results:
        return False
    active = snapshot.active_version
    if not result.breakdown or (active and active.allows_tool_results):
        return True
    gains = (
        step.count * (step.score - step.baseline_score)
        for step in result.breakdown.steps
        if step.baseline_score is not None and not step.name.startswith(StepType.BEFORE_TOOLS)
    )
    return sum(gains) > 0


async def _check_drift(snapshot: RunSnapshot, setup: RunSetup, budget: Budget) -> RunResult | None:
    """Check the active version, unless it is pinned, hand-written or for other requests."""
    active = snapshot.active_version
    is_task_model_search = not snapshot.run.model and not snapshot.run.candidate_version
    is_in_use = is_task_model_search and setup.split.training and setup.context.active_block
    if not is_in_use or not active or not active.template or snapshot.task.pinned:
        return None
    predecessors = filter_matching_versions([snapshot.predecessor], setup.split.all_cases)
    alternatives = [*predecessors, ServedVersion(EMPTY_BLOCK)]
    is_only_drift_check = snapshot.run.kind is RunKind.DRIFT_CHECK
    try:
        result = await check_drift(setup.drift_gate, alternatives, budget, "newer")
        if not result and not is_only_drift_check and await _suspects_model_drift(snapshot, setup):
            result = await check_drift(setup.model_drift_gate, alternatives, budget, "older")
    except OutOfBudgetError:
        reason = RedactableText(
            "Too few tokens were left to check the active version. Raise budget_tokens."
        )
        if is_only_drift_check:
            return RunResult(Unfinished(), reason)
        setup.context.progress.add_note(reason)
        return None
    return result


async def _suspects_model_drift(snapshot: RunSnapshot, setup: RunSetup) -> bool:
    """Return whether the active version seems to trail no block on the labels that preceded it."""
    context = setup.context
    context.progress.step = "Comparing the active version with no block"
    is_trailing = await trails_empty_block(
        setup.model_drift_gate, context.evaluator, context.dataset.scorable_cases, context.budget
    )
    # Once requested labels have refuted a rollback, only a changed model reopens the question.
    was_retained = snapshot.drift_window_start > snapshot.task.activated_at
    return is_trailing and (not was_retained or context.models.target.client.cache.was_stale)


async def _run_pipeline(snapshot: RunSnapshot, setup: RunSetup) -> RunResult:
    run, active = snapshot.run, snapshot.active_version
    if run.kind is RunKind.DRIFT_CHECK:
        reason = "The active version was checked, and stays. No search was due."
        return RunResult(Retain(), RedactableText(reason))
    labelled_cases = filter_labelled(setup.split.all_cases)
    pipeline = OptimizationPipeline(setup.context, setup.promotion_gate, labelled_cases)
    if run.candidate_version:
        return await _test_block(pipeline, snapshot.requested_versions[run.candidate_version].block)
    if run.kind is RunKind.REVALIDATION and active and _has_valid_labels(active.block, setup):
        setup.context.progress.add_note(
            "The model or the request template has changed, so the active version was retried."
        )
        return await _test_block(pipeline, active.block)
    if (method := get_methods().get(run.method)) is None:
        raise RunError(
            f"The worker has no method {run.method!r}. Install its package there too. "
            f"Its methods: {', '.join(get_methods())}."
        )
    return await pipeline.run_search(method, method.params_type.model_validate(run.params))


async def _test_block(pipeline: OptimizationPipeline, block: PromptBlock) -> RunResult:
    async def yield_block(
        _context: SearchContext, _params: MethodParams
    ) -> AsyncGenerator[PromptBlock]:
        yield block

    return await pipeline.run_search(Method(yield_block, finalist_count=1), MethodParams())


def _has_valid_labels(block: PromptBlock, setup: RunSetup) -> bool:
    rows = block.stored_demonstrations
    if any(map(setup.context.spec.contains_withheld_name, rows)):
        return False
    return not any(map(setup.validator.get_exclusion_reason, {row.output for row in rows}))
