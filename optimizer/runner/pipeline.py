"""The stages of one search, which share a budget: baseline, method, finalist selection, gate."""

import math
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from core.errors import OutOfBudgetError, RunError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.redactable_text import RedactableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.attribution import estimate_contributions
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.evaluation.block_constraints import Violation
from optimizer.evaluation.racing import FIRST_RUNG_SIZE, iter_rungs
from optimizer.gate.promotion_gate import PromotionGate
from optimizer.gate.regression_checks import PairedResult, find_entity_leakage
from optimizer.gate.result import AwaitABTest, Reject, RunResult, Unfinished, reject_underpowered
from optimizer.llm.budget import Budget, Cost
from optimizer.llm.rate_limiter import BUSY_BACKEND_MESSAGE
from optimizer.methods.base import Method, MethodParams, NoCandidateError, SearchContext
from optimizer.runner.finalist_selection import FinalistSelector
from optimizer.stats.paired_test import PairedComparison

_BASELINE_FRACTION = 0.15
_MAX_RACE_FRACTION = 0.2
_MAX_GATE_FRACTION = 0.45
_GATE_COST_MARGIN = 1.25
# A shortage of time reduces the gate's sample neither below this count nor below this multiple of
# the size that the training gain needs. That gain is optimistic, since it selected the finalist.
_MIN_GATE_CASES = 100
_GATE_SIZE_MARGIN = 2
_UNRESPONSIVE_TIME_FRACTION = 0.1
_MAX_ATTRIBUTION_BLOCKS = 200
_NO_BLOCK_SERVED = "Most requests would get no block. "
_SMALLEST_BLOCK = EMPTY_BLOCK.with_instruction(".")
_RAISE_LIMITS = "Raise budget_tokens or time_limit_seconds."


@dataclass(frozen=True)
class _SearchOutcome:
    candidates: Sequence[PromptBlock]
    """The method's best first."""
    violations: set[Violation]
    is_complete: bool


class OptimizationPipeline:
    def __init__(
        self, context: SearchContext, gate: PromotionGate, all_cases: Sequence[EvaluationCase]
    ) -> None:
        """The finalist is fitted on `all_cases`, which include the held-out half."""
        self._context, self._gate, self._all_cases = context, gate, all_cases
        self._evaluator, self._progress = context.evaluator, context.progress
        self._cases, self._budget = context.dataset.comparison_cases, context.budget
        self._initial_budget = context.budget.remaining

    async def run_search(self, method: Method, params: MethodParams) -> RunResult:
        try:
            return await self._run_stages(method, params)
        except NoCandidateError as error:
            return _build_rejection(str(error))

    async def _run_stages(self, method: Method, params: MethodParams) -> RunResult:
        context, test, held_out_count = (
            self._context,
            self._gate.test,
            self._gate.conversation_count,
        )
        if not context.dataset.scorable_cases or not test.can_detect(1, held_out_count):
            return _build_rejection(
                f"{len(self._cases)} training and {held_out_count} held-out labels cannot "
                f"show any gain. That takes at least {test.min_wins} held-out labels."
            )
        if method.check_requirements:
            with suppress(OutOfBudgetError):
                await method.check_requirements(context)

        baseline_budget = self._budget.allocate(_BASELINE_FRACTION)
        baseline = await self._score_baseline(baseline_budget)
        if not baseline.scores and len(baseline.results) == len(self._cases):
            return _build_rejection(
                "What is served could be scored on no training label. If it quotes them or was "
                "fitted on them, add others."
            )
        if not baseline.scores:
            return self._end_out_of_budget("one example was scored")
        if len(baseline.scores) >= len(self._cases) / 2 and baseline.mean_score == 1:
            return _build_rejection("What is served gets every training label right.", 1)

        if error := await self._find_room_error(list(baseline.scores)[:FIRST_RUNG_SIZE]):
            return RunResult(Reject(), RedactableText(_NO_BLOCK_SERVED, error), baseline.mean_score)
        outputs_without_block = self._evaluator.get_cached(EMPTY_BLOCK, self._cases).outputs
        context = replace(context, objective=context.objective.with_baseline(outputs_without_block))
        unused_baseline_budget = baseline_budget.remaining.at_least(Cost())
        selection_budget = self._budget.reserve(self._estimate_gate_reserve)
        # The reserve is recomputed for every call, so it must not iterate over the cases.
        unscored_count = len(self._cases) - len(baseline.scores)
        search_budget = selection_budget.reserve(
            lambda: self._estimate_selection_reserve(method, unscored_count, unused_baseline_budget)
        )
        outcome = await _collect_candidates(replace(context, budget=search_budget), method, params)
        if not outcome.candidates:
            return self._reject_without_candidates(outcome, baseline.mean_score)
        selector = FinalistSelector(context, self._gate, selection_budget)
        count = method.finalist_count
        finalist = await selector.select_finalist(
            outcome.candidates[:count], outcome.candidates[count:]
        )
        self._progress.record_finalist(finalist)
        if finalist.demonstrations and not self._gate.sizer.is_cached(finalist):
            self._progress.add_note(
                "Requests differ before the position of the block, so it will miss the backend's "
                "prefix cache. Move what varies from the system prompt into the user's message."
            )
        return await self._decide_finalist(selector, finalist, outcome.is_complete)

    async def _score_baseline(self, budget: Budget) -> EvaluationBatch:
        """Score the baseline until it makes an error. Only a close finalist needs the rest."""
        self._progress.step = "Scoring what is served now"
        for rung in iter_rungs(self._cases, 2 * FIRST_RUNG_SIZE):
            batch = await self._evaluator.evaluate_partially(self._gate.baseline, rung, budget)
            if len(batch.results) < len(rung) or min(batch.scores.values(), default=1) < 1:
                break
        batch.raise_if_all_rejected()
        return batch

    async def _find_room_error(self, cases: Sequence[EvaluationCase]) -> RedactableText | None:
        """Return why none of `cases` has room for any block, so that a search is pointless."""
        for case in cases:
            if (await self._context.renderer.build_request(_SMALLEST_BLOCK, case)).body:
                return None
        return (
            await self._evaluator.evaluate_partially(_SMALLEST_BLOCK, cases, self._budget)
        ).block_error

    async def _decide_finalist(
        self, selector: FinalistSelector, finalist: PromptBlock, is_search_complete: bool
    ) -> RunResult:
        training = selector.get_training_evaluation(finalist)
        if (comparison := training.candidate.compare_by_conversation(training.baseline)) is None:
            return self._end_out_of_budget("a block was scored")
        scores = comparison.baseline_score, comparison.score
        if (error := training.candidate.block_error) and comparison.mean_gain <= 0:
            return RunResult(Reject(), RedactableText(_NO_BLOCK_SERVED, error), *scores)
        if self._context.dataset.has_only_feedback_scores:
            return await self._propose_ab_test(
                finalist, selector.get_paired_results(finalist), comparison
            )
        if comparison.mean_gain <= 0:
            suffix = "" if is_search_complete else f" The search was cut short. {_RAISE_LIMITS}"
            return _build_rejection(
                f"No block led what is served on the training half.{suffix}", *scores
            )
        if not selector.can_detect(comparison.mean_gain, comparison):
            return reject_underpowered(self._gate.test, comparison, self._gate.conversation_count)
        return await self._test_finalist(finalist, comparison)

    async def _propose_ab_test(
        self, finalist: PromptBlock, results: Sequence[PairedResult], comparison: PairedComparison
    ) -> RunResult:
        """Offline, no block can beat outputs that are their own references."""
        scores = comparison.baseline_score, comparison.score
        rejection = _build_rejection("No block was worth a live trial.", *scores)
        # With a graded scorer, any block scores lower on the outputs that users approved.
        is_worse = comparison.step_size == 1 and comparison.confidence_interval[1] < 0
        if is_worse or _is_same_configuration(finalist, self._context.active_block):
            return rejection
        if leakage := find_entity_leakage(results):
            return rejection.with_decision(Reject(), " With the best, ", leakage, ".")
        reason = RedactableText("The task has only scores, which cannot prove a block offline.")
        return RunResult(AwaitABTest(await self._fit_on_all_labels(finalist)), reason, *scores)

    async def _test_finalist(self, finalist: PromptBlock, training: PairedComparison) -> RunResult:
        context, held_out_count = self._context, self._gate.conversation_count
        contributions = self._estimate_contributions(finalist)
        finalist = await self._fit_on_all_labels(finalist)
        if (gate := await self._plan_gate(finalist, training)) is None:
            return _end_without_tokens("for a test that could show the finalist's gain", training)
        self._progress.step = f"Testing the finalist on {gate.conversation_count} held-out labels"
        try:
            if (measurement := await gate.measure_candidate(finalist, self._budget)) is None:
                raise RunError("No held-out label could be scored with both blocks.")
            result = await gate.decide_promotion(
                measurement,
                contributions,
                context.dataset.training,
                context.spec.is_classification,
                self._budget,
            )
        except OutOfBudgetError:
            return _end_without_tokens("to finish the test, so it decided nothing", training)
        if (scored_count := len(measurement.comparison.gains)) < held_out_count:
            self._progress.add_note(
                f"{scored_count} of {held_out_count} held-out labels were scored."
            )
        if result.recommendation and scored_count < held_out_count / 2:
            return replace(result.with_decision(Reject(), f" {_RAISE_LIMITS}"), recommendation=None)
        return result

    async def _fit_on_all_labels(self, block: PromptBlock) -> PromptBlock:
        if block.dynamic_components:
            self._progress.step = "Fitting the finalist on all labels"
        return await self._context.fitter.refit_block(block, self._all_cases)

    async def _plan_gate(
        self, finalist: PromptBlock, training: PairedComparison
    ) -> PromotionGate | None:
        """Return the gate with its sample fixed, or None if too few tokens remain for a test."""
        full_gate, remaining = self._gate, self._budget.remaining
        required_count = full_gate.test.estimate_sample_size(training)
        cases_per_conversation = len(full_gate.cases) / full_gate.conversation_count
        min_count = max(_MIN_GATE_CASES, _GATE_SIZE_MARGIN * required_count)
        gate = await full_gate.plan_sample(
            [finalist],
            remaining - await full_gate.estimate_replay_reserve(finalist, remaining),
            math.ceil(min_count * cases_per_conversation),
        )
        count = gate.conversation_count
        # Half of `required_count` gives a power of about 50%.
        has_power = count >= min(required_count / 2, full_gate.conversation_count)
        can_detect = gate.test.can_detect(training.mean_gain, count, training.step_size)
        return gate if has_power and can_detect else None

    def _estimate_contributions(self, finalist: PromptBlock) -> list[float | None]:
        """Return a value for each fixed demonstration, or None if every scored block had it."""
        scores = {
            block: block_scores
            for block in self._evaluator.evaluated_blocks
            if block.demonstrations
            and not block.dynamic_components
            and (block_scores := self._evaluator.get_cached(block, self._cases).scores)
        }
        values = estimate_contributions(dict(list(scores.items())[-_MAX_ATTRIBUTION_BLOCKS:]))
        varied = {row for row in values if any(row not in block.demonstrations for block in scores)}
        # Adding 0.0 turns -0.0 into 0.0.
        return [
            round(values[row], 3) + 0.0 if row in varied else None
            for row in finalist.demonstrations
        ]

    def _estimate_selection_reserve(
        self, method: Method, unscored_count: int, max_baseline_cost: Cost
    ) -> Cost:
        estimate_cost = self._context.cost_model.estimate_cost
        reserve = estimate_cost(0, unscored_count, self._gate.baseline_block).at_most(
            max_baseline_cost
        )
        if (count := method.finalist_count) > 1:
            race_cost = estimate_cost(count, count * len(self._cases) / 2)
            reserve += race_cost.at_most(self._initial_budget * _MAX_RACE_FRACTION)
        return reserve

    def _estimate_gate_reserve(self) -> Cost:
        if self._context.dataset.has_only_feedback_scores:
            return Cost()
        cost = self._gate.estimate_cost() * _GATE_COST_MARGIN
        return cost.at_most(self._initial_budget * _MAX_GATE_FRACTION)

    def _reject_without_candidates(
        self, outcome: _SearchOutcome, baseline_score: float
    ) -> RunResult:
        if Violation.TOO_LARGE in outcome.violations:
            return _build_rejection(
                "No block fitted the task's max_block_tokens. Raise it.", baseline_score
            )
        if outcome.is_complete and Violation.ROLLED_BACK in outcome.violations:
            return _build_rejection(
                "The search found only a block that was rolled back.", baseline_score
            )
        return self._end_out_of_budget("a block was written")

    def _end_out_of_budget(self, step: str) -> RunResult:
        """Return `Unfinished`, or raise `RunError` if the backend is why the budget ended."""
        # Reading the examples may have left little or nothing of the limit for the pipeline.
        time_limit = max(self._initial_budget.seconds, self._budget.meter.used.seconds)
        backend = self._context.models.target.client
        backend.raise_if_unresponsive(time_limit * _UNRESPONSIVE_TIME_FRACTION)
        meter = self._budget.meter
        if meter.waited_seconds > (time_limit if meter.call_count else 0):
            raise RunError(BUSY_BACKEND_MESSAGE)
        reason = f"The budget or the time limit ended before {step}. {_RAISE_LIMITS}"
        return RunResult(Unfinished(), RedactableText(reason))


async def _collect_candidates(
    context: SearchContext, method: Method, params: MethodParams
) -> _SearchOutcome:
    """Run `method` until it ends or uses up the budget of `context`."""
    candidates, violations, is_complete = list[PromptBlock](), set(), True
    has_steps = context.dataset.has_tool_results
    try:
        async with aclosing(method.search(context, params)) as blocks:
            async for candidate in blocks:
                # An episode's first step must get the same prefix as its later steps.
                is_inlined = has_steps and candidate.layout == "turns"
                block = replace(candidate, layout="inline") if is_inlined else candidate
                if violation := await context.constraints.find_violation(block):
                    violations.add(violation)
                else:
                    candidates.insert(0, block)
    except OutOfBudgetError:
        is_complete = False
        context.progress.add_note("The search was stopped early, to leave enough for the gate.")
    return _SearchOutcome(list(dict.fromkeys(candidates)), violations, is_complete)


def _is_same_configuration(block: PromptBlock, other: PromptBlock) -> bool:
    """Return whether the blocks are equal, or differ at most in what refits keep up to date."""
    return (block.layout, block.static_fragments) == (
        other.layout,
        other.static_fragments,
    ) and list(map(type, block.components)) == list(map(type, other.components))


def _end_without_tokens(purpose: str, training: PairedComparison) -> RunResult:
    reason = RedactableText(f"Too few tokens were left {purpose}. Raise budget_tokens.")
    return RunResult(Unfinished(), reason, training.baseline_score, training.score)


def _build_rejection(
    reason: str, baseline_score: float | None = None, score: float | None = None
) -> RunResult:
    return RunResult(Reject(), RedactableText(reason), baseline_score, score)
