"""The interface of a prompt block's components."""

from abc import abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import ClassVar, Self

import msgspec

from core.abstract_struct import AbstractStructMeta
from core.demonstration import Demonstration
from core.errors import ShotcallerError
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest


@dataclass(frozen=True)
class RenderOptions:
    is_live: bool = False
    """A caller is waiting, so a slow component must fail instead of delaying the request."""
    excluded_example_ids: Set[int] = frozenset()
    """The examples of the conversation being evaluated, which a component should not use."""


class ComponentUnavailableError(ShotcallerError):
    """A component cannot render at present.

    The relay then serves the rest of the block, and `fallback` if there is one. A run fails.
    """

    def __init__(
        self, message: str, skip_reason: SkipReason, fallback: PromptFragment | None = None
    ) -> None:
        super().__init__(message)
        self.skip_reason, self.fallback = skip_reason, fallback


class Component(
    msgspec.Struct,
    metaclass=AbstractStructMeta,
    frozen=True,
    dict=True,
    forbid_unknown_fields=True,
):
    """One part of a prompt block. Its fields are stored as JSON, and must be hashable."""

    type_name: ClassVar[str]
    """The name under which it is stored. It must never change."""
    sort_order: ClassVar[int] = 100
    """Components render in this order. Static ones come first, to stay in the prefix cache."""

    min_retained_fraction: ClassVar[float] = 0.75
    """Its version stays served after `erase` if over this fraction of demonstrations remains."""

    @abstractmethod
    async def render(self, request: ChatRequest, options: RenderOptions) -> PromptFragment:
        """Return what to add to `request`.

        The evaluator skips a case if the fragment still depends on an excluded example.
        """

    @abstractmethod
    def describe(self) -> list[str]:
        """Return lines of text for an operator. The console compares versions by these."""

    @property
    @abstractmethod
    def source_example_ids(self) -> frozenset[int]:
        """Every example that it quotes or was derived from. Erasure and unsharing rely on it."""

    @property
    @abstractmethod
    def largest_fragment(self) -> PromptFragment:
        """The worst case of `render`, which must fit in the task's `max_block_tokens`."""

    @property
    def mean_byte_count(self) -> float:
        """The expected size of a rendered fragment."""
        return self.largest_fragment.byte_count

    @property
    def stored_demonstrations(self) -> tuple[Demonstration, ...]:
        """Every demonstration that it can render."""
        return ()

    @property
    def stored_names(self) -> tuple[str, ...]:
        """The classes, keys and values from labels that it holds outside demonstrations."""
        return ()

    def start_loading(self) -> None:
        """Start any slow loading in the background, ahead of the first request."""

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        """Return a copy for a bundle, which renders the same but names no example.

        `fingerprints` has the input fingerprints of the examples that a predictor was fitted on.
        """
        if self.source_example_ids:
            raise NotImplementedError(f"The component {self.type_name!r} cannot be exported.")
        return self

    def erase(self, erased: ErasedData) -> Self | None:
        """Return the component without `erased`: itself if unaffected, None if nothing is left."""
        return None if erased.includes_any_example(self.source_example_ids) else self


class StaticComponent(Component, frozen=True):
    """A component that adds the same fragment to every request."""

    @property
    @abstractmethod
    def fragment(self) -> PromptFragment: ...

    async def render(self, request: ChatRequest, options: RenderOptions) -> PromptFragment:
        return self.fragment

    @property
    def source_example_ids(self) -> frozenset[int]:
        return self.fragment.source_example_ids

    @property
    def largest_fragment(self) -> PromptFragment:
        return self.fragment

    @property
    def stored_demonstrations(self) -> tuple[Demonstration, ...]:
        return self.fragment.demonstrations
