"""Encodes labelled cases and fits predictors on them, on threads."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import msgspec

from core.inference_pool import limit_blas_threads
from core.prediction.fit import PredictorFit
from core.prompt.components.predictor import OutputType
from core.protocol.steps import format_predictor_input
from core.text.patterns import Pattern
from core.threads import run_in_daemon_thread
from optimizer.dataset.batch_encoding import encode_in_batches
from optimizer.dataset.cases import EvaluationCase
from optimizer.prediction.public_names import PublicNames

if TYPE_CHECKING:
    from core.prediction.base import OutputModel
    from core.prediction.features import EncodedText


_MIN_ROWS = 8
# A classifier's fit takes memory that is quadratic in the number of rows.
MAX_ROWS = 5000
# Each token's vector takes about 1 kB.
_MAX_TAGGED_CHARACTERS = 400_000


@dataclass(frozen=True)
class FitSpec:
    output_type: OutputType
    embedding_model: str
    user_pattern: Pattern

    @property
    def needs_tokens(self) -> bool:
        return self.output_type in ("json", "tool-call")


@dataclass
class PredictorTrainer:
    encoding_timeout_seconds: float
    """Each fit leaves out the cases that it could not encode in this time."""
    _texts: "dict[tuple[FitSpec, EvaluationCase], EncodedText]" = field(default_factory=dict)

    async def fit_predictor(
        self, spec: FitSpec, cases: Sequence[EvaluationCase], names: PublicNames
    ) -> PredictorFit | None:
        """Fit on the newest of `cases`. Return None if they give nothing to predict."""
        cases = _select_cases(spec, cases)
        if len(cases) < _MIN_ROWS:
            return None
        pending = [case for case in cases if (spec, case) not in self._texts]
        texts = await encode_in_batches(
            spec.embedding_model,
            partial(_encode_case, spec),
            pending,
            self.encoding_timeout_seconds,
        )
        self._texts |= {(spec, case): text for case, text in zip(pending, texts, strict=False)}
        cases = [case for case in cases if (spec, case) in self._texts]
        return await asyncio.wrap_future(
            run_in_daemon_thread(partial(self._fit_encoded, spec, cases, names))
        )

    def _fit_encoded(
        self, spec: FitSpec, cases: Sequence[EvaluationCase], names: PublicNames
    ) -> PredictorFit | None:
        texts = [self._texts[spec, case] for case in cases]
        if len(cases) < _MIN_ROWS or (model := _fit_model(spec, texts, cases, names)) is None:
            return None
        return PredictorFit(
            weights=msgspec.msgpack.encode(model),
            names=model.names,
            embedding_model=spec.embedding_model if model.uses_embeddings else "",
            user_pattern=spec.user_pattern,
            example_ids=frozenset(case.example_id for case in cases if case.example_id is not None),
            name_example_ids=names.example_ids if spec.output_type == "class" else frozenset(),
        )


def _select_cases(spec: FitSpec, cases: Sequence[EvaluationCase]) -> list[EvaluationCase]:
    newest = sorted(cases, key=lambda case: (-case.labelled_at, case.conversation_key))[:MAX_ROWS]
    if not spec.needs_tokens:
        return newest
    from core.prediction.loaded_model import MAX_INPUT_CHARACTERS

    lengths = (min(len(case.user_text), MAX_INPUT_CHARACTERS) for case in newest)
    totals = accumulate(lengths)
    return [
        case for case, total in zip(newest, totals, strict=True) if total <= _MAX_TAGGED_CHARACTERS
    ]


def _encode_case(spec: FitSpec, case: EvaluationCase) -> "EncodedText":
    from core.prediction.features import encode_text
    from core.prediction.loaded_model import extract_model_input

    text = extract_model_input(spec.user_pattern, format_predictor_input(case.request))
    return encode_text(spec.embedding_model, text, with_tokens=spec.needs_tokens)


def _fit_model(
    spec: FitSpec,
    texts: "Sequence[EncodedText]",
    cases: Sequence[EvaluationCase],
    names: PublicNames,
) -> "OutputModel | None":
    from optimizer.prediction.classes import fit_class_model, fit_class_set_model
    from optimizer.prediction.extraction import fit_extraction_model, fit_tool_call_model
    from optimizer.prediction.training import FitOptions, TrainingRow

    limit_blas_threads()
    rows = [TrainingRow(text, case.label) for text, case in zip(texts, cases, strict=True)]
    options = FitOptions(spec.embedding_model)
    match spec.output_type:
        case "class":
            return fit_class_model(rows, options, names.classes)
        case "class-set":
            return fit_class_set_model(rows, options, names.is_public)
        case "json":
            return fit_extraction_model(rows, options, names.is_public)
        case "tool-call":
            return fit_tool_call_model(rows, options, names.is_public)
