"""Loads the extensions that other installed packages register as entry points."""

import logging
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)


@cache
def load_entry_points(group: str) -> dict[str, Any]:
    """Return the object of each entry point in `group` by name, except those that fail to load."""
    from importlib.metadata import entry_points

    loaded = {}
    for entry_point in entry_points(group=group):
        try:
            loaded[entry_point.name] = entry_point.load()
        except Exception as error:
            logger.warning(
                "Cannot load the entry point %s of %s: %r", entry_point.name, group, error
            )
    return loaded
