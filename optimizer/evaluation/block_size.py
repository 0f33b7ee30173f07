"""Measures how many tokens a block adds to a request."""

from collections.abc import Sequence
from statistics import fmean, median_high

from core.prompt.block import PromptBlock
from core.prompt.fragment import PromptFragment
from core.prompt.request_template import format_field
from core.protocol.chat_request import ChatRequest
from core.tokens import estimate_tokens
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.llm.client import LLMClient
from store.evidence import AddedTokens

# The cost of a token in the prefix cache, relative to one that must be computed.
_CACHED_TOKEN_WEIGHT = 0.1
_PREFIX_SAMPLE_COUNT = 200
_TOKEN_SAMPLE_COUNT = 8


def has_shared_prefix(
    training: Sequence[EvaluationCase], live_requests: Sequence[ChatRequest]
) -> bool:
    """Return whether most requests are equal up to the block, so that the backend can cache it."""

    def is_mostly_uniform(requests: Sequence[ChatRequest]) -> bool:
        prefixes = {
            (
                request.system_text,
                format_field(request, "tools"),
                format_field(request, "cache_salt"),
            )
            for request in requests
        }
        return len(prefixes) <= max(len(requests) / 2, 1)

    # All uploads get one request's system prompt, so only live requests show whether it varies.
    replayed = [case.request for case in training[:_PREFIX_SAMPLE_COUNT]]
    return is_mostly_uniform(replayed) and is_mostly_uniform(live_requests)


class BlockSizer:
    def __init__(
        self,
        backend: LLMClient,
        renderer: CaseRenderer,
        training: Sequence[EvaluationCase],
        max_block_tokens: int,
        has_shared_prefix: bool,
    ) -> None:
        self._backend, self._renderer = backend, renderer
        self._cases = training[:_TOKEN_SAMPLE_COUNT]
        self.max_block_tokens, self.has_shared_prefix = max_block_tokens, has_shared_prefix

    def is_cached(self, block: PromptBlock) -> bool:
        """Return whether the backend's prefix cache can hold the block's fixed demonstrations."""
        return self.has_shared_prefix or block.layout == "leading"

    async def fits(self, block: PromptBlock) -> bool:
        """Return whether `block` stays within `max_block_tokens` for any request."""
        request = self._cases[0].request
        fragments = [component.largest_fragment for component in block.components]
        added_bytes = len(block.inject_fragments(request, fragments)) - len(request.encode())
        # No token is shorter than a byte, so a small block needs no counting.
        return (
            added_bytes <= self.max_block_tokens
            or await self._count_added_tokens(request, fragments, block) <= self.max_block_tokens
        )

    def estimate_serving_cost(self, block: PromptBlock) -> float:
        """Return the approximate cost of `block` for each request, in uncached tokens."""
        static_bytes = sum(fragment.byte_count for fragment in block.static_fragments)
        dynamic_bytes = sum(component.mean_byte_count for component in block.dynamic_components)
        static_weight = _CACHED_TOKEN_WEIGHT if self.is_cached(block) else 1
        return estimate_tokens(static_bytes * static_weight + dynamic_bytes)

    async def measure_added_tokens(
        self, block: PromptBlock, evaluation: EvaluationBatch
    ) -> AddedTokens:
        """Return the mean tokens that `block` adds, and how many the backend had in its cache."""
        cases = self._cases if block.dynamic_components else self._cases[:1]
        totals, cached_counts = [], []
        for case in cases:
            built = await self._renderer.build_request(block, case)
            static_fragments = block.static_fragments
            fragments = built.fragments or static_fragments
            totals.append(await self._count_added_tokens(case.request, fragments, block))
            for hint in filter(None, (fragment.hint for fragment in fragments)):
                static_fragments = [
                    row.add_demonstration_hints(hint.format) for row in static_fragments
                ]
            if self.is_cached(block):
                cached_counts.append(
                    await self._count_added_tokens(cases[0].request, static_fragments, block)
                )
        cached = round(fmean(cached_counts or [0]))
        # The cache holds only whole pages, which have 1,024 tokens for some hybrid models.
        usages = (row.usage for row in evaluation.results.values())
        if reported := [row.cached_tokens for row in usages if row and row.prompt_tokens_details]:
            is_leading = block.layout == "leading"
            prefix_tokens = 0 if is_leading else await self._count_prefix_tokens(cases[0].request)
            cached = min(cached, max(median_high(reported) - prefix_tokens, 0))
        return AddedTokens(cached=cached, uncached=max(round(fmean(totals)) - cached, 0))

    async def _count_prefix_tokens(self, request: ChatRequest) -> int:
        """Return the tokens of the system prompt and the tools, which precede a block."""
        if not (count := request.system_message_count):
            return 0
        prefix = request.with_messages(request.get_raw_messages()[:count])
        body = prefix.with_fields(add_generation_prompt=False).encode()
        token_count = await self._backend.info.count_tokens(body, self._backend.fetch)
        return token_count or int(estimate_tokens(len(request.system_text.encode())))

    async def _count_added_tokens(
        self, request: ChatRequest, fragments: Sequence[PromptFragment], block: PromptBlock
    ) -> int:
        original, extended = request.encode(), block.inject_fragments(request, fragments)
        count_tokens, fetch = self._backend.info.count_tokens, self._backend.fetch
        before, after = await count_tokens(original, fetch), await count_tokens(extended, fetch)
        if before and after:
            return after - before
        return int(estimate_tokens(len(extended) - len(original)))
