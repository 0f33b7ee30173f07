"""Derives the settings form from `UpdateTaskRequest`, and parses it.

The form carries each field's value from when the page was rendered, so that only edits are saved.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from optimizer.services.schemas.tasks import UpdateTaskRequest
from optimizer.services.task_reports import SettingsReport
from optimizer.services.tasks import get_default_setting
from proxy.console.forms import validate_fields

_ORIGINAL_PREFIX = "original."
_DEFAULT_GROUP = "The task and its labels"
_NAMES_BY_GROUP = {
    "Runs": ("method", "budget_tokens", "max_block_tokens", "promotion", "pinned", "paused"),
    "Traffic": ("trial_share", "holdout_share", "log_share", "retention_days"),
}
_SINGLE_LINE_NAMES = ("model", "teacher")


@dataclass(frozen=True)
class SettingControl:
    name: str
    description: str
    json_type: str
    is_multiline: bool
    choices: list[str]
    value: str
    default: str
    """What applies if the field is empty."""


class SettingsForm(NamedTuple):
    changes: UpdateTaskRequest
    """The fields that the operator edited."""
    originals: UpdateTaskRequest
    """The values that the page showed for those fields."""
    changed_names: list[str]


def build_setting_controls(report: SettingsReport) -> dict[str, list[SettingControl]]:
    """Return a control for every field of `UpdateTaskRequest`, by the title of its group."""
    groups: dict[str, list[SettingControl]] = {
        title: [] for title in (_DEFAULT_GROUP, *_NAMES_BY_GROUP)
    }
    for field_name, field in UpdateTaskRequest.model_fields.items():
        name = field.alias or field_name
        schema, value = _get_value_schemas()[name], _format_value(report.values[field_name])
        json_type = schema.get("type", "string")
        choices = report.choices.get(field_name) or schema.get("enum", [])
        choices = ["false", "true"] if json_type == "boolean" else choices
        if choices:
            # The stored value may be that of a package which is no longer installed.
            has_null_default = get_default_setting(field_name) is None
            choices = list(dict.fromkeys([*([""] if has_null_default else []), *choices, value]))
        titles = (title for title, names in _NAMES_BY_GROUP.items() if name in names)
        groups[next(titles, _DEFAULT_GROUP)].append(
            SettingControl(
                name=name,
                description=(field.description or "").replace("If null,", "If empty,"),
                json_type=json_type,
                is_multiline=json_type in ("string", "array") and name not in _SINGLE_LINE_NAMES,
                choices=choices,
                value=value,
                default=_format_value(report.defaults[field_name]),
            )
        )
    return groups


def parse_settings_form(fields: Mapping[str, str]) -> SettingsForm:
    changes = {
        name: value
        for name, value in fields.items()
        if not name.startswith(_ORIGINAL_PREFIX) and value != fields.get(_ORIGINAL_PREFIX + name)
    }
    originals = {
        name: fields[key] for name in changes if (key := _ORIGINAL_PREFIX + name) in fields
    }
    return SettingsForm(_parse_settings(changes), _parse_settings(originals), list(changes))


@cache
def _get_value_schemas() -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each setting's non-null values, by public name."""
    properties = UpdateTaskRequest.model_json_schema()["properties"]
    return {name: schema.get("anyOf", [schema])[0] for name, schema in properties.items()}


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _parse_settings(fields: Mapping[str, str]) -> UpdateTaskRequest:
    """Parse `fields`. An empty one resets its setting, and a list has one item per line."""
    values: dict[str, object] = {}
    for name, text in fields.items():
        if _get_value_schemas().get(name, {}).get("type") == "array":
            values[name] = [line.strip() for line in text.split("\n") if line.strip()]
        else:
            values[name] = text or None
    return validate_fields(UpdateTaskRequest, values)
