"""Stands in for a stored component that no package installed in this process can load."""

from typing import Self

from core.errors import RunError
from core.prompt.components.base import Component, RenderOptions
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment
from core.protocol.chat_request import ChatRequest


class UninstalledComponent(Component, frozen=True):
    """Keeps its version listable and erasable, and other versions servable. It cannot render."""

    type_name = "uninstalled"

    stored_type_name: str
    stored_json: bytes
    example_ids: frozenset[int]

    async def render(self, request: ChatRequest, options: RenderOptions) -> PromptFragment:
        raise RunError(
            f"The component {self.stored_type_name!r} is not installed. "
            "Install its package, or deactivate the version."
        )

    def describe(self) -> list[str]:
        return [f"The component {self.stored_type_name!r}, which is not installed"]

    @property
    def source_example_ids(self) -> frozenset[int]:
        return self.example_ids

    @property
    def largest_fragment(self) -> PromptFragment:
        return PromptFragment()

    def erase(self, erased: ErasedData) -> Self | None:
        return None if erased.is_quoted_in(self.stored_json.decode()) else super().erase(erased)
