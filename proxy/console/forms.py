"""Reads HTML forms, and reports an invalid field in a sentence that names it and the fix."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.datastructures import ImmutableMultiDict

from core.errors import InvalidRequestError
from optimizer.services.label_checks import TypedLabel
from optimizer.services.schemas.base import LabelText
from optimizer.services.schemas.versions import MAX_DEMONSTRATIONS

Model = TypeVar("Model", bound=BaseModel)
FormFields = ImmutableMultiDict[str, str]

MAX_FORM_BYTES = 4 * 1024 * 1024
_MAX_FORM_FIELDS = 3 * MAX_DEMONSTRATIONS
# By Pydantic's error type. The placeholders are keys of the error's context.
_REQUIREMENTS = {
    "string_pattern_mismatch": "has only whitespace. Enter text, or leave it empty",
    "string_too_long": "must have at most {max_length:,} characters",
    "too_long": "must have at most {max_length:,} items",
    "too_short": "needs at least {min_length} selected",
    "greater_than": "must be greater than {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than": "must be less than {lt:g}",
    "less_than_equal": "must be at most {le:,}",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


async def _read_form(request: Request) -> FormFields:
    async with request.form(max_fields=_MAX_FORM_FIELDS, max_part_size=MAX_FORM_BYTES) as form:
        # Browsers submit line breaks as CRLF.
        return FormFields(
            (name, value.replace("\r\n", "\n"))
            for name, value in form.multi_items()
            if isinstance(value, str)
        )


FormDep = Annotated[FormFields, Depends(_read_form)]


def validate_fields(model: type[Model], fields: Mapping[str, object]) -> Model:
    """Validate `fields`, keyed by public name, with the rules of `model`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        details = error.errors(include_input=False)[0]
        name = str(details["loc"][0]) if details["loc"] else "form"
        template = _REQUIREMENTS.get(details["type"])
        requirement = (
            template.format(**details.get("ctx", {}))
            if template
            else f"is invalid: {details['msg']}"
        )
        raise InvalidRequestError(f"The field {name} {requirement}.", param=name) from None


class _LabelForm(BaseModel):
    output: LabelText
    is_confirmed: bool = False


def parse_typed_label(form: FormFields) -> TypedLabel:
    label = validate_fields(_LabelForm, {"output": "", **form})
    return TypedLabel(label.output, label.is_confirmed)
