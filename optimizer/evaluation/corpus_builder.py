"""Embeds demonstrations to build a retrieval corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from core.demonstration import Demonstration
from core.retrieval.corpus import RetrievalCorpus
from core.text.patterns import Pattern
from optimizer.dataset.batch_encoding import EmbeddingUnavailableError, encode_in_batches
from optimizer.evaluation.run_progress import RunProgress


@dataclass(frozen=True)
class CorpusBuilder:
    embedding_model: str
    user_pattern: Pattern
    has_classes: bool
    encoding_timeout_seconds: float
    """A corpus gets only the leading demonstrations that can be embedded in this time."""
    progress: RunProgress

    async def build_corpus(self, demonstrations: Sequence[Demonstration]) -> RetrievalCorpus:
        empty = RetrievalCorpus((), self.user_pattern, self.has_classes, self.embedding_model)
        if (corpus := await self.extend_corpus(empty, demonstrations)).demonstrations:
            return corpus
        self.progress.add_note(
            f"{self.embedding_model} could not be loaded, so retrieval uses word features only."
        )
        return RetrievalCorpus(tuple(demonstrations), self.user_pattern, self.has_classes)

    async def extend_corpus(
        self, corpus: RetrievalCorpus, demonstrations: Sequence[Demonstration]
    ) -> RetrievalCorpus:
        """Return `corpus` with `demonstrations`, or `corpus` itself if none could be embedded."""
        try:
            embeddings = await encode_in_batches(
                corpus.embedding_model,
                partial(_embed_input, corpus),
                demonstrations,
                self.encoding_timeout_seconds,
            )
        except EmbeddingUnavailableError:
            return corpus
        if not embeddings:
            return corpus
        if len(embeddings) < len(demonstrations):
            self.progress.add_note(
                f"There was time to embed {len(embeddings)} of {len(demonstrations)} examples."
            )
        return structs.replace(
            corpus,
            demonstrations=(*corpus.demonstrations, *demonstrations[: len(embeddings)]),
            embeddings=b"".join([corpus.embeddings, *embeddings]),
        )


def _embed_input(corpus: RetrievalCorpus, demonstration: Demonstration) -> bytes:
    from core.retrieval.embedding import load_encoder
    from core.retrieval.index import extract_user_text

    text = extract_user_text(corpus.user_pattern, demonstration.input)
    return load_encoder(corpus.embedding_model)(text).tobytes()
