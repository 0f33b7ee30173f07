"""Gets the backend's probabilities for the first token of each output."""

from collections.abc import Sequence
from dataclasses import replace

from core.backend_info import MAX_TOP_LOGPROBS
from core.prompt.block import PromptBlock
from core.protocol.chat_response import ChatResponse, TopLogprob
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.llm.budget import Budget
from optimizer.llm.client import LLMClient


class FirstTokenLogprobs:
    def __init__(self, backend: LLMClient, renderer: CaseRenderer) -> None:
        self._backend, self._renderer = backend, renderer
        self._logprobs: dict[tuple[PromptBlock, EvaluationCase], list[TopLogprob]] = {}

    async def fetch_logprobs(
        self, block: PromptBlock, cases: Sequence[EvaluationCase], budget: Budget
    ) -> list[list[TopLogprob]]:
        """Return the top logprobs for each case: empty where the backend gives none."""

        async def fetch_case(case: EvaluationCase) -> None:
            request = case.request.without_fields("max_completion_tokens", "min_tokens", "n")
            request = request.with_fields(
                max_tokens=1, logprobs=True, top_logprobs=MAX_TOP_LOGPROBS
            )
            built = await self._renderer.build_request(block, replace(case, request=request))
            response = built.body and await self._backend.complete_chat(request, built.body, budget)
            tokens = response.logprobs if isinstance(response, ChatResponse) else []
            self._logprobs[block, case] = tokens[0].top_logprobs if tokens else []

        pending = [case for case in cases if (block, case) not in self._logprobs]
        await self._backend.map_concurrently(fetch_case, pending, is_warm=len(pending) < len(cases))
        return [self._logprobs[block, case] for case in cases]
