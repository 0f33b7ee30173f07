"""A prompt block: the components that a version adds to requests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from core.demonstration import Demonstration
from core.prompt.components.base import Component, StaticComponent
from core.prompt.components.fixed_examples import FixedExamples
from core.prompt.components.instruction import Instruction
from core.prompt.components.predictor import Predictor
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import Layout, PromptFragment, inject_fragments
from core.protocol.chat_request import ChatRequest

ComponentT = TypeVar("ComponentT", bound=Component)

_MAX_DISTINCT_JACCARD_SIMILARITY = 0.75


@dataclass(frozen=True)
class PromptBlock:
    components: tuple[Component, ...] = ()
    """In the order of their `sort_order`."""
    layout: Layout = "turns"
    adds_system_message: bool = False
    """Whether a request without a system message gets one. Some chat templates refuse it."""

    @classmethod
    def from_demonstrations(cls, demonstrations: Iterable[Demonstration]) -> "PromptBlock":
        return cls().with_demonstrations(demonstrations)

    def __bool__(self) -> bool:
        return bool(self.components)

    def get_component(self, component_type: type[ComponentT]) -> ComponentT | None:
        return next((item for item in self.components if isinstance(item, component_type)), None)

    def with_component(self, component: Component) -> "PromptBlock":
        """Return a copy that has `component` in place of any other of its type."""
        components = [*self.without_component(type(component)).components, component]
        return replace(self, components=tuple(sorted(components, key=lambda item: item.sort_order)))

    def without_component(self, component_type: type[Component]) -> "PromptBlock":
        kept = tuple(item for item in self.components if not isinstance(item, component_type))
        return replace(self, components=kept)

    def with_demonstrations(self, demonstrations: Iterable[Demonstration]) -> "PromptBlock":
        if rows := tuple(demonstrations):
            return self.with_component(FixedExamples(rows))
        return self.without_component(FixedExamples)

    def with_instruction(self, text: str, example_ids: Iterable[int] = ()) -> "PromptBlock":
        """Return a copy with the instruction `text`, which was derived from `example_ids`."""
        if text:
            return self.with_component(Instruction(text, frozenset(example_ids)))
        return self.without_component(Instruction)

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        """The fixed demonstrations."""
        component = self.get_component(FixedExamples)
        return component.demonstrations if component else ()

    @property
    def instruction(self) -> str:
        component = self.get_component(Instruction)
        return component.text if component else ""

    @property
    def static_fragments(self) -> list[PromptFragment]:
        return [item.fragment for item in self.components if isinstance(item, StaticComponent)]

    @property
    def dynamic_components(self) -> list[Component]:
        """The components whose fragment depends on the request."""
        return [item for item in self.components if not isinstance(item, StaticComponent)]

    @property
    def source_example_ids(self) -> frozenset[int]:
        return frozenset[int]().union(*(item.source_example_ids for item in self.components))

    @property
    def stored_demonstrations(self) -> list[Demonstration]:
        """Every demonstration that any component can render."""
        return [row for item in self.components for row in item.stored_demonstrations]

    @property
    def stored_names(self) -> frozenset[str]:
        return frozenset(name for item in self.components for name in item.stored_names)

    def inject_fragments(self, request: ChatRequest, fragments: Sequence[PromptFragment]) -> bytes:
        """Return the body of `request` with `fragments`, which this block has rendered."""
        return inject_fragments(request, fragments, self.layout, self.adds_system_message)

    def describe(self) -> list[str]:
        lines = (line for component in self.components for line in component.describe())
        return [f"Layout: {self.layout}", *lines]

    def erase(self, erased: ErasedData) -> "PromptBlock":
        """Return the block without `erased`. It equals this block if nothing was affected."""
        components = (component.erase(erased) for component in self.components)
        return replace(self, components=tuple(item for item in components if item is not None))

    def is_near_duplicate(self, other: "PromptBlock") -> bool:
        """Return whether the blocks differ only in order, layout or a few demonstrations."""
        extra_types, other_extra_types = (
            {type(item) for item in block.components} - {Instruction, FixedExamples}
            for block in (self, other)
        )
        if extra_types != other_extra_types:
            return False
        pairs, other_pairs = (
            {(row.input, row.output) for row in block.demonstrations} for block in (self, other)
        )
        if Predictor in extra_types:
            # Its demonstrations only show the form of the hint.
            return True
        if not pairs and not other_pairs:
            return bool(extra_types) or self.instruction == other.instruction
        return len(pairs & other_pairs) > _MAX_DISTINCT_JACCARD_SIMILARITY * len(
            pairs | other_pairs
        )


EMPTY_BLOCK = PromptBlock()
