"""A small model's prediction for each request, shown as a hint or as selected demonstrations."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import msgspec
from msgspec import structs

from core.demonstration import Demonstration
from core.inference_pool import INFERENCE_POOL
from core.prediction.fit import PredictorFit
from core.prompt.components.base import Component, ComponentUnavailableError, RenderOptions
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment
from core.prompt.hint import Hint, HintFormat
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.steps import format_predictor_input

if TYPE_CHECKING:
    from core.prediction.base import Prediction

OutputType = Literal["class", "class-set", "json", "tool-call"]

_NO_FRAGMENT, _NO_BLOCK = PromptFragment(), PromptFragment(skip_reason=SkipReason.NO_PREDICTION)
_OUTPUT_PLACEHOLDERS = {
    "class": "{class}",
    "class-set": "{classes}",
    "json": "{JSON of these names and the request's own words}",
}


class Predictor(Component, frozen=True):
    type_name = "predictor"
    sort_order = 60

    output_type: OutputType = msgspec.field(name="output_type")
    fit: PredictorFit | None = msgspec.field(name="fit")
    """None from the erasure of one of its names until the refit."""
    max_output_characters: int = msgspec.field(name="max_output_characters")
    """A longer prediction is not shown, so that the block's size is bounded."""
    min_confidence: float = msgspec.field(name="min_confidence", default=0.0)
    shortlist_size: int = msgspec.field(name="shortlist_size", default=0)
    """Below `min_confidence`, the hint lists this many classes. With 0 there is no hint."""
    demonstrations: tuple[Demonstration, ...] = msgspec.field(name="demonstrations", default=())
    """If there are any, those of the predicted class are added instead of a hint."""

    def start_loading(self) -> None:
        if self.fit and self.fit.embedding_model:
            INFERENCE_POOL.start_encoder_load(self.fit.embedding_model)

    async def predict(self, request: ChatRequest, *, is_live: bool = False) -> "Prediction | None":
        if (fit := self.fit) is None:
            return None
        try:
            prediction = await INFERENCE_POOL.apply_model(
                fit,
                lambda model, text: model.predict(text),
                format_predictor_input(request),
                is_live=is_live,
            )
        except Exception as error:
            raise ComponentUnavailableError(
                f"The predictor failed with the embedding model {fit.embedding_model!r} "
                f"({type(error).__name__}).",
                SkipReason.PREDICTOR_UNAVAILABLE,
                self._fallback_fragment,
            ) from None
        return prediction if prediction.outputs else None

    async def render(self, request: ChatRequest, options: RenderOptions) -> PromptFragment:
        if self.fit is None and options.is_live:
            raise ComponentUnavailableError(
                "The predictor awaits a refit after an erasure.",
                SkipReason.PREDICTOR_UNAVAILABLE,
                self._fallback_fragment,
            )
        prediction = await self.predict(request, is_live=options.is_live)
        if prediction is None or len(prediction.outputs[0]) > self.max_output_characters:
            return self._fallback_fragment
        if prediction.confidence < self.min_confidence:
            if not self.shortlist_size:
                return _NO_FRAGMENT
            return PromptFragment(hint=Hint(self._shortlist_format, prediction.outputs))
        if self.demonstrations:
            return self._fragments_by_class.get(prediction.outputs[0], _NO_FRAGMENT)
        return PromptFragment(hint=Hint(self.hint_format, prediction.outputs))

    @property
    def _fallback_fragment(self) -> PromptFragment:
        """The rest of the block works without a hint only if some requests were tested so."""
        return _NO_FRAGMENT if self.min_confidence and not self.shortlist_size else _NO_BLOCK

    @cached_property
    def hint_format(self) -> HintFormat:
        return HintFormat(is_tool_call=self.output_type == "tool-call")

    @cached_property
    def _shortlist_format(self) -> HintFormat:
        return HintFormat(shortlist_size=self.shortlist_size, distractors=self.stored_names)

    @cached_property
    def _fragments_by_class(self) -> dict[str, PromptFragment]:
        rows_by_class: defaultdict[str, list[Demonstration]] = defaultdict(list)
        for row in self.demonstrations:
            rows_by_class[row.output].append(row)
        return {
            name: PromptFragment(demonstrations=tuple(rows)) for name, rows in rows_by_class.items()
        }

    @property
    def placeholder_hint(self) -> Hint | None:
        """The hint with a placeholder for the prediction, or None if it selects demonstrations."""
        if self.demonstrations:
            return None
        tool_call = '[{"name": "{tool}", "arguments": {"{name}": "{the request\'s own words}"}}]'
        return Hint(self.hint_format, (_OUTPUT_PLACEHOLDERS.get(self.output_type, tool_call),))

    def describe(self) -> list[str]:
        if self.fit is None:
            return ["A predictor that awaits a refit"]
        hint = self.placeholder_hint
        addition = f"the line {hint.text}" if hint else "the examples of the predicted class"
        lines = [f"A predictor, fitted on {self.fit.label_count} labels, adds {addition}."]
        if self.min_confidence:
            shortlist = self._shortlist_format.format_outputs(
                ["{class}"] * self.shortlist_size or [""]
            )
            alternative = f"the line {shortlist}" if self.shortlist_size else "nothing"
            lines.append(f"Below a confidence of {self.min_confidence:.0%} it adds {alternative}.")
        lines += [f"{row.input}  →  {row.output}" for row in self.demonstrations]
        return [*lines, f"Its names: {', '.join(self.fit.names)}"]

    @property
    def source_example_ids(self) -> frozenset[int]:
        quoted_ids = PromptFragment(demonstrations=self.demonstrations).source_example_ids
        return quoted_ids | self.fit.name_example_ids if self.fit else quoted_ids

    @cached_property
    def largest_fragment(self) -> PromptFragment:
        if self.demonstrations:
            return max(self._fragments_by_class.values(), key=lambda row: row.byte_count)
        hint_format = self._shortlist_format if self.shortlist_size else self.hint_format
        filler = "word " * (self.max_output_characters // 5)
        if self.output_type == "tool-call":
            filler = f'[{{"name": "{filler}", "arguments": {{}}}}]'
        return PromptFragment(hint=Hint(hint_format, (filler,) * hint_format.shortlist_size))

    @property
    def mean_byte_count(self) -> float:
        # `max_output_characters` is about twice the longest label.
        return self.largest_fragment.byte_count / (1 if self.demonstrations else 3)

    @property
    def stored_demonstrations(self) -> tuple[Demonstration, ...]:
        return self.demonstrations

    @property
    def stored_names(self) -> tuple[str, ...]:
        return self.fit.names if self.fit else ()

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        rows = tuple(row.detach() for row in self.demonstrations)
        fit = self.fit and self.fit.detach(fingerprints)
        return structs.replace(self, demonstrations=rows, fit=fit)

    def erase(self, erased: ErasedData) -> Self | None:
        """Weights quote nothing, so they stay in use until the worker has fitted them again."""
        kept = tuple(row for row in self.demonstrations if not erased.includes_demonstration(row))
        if self.demonstrations and not kept:
            return None
        reduced = structs.replace(self, demonstrations=kept)
        if fit := self.fit:
            if erased.includes_any_example(fit.name_example_ids) or erased.names & {*fit.names}:
                return structs.replace(reduced, fit=None)
            if not erased.deleted_example_ids.isdisjoint(fit.example_ids):
                fit = structs.replace(fit, example_ids=fit.example_ids - erased.deleted_example_ids)
                return structs.replace(reduced, fit=fit)
        return reduced
