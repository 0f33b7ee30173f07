"""Scores blocks on cases by replaying them on the backend, each pair at most once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from core.demonstration import Demonstration
from core.errors import OutOfBudgetError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.served_version import ServedVersion
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse, strip_thinking
from core.protocol.tool_calls import parse_tool_calls
from core.redactable_text import RedactableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import CaseResult, EvaluationBatch
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.evaluation.copied_replies import is_copied_reply
from optimizer.evaluation.cost_model import CostModel, CostSplitter
from optimizer.evaluation.erased_completions import ErasedCompletions
from optimizer.llm.budget import Budget, Cost
from optimizer.llm.client import LLMClient
from optimizer.llm.transport import RequestRejection
from optimizer.scorers.base import Scorer, ScorerInput
from optimizer.scorers.reasons import explain_score

BlockOrVersion = PromptBlock | ServedVersion
"""What is evaluated. A version's block is added only to the cases that are eligible for it."""


class Evaluator:
    def __init__(
        self,
        backend: LLMClient,
        renderer: CaseRenderer,
        scorer: Scorer,
        cost_model: CostModel,
        erased_completions: ErasedCompletions,
        *,
        use_response_cache: bool,
    ) -> None:
        self._backend, self._renderer, self._scorer = backend, renderer, scorer
        self._cost_model, self._use_response_cache = cost_model, use_response_cache
        self._erased_completions = erased_completions
        self._cost_splitter = CostSplitter()
        self._results: dict[PromptBlock, dict[EvaluationCase, CaseResult]] = {}

    async def evaluate(
        self, subject: BlockOrVersion, cases: Sequence[EvaluationCase], budget: Budget
    ) -> EvaluationBatch:
        """Return the results for all of `cases`, or raise `OutOfBudgetError`."""
        for block, block_cases in _assign_blocks(subject, cases).items():
            await self._evaluate_block(block, block_cases, budget)
        return self.get_cached(subject, cases)

    async def evaluate_partially(
        self, subject: BlockOrVersion, cases: Sequence[EvaluationCase], budget: Budget
    ) -> EvaluationBatch:
        """Return the results for as many of `cases` as `budget` allows."""
        with suppress(OutOfBudgetError):
            await self.evaluate(subject, cases, budget)
        return self.get_cached(subject, cases)

    async def evaluate_mean(
        self, block: PromptBlock, cases: Sequence[EvaluationCase], budget: Budget
    ) -> float:
        batch = await self.evaluate(block, cases, budget)
        batch.raise_if_all_rejected()
        return batch.mean_score

    async def explain_score(self, scorer_input: ScorerInput, budget: Budget) -> str:
        """Return why the output for a labelled case scored below 1."""
        return await explain_score(self._scorer, scorer_input, budget)

    def get_block_limit(self, case_count: int) -> int:
        """Return how many blocks to evaluate at once on `case_count` cases."""
        return self._backend.get_block_limit(case_count)

    def get_cached(
        self, subject: BlockOrVersion, cases: Sequence[EvaluationCase]
    ) -> EvaluationBatch:
        """Return the results for those of `cases` that this evaluator has already evaluated."""
        results: dict[EvaluationCase, CaseResult] = {}
        for block, block_cases in _assign_blocks(subject, cases).items():
            cached = self._results.get(block, {})
            results |= {case: cached[case] for case in block_cases if case in cached}
        return EvaluationBatch(results)

    @property
    def evaluated_blocks(self) -> list[PromptBlock]:
        return list(self._results)

    async def _evaluate_block(
        self, block: PromptBlock, cases: Sequence[EvaluationCase], budget: Budget
    ) -> None:
        cached = self._results.get(block, {})
        pending = [case for case in cases if case not in cached]
        if not pending:
            return
        splitter, warm_up_seconds = self._cost_splitter, None

        def get_totals() -> tuple[Cost, int]:
            return budget.meter.used_with_throttling, self._backend.uncached_call_count

        def record_warm_up() -> None:
            nonlocal warm_up_seconds
            splitter.update_totals(*get_totals())
            warm_up_seconds = used.cost.seconds

        used = splitter.start_evaluation(*get_totals())
        try:
            await self._backend.map_concurrently(
                lambda case: self._get_result(block, case, budget),
                pending,
                record_warm_up,
                is_warm=bool(cached),
            )
        finally:
            splitter.end_evaluation(used, *get_totals())
            # A judge's call counts as part of the cost of the case's call.
            call_count = min(used.call_count, len(pending))
            self._cost_model.record_evaluation(block, used.cost, call_count, warm_up_seconds)

    async def _get_result(
        self, block: PromptBlock, case: EvaluationCase, budget: Budget
    ) -> CaseResult:
        results = self._results.setdefault(block, {})
        if case not in results:
            result = CaseResult()
            if case.completion_id not in self._erased_completions.ids:
                async with self._erased_completions.cancel_if_erased(case.completion_id):
                    result = await self._replay_case(block, case, budget)
            results[case] = result
        return results[case]

    async def _replay_case(
        self, block: PromptBlock, case: EvaluationCase, budget: Budget
    ) -> CaseResult:
        """Score the case as the relay would serve it, including its fallback to no block."""
        if not self._renderer.can_score(block, case):
            return CaseResult()
        built = await self._renderer.build_request(block, case)
        if self._renderer.leaks_label(built.fragments, case):
            return CaseResult()
        if block and built.body is None:
            fallback = await self._get_result(EMPTY_BLOCK, case, budget)
            if built.skip_reason is SkipReason.CONTEXT_WINDOW_EXCEEDED:
                return replace(fallback, block_error=self._describe_missing_room(case.request))
            return fallback
        response = await self._backend.complete_chat(
            case.request,
            built.body or case.request.encode(),
            budget,
            # Neither the erasure nor the expiry of an unlabelled request clears the cache.
            use_cache=self._use_response_cache and bool(case.references),
        )
        if not isinstance(response, RequestRejection):
            rows = [row for fragment in built.fragments for row in fragment.demonstrations]
            result = await self._score_response(response, case, rows, budget)
            return replace(
                result,
                demonstrations=rows,
                usage=response.usage,
                latency_seconds=response.latency_seconds,
            )
        if not block:
            return CaseResult(request_error=response.message)
        fallback = await self._get_result(EMPTY_BLOCK, case, budget)
        return replace(fallback, block_error=response.message)

    def _describe_missing_room(self, request: ChatRequest) -> RedactableText:
        window = self._backend.info.get_context_window(request.model)
        limit = f" with `max_tokens` {request.max_tokens:,}" if request.max_tokens else ""
        return RedactableText(
            f"A request{limit} leaves no room for it in the model's context window of "
            f"{window or 0:,} tokens. Lower the application's `max_tokens`, or give the backend a "
            "larger window."
        )

    async def _score_response(
        self,
        response: ChatResponse,
        case: EvaluationCase,
        demonstrations: Sequence[Demonstration],
        budget: Budget,
    ) -> CaseResult:
        scorer_inputs = [
            ScorerInput(
                case.user_text,
                strip_thinking(text),
                case.references,
                response.is_truncated,
                request=case.request,
            )
            for text in response.outputs
        ]
        is_scorable = case.references or self._scorer.has_rubric
        scores = [
            score
            for scorer_input in (scorer_inputs if is_scorable else ())
            if (score := await self._scorer.score_output(scorer_input, budget)) is not None
        ]
        if (
            case.request.has_tools
            and not response.has_tool_calls
            and parse_tool_calls(response.text)
        ):
            # Text that only looks like a tool call runs no tool.
            scores = [0]
        elif self._scorer.name == "tool-call" and is_copied_reply(scorer_inputs[0], demonstrations):
            scores = [0]
        elif case.is_negative:
            scores = [1 - score for score in scores]
        return CaseResult(fmean(scores) if scores else None, scorer_inputs[0])


def _assign_blocks(
    subject: BlockOrVersion, cases: Sequence[EvaluationCase]
) -> dict[PromptBlock, Sequence[EvaluationCase]]:
    if isinstance(subject, PromptBlock):
        return {subject: cases}
    assigned: dict[PromptBlock, list[EvaluationCase]] = {subject.block: [], EMPTY_BLOCK: []}
    for case in cases:
        assigned[EMPTY_BLOCK if subject.get_skip_reason(case.request) else subject.block].append(
            case
        )
    return dict(assigned)
