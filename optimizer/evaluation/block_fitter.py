"""Fits the components that learn from labels, predictor and retrieval, on a set of cases."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from core.errors import RunError
from core.prediction.fit import PredictorFit
from core.prompt.block import PromptBlock
from core.prompt.components.predictor import OutputType, Predictor
from core.prompt.components.retrieval import Retrieval
from optimizer.dataset.batch_encoding import EmbeddingUnavailableError
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.demonstrations import build_demonstrations
from optimizer.dataset.output_format import OutputFormat
from optimizer.evaluation.corpus_builder import CorpusBuilder
from optimizer.prediction.public_names import InferredNames, KnownNames, PublicNames
from optimizer.prediction.trainer import FitSpec, PredictorTrainer

_MIN_OUTPUT_LIMIT, _MAX_OUTPUT_LIMIT = 100, 2000


@dataclass(kw_only=True)
class BlockFitter:
    instruction: str
    declared_classes: Sequence[str]
    output_format: OutputFormat
    corpus_builder: CorpusBuilder
    trainer: PredictorTrainer
    _fits: dict[tuple[FitSpec, frozenset[int | None], bool], PredictorFit | None] = field(
        default_factory=dict
    )
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def create_predictor(
        self, output_type: OutputType, cases: Sequence[EvaluationCase]
    ) -> Predictor | None:
        """Return a predictor that is fitted on `cases`, or None if there is nothing to predict."""
        longest_label = max((len(case.label) for case in cases), default=0)
        limit = min(max(2 * longest_label, _MIN_OUTPUT_LIMIT), _MAX_OUTPUT_LIMIT)
        builder, names = self.corpus_builder, self._infer_names(cases)
        try:
            spec = FitSpec(output_type, builder.embedding_model, builder.user_pattern)
            fit = await self._fit_once(spec, cases, names)
        except EmbeddingUnavailableError:
            builder.progress.add_note(
                f"{builder.embedding_model} could not be loaded, so the predictor uses word "
                "features only."
            )
            fit = await self._fit_once(FitSpec(output_type, "", builder.user_pattern), cases, names)
        return Predictor(output_type, fit, limit) if fit else None

    async def refit_block(self, block: PromptBlock, cases: Sequence[EvaluationCase]) -> PromptBlock:
        """Return `block` with the same configuration, fitted on `cases`."""
        if retrieval := block.get_component(Retrieval):
            block = block.with_component(await self._extend_corpus(retrieval, cases))
        if predictor := block.get_component(Predictor):
            block = block.with_component(await self.refit_predictor(predictor, cases))
        return block

    async def refit_predictor(
        self, predictor: Predictor, cases: Sequence[EvaluationCase]
    ) -> Predictor:
        fit = await self._fit_same_spec(predictor, cases, self._infer_names(cases))
        return structs.replace(predictor, fit=fit)

    async def restrict_predictor(
        self, predictor: Predictor, cases: Sequence[EvaluationCase]
    ) -> Predictor:
        """Return `predictor` fitted on only those of its own examples that are in `cases`."""
        if (fit := predictor.fit) is None:
            return predictor
        source_cases = [
            case
            for case in cases
            if case.example_id in fit.example_ids or fit.has_foreign_input(case.request.input)
        ]
        names = KnownNames(fit.names, fit.name_example_ids)
        return structs.replace(
            predictor, fit=await self._fit_same_spec(predictor, source_cases, names)
        )

    def _infer_names(self, cases: Sequence[EvaluationCase]) -> InferredNames:
        return InferredNames(self.instruction, self.declared_classes, self.output_format, cases)

    async def _fit_same_spec(
        self, predictor: Predictor, cases: Sequence[EvaluationCase], names: PublicNames
    ) -> PredictorFit | None:
        source = predictor.fit or self.corpus_builder
        spec = FitSpec(predictor.output_type, source.embedding_model, source.user_pattern)
        try:
            return await self._fit_once(spec, cases, names)
        except EmbeddingUnavailableError:
            raise RunError(
                f"The embedding model {spec.embedding_model!r} of a predictor could not be "
                "loaded. Restore it, or deactivate the version."
            ) from None

    async def _fit_once(
        self, spec: FitSpec, cases: Sequence[EvaluationCase], names: PublicNames
    ) -> PredictorFit | None:
        key = spec, frozenset(case.example_id for case in cases), isinstance(names, KnownNames)
        async with self._lock:
            if key not in self._fits:
                self._fits[key] = await self.trainer.fit_predictor(spec, cases, names)
        return self._fits[key]

    async def _extend_corpus(
        self, retrieval: Retrieval, cases: Sequence[EvaluationCase]
    ) -> Retrieval:
        """Add the shareable cases of new conversations, unless they would enlarge the block."""
        known_ids = retrieval.source_example_ids
        known_keys = {case.conversation_key for case in cases if case.example_id in known_ids}
        new_cases = [c for c in cases if c.is_shareable and c.conversation_key not in known_keys]
        max_bytes = retrieval.largest_fragment.demonstrations[0].byte_count
        rows = [
            row
            for row in build_demonstrations(new_cases, self.output_format)
            if row.byte_count <= max_bytes
        ]
        corpus = await self.corpus_builder.extend_corpus(retrieval.corpus, rows)
        return structs.replace(retrieval, corpus=corpus)
