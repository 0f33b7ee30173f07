"""The components of a prompt block, by the name under which they are stored."""

from core.entry_points import load_entry_points
from core.prompt.components.base import Component
from core.prompt.components.fixed_examples import FixedExamples
from core.prompt.components.instruction import Instruction
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval

ENTRY_POINT_GROUP = "shotcaller.components"

BUILT_IN_COMPONENTS: dict[str, type[Component]] = {
    component_type.type_name: component_type
    for component_type in (Instruction, FixedExamples, Retrieval, Predictor)
}


def find_component_type(type_name: str) -> type[Component] | None:
    """Return the built-in or installed component class whose `type_name` this is."""
    if type_name in BUILT_IN_COMPONENTS:
        return BUILT_IN_COMPONENTS[type_name]
    installed: dict[str, type[Component]] = load_entry_points(ENTRY_POINT_GROUP)
    return next((cls for cls in installed.values() if cls.type_name == type_name), None)
