"""What a run shows the operator while it executes. No decision depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from core.prompt.block import PromptBlock
from core.prompt.components.base import Component
from core.prompt.components.predictor import Predictor
from core.redactable_text import RedactableText, TextPart
from optimizer.evaluation.recommendations import Recommendation


@dataclass
class RunProgress:
    step: str | None = None
    notes: list[RedactableText] = field(default_factory=list)
    recommendations: Sequence[Recommendation] = ()
    finalist_method: str | None = None
    """The methods to which the run's method delegated the finalist's search, joined by `+`."""
    _methods_by_components: dict[tuple[Component, ...], str] = field(default_factory=dict)

    def record_method(self, block: PromptBlock, method_name: str, parent: PromptBlock) -> None:
        """Record that `method_name` derived `block` from `parent`."""
        names = self._methods_by_components.get(parent.components), method_name
        self._methods_by_components[block.components] = "+".join(filter(None, names))

    def record_finalist(self, finalist: PromptBlock) -> None:
        self.finalist_method = self._methods_by_components.get(
            finalist.without_component(Predictor).components
        )

    def add_note(self, *parts: TextPart | RedactableText) -> None:
        if (note := RedactableText(*parts)) not in self.notes:
            self.notes.append(note)

    def add_recommendation(self, recommendation: Recommendation) -> None:
        """Add `recommendation` in place of any other with the same action."""
        others = (item for item in self.recommendations if item.action != recommendation.action)
        self.recommendations = [recommendation, *others]
