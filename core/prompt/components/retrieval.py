"""The demonstrations of a corpus that are most similar to each request's input."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec import structs

from core.demonstration import Demonstration
from core.inference_pool import INFERENCE_POOL
from core.prompt.components.base import Component, ComponentUnavailableError, RenderOptions
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.steps import format_step
from core.retrieval.corpus import RetrievalCorpus

if TYPE_CHECKING:
    from core.retrieval.index import RetrievalIndex

_SIZE_SAMPLE_COUNT = 200


class Retrieval(Component, frozen=True):
    type_name = "retrieval"
    sort_order = 50
    min_retained_fraction = 0.5

    corpus: RetrievalCorpus = msgspec.field(name="corpus")
    count: int = msgspec.field(name="count")
    output_weight: float = msgspec.field(name="output_weight")
    """The weight of a match with the predicted output, relative to input similarity."""

    def start_loading(self) -> None:
        if self.corpus.embedding_model:
            INFERENCE_POOL.start_encoder_load(self.corpus.embedding_model)

    async def render(self, request: ChatRequest, options: RenderOptions) -> PromptFragment:
        # A corpus has at most one example of each conversation.
        indices = self.corpus.indices_by_example_id
        excluded_index = next(
            (indices[id_] for id_ in options.excluded_example_ids if id_ in indices), None
        )

        def search(index: "RetrievalIndex", text: str) -> tuple[Demonstration, ...]:
            return index.search(text, self.count, self.output_weight, excluded_index)

        try:
            matches = await INFERENCE_POOL.apply_model(
                self.corpus, search, format_step(request), is_live=options.is_live
            )
            return PromptFragment(demonstrations=matches)
        except Exception as error:
            raise ComponentUnavailableError(
                f"Retrieval failed with the embedding model {self.corpus.embedding_model!r} "
                f"({type(error).__name__}).",
                SkipReason.RETRIEVAL_UNAVAILABLE,
                await self._render_fallback(search, format_step(request))
                if options.is_live
                else None,
            ) from None

    async def _render_fallback(
        self, search: "Callable[[RetrievalIndex, str], tuple[Demonstration, ...]]", text: str
    ) -> PromptFragment:
        """Search by word features if the embedding model is unusable, else return a sample."""
        if self.corpus.embedding_model and INFERENCE_POOL.has_encoder_failed(
            self.corpus.embedding_model
        ):
            with suppress(Exception):
                matches = await INFERENCE_POOL.apply_model(
                    self.corpus.without_embeddings, search, text, is_live=True
                )
                return PromptFragment(demonstrations=matches)
        return self._sample_fragment

    @cached_property
    def _sample_fragment(self) -> PromptFragment:
        return PromptFragment(demonstrations=self.corpus.sample_demonstrations(self.count))

    def describe(self) -> list[str]:
        return [f"The {self.count} nearest of {len(self.corpus.demonstrations)} examples"]

    @property
    def source_example_ids(self) -> frozenset[int]:
        return frozenset(self.corpus.indices_by_example_id)

    @cached_property
    def largest_fragment(self) -> PromptFragment:
        by_size = sorted(self.corpus.demonstrations, key=lambda row: row.byte_count)
        return PromptFragment(demonstrations=tuple(by_size[-self.count :]))

    @property
    def mean_byte_count(self) -> float:
        sample = self.corpus.demonstrations[:_SIZE_SAMPLE_COUNT]
        return self.count * fmean(row.byte_count for row in sample)

    @property
    def stored_demonstrations(self) -> tuple[Demonstration, ...]:
        return self.corpus.demonstrations

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        rows = tuple(row.detach() for row in self.corpus.demonstrations)
        return structs.replace(self, corpus=structs.replace(self.corpus, demonstrations=rows))

    def erase(self, erased: ErasedData) -> Self | None:
        rows = self.corpus.demonstrations
        indices = [i for i, row in enumerate(rows) if not erased.includes_demonstration(row)]
        if len(indices) == len(rows):
            return self
        return structs.replace(self, corpus=self.corpus.select_rows(indices)) if indices else None
