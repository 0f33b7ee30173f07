"""The stored JSON form of a prompt block."""

from typing import Any

import msgspec

from core.prompt.block import PromptBlock
from core.prompt.components import BUILT_IN_COMPONENTS, find_component_type
from core.prompt.components.base import Component
from core.prompt.components.uninstalled import UninstalledComponent
from core.prompt.fragment import Layout


class _StoredComponent(msgspec.Struct, forbid_unknown_fields=True):
    type_name: str = msgspec.field(name="type")
    source_example_ids: list[int] = msgspec.field(name="source_example_ids")
    """Stored outside `data`, so that erasure works even if the component is not installed."""
    data: dict[str, Any] = msgspec.field(name="data")


class _StoredBlock(msgspec.Struct, forbid_unknown_fields=True):
    layout: Layout = msgspec.field(name="layout")
    components: list[_StoredComponent] = msgspec.field(name="components")
    adds_system_message: bool = msgspec.field(name="adds_system_message", default=True)


def serialize_block(block: PromptBlock) -> Any:
    components = [_serialize_component(component) for component in block.components]
    return msgspec.to_builtins(_StoredBlock(block.layout, components, block.adds_system_message))


def deserialize_block(value: Any) -> PromptBlock:
    """Raise `msgspec.ValidationError` for a missing or unknown key, instead of dropping data."""
    stored = msgspec.convert(value, _StoredBlock)
    components = tuple(map(_deserialize_component, stored.components))
    return PromptBlock(components, stored.layout, stored.adds_system_message)


def _serialize_component(component: Component) -> _StoredComponent:
    example_ids = sorted(component.source_example_ids)
    if isinstance(component, UninstalledComponent):
        data = msgspec.json.decode(component.stored_json)
        return _StoredComponent(component.stored_type_name, example_ids, data)
    return _StoredComponent(component.type_name, example_ids, msgspec.to_builtins(component))


def _deserialize_component(stored: _StoredComponent) -> Component:
    try:
        if component_type := find_component_type(stored.type_name):
            return msgspec.convert(stored.data, component_type)
    except msgspec.ValidationError:
        # Another package may have changed its fields. Our own change only through migrations.
        if stored.type_name in BUILT_IN_COMPONENTS:
            raise
    return UninstalledComponent(
        stored.type_name, msgspec.json.encode(stored.data), frozenset(stored.source_example_ids)
    )
