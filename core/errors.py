"""The exception hierarchy.

ShotcallerError
├── SetupError              invalid settings or environment; ends the command
├── CommandRejectedError    the server rejected a CLI command
├── ServerUnreachableError  a CLI command found no server
├── RunError                a run fails
│   └── BackendError            because a model server failed
│       └── CallTimeoutError
├── OutOfBudgetError        a stage of a run has used its tokens or its time
└── ApiError                returned in OpenAI's error format
    ├── InvalidRequestError     400
    ├── UnauthorizedError       401
    ├── ForbiddenError          403
    ├── NotFoundError           404
    ├── RequestTimeoutError     408
    ├── ConflictError           409
    ├── GoneError               410
    ├── TooLargeError           413
    ├── HeadersTooLargeError    431
    ├── BadGatewayError         502
    └── UnavailableError        503
"""

from collections.abc import Sequence
from typing import Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from core.redactable_text import RedactableText, TextPart


class ShotcallerError(Exception):
    """The message names the cause and the fix, and is safe to show to an operator."""


class SetupError(ShotcallerError):
    pass


class CommandRejectedError(ShotcallerError):
    pass


class ServerUnreachableError(ShotcallerError):
    pass


class RunError(ShotcallerError):
    def __init__(self, *parts: TextPart | RedactableText) -> None:
        self.reason = RedactableText(*parts)
        super().__init__(str(self.reason))


class BackendError(RunError):
    pass


class CallTimeoutError(BackendError):
    pass


class OutOfBudgetError(ShotcallerError):
    pass


class ApiError(ShotcallerError):
    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def to_json(self) -> dict[str, Any]:
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self),
                "type": error_type,
                "param": self.param,
                "code": self.code,
            }
        }


class InvalidRequestError(ApiError):
    status, code = 400, "invalid_request"


class UnauthorizedError(ApiError):
    status, code = 401, "invalid_api_key"
    headers: ClassVar[dict[str, str]] = {"www-authenticate": "Bearer"}


class ForbiddenError(ApiError):
    status, code = 403, "forbidden"


class NotFoundError(ApiError):
    status, code = 404, "not_found"


class RequestTimeoutError(ApiError):
    status, code = 408, "request_timeout"


class ConflictError(ApiError):
    status, code = 409, "conflict"
    # The OpenAI SDK would otherwise send the same request twice more.
    headers: ClassVar[dict[str, str]] = {"x-should-retry": "false"}


class GoneError(ApiError):
    status, code = 410, "expired"


class TooLargeError(ApiError):
    status, code = 413, "request_too_large"


class HeadersTooLargeError(ApiError):
    status, code = 431, "request_too_large"


class BadGatewayError(ApiError):
    status, code = 502, "backend_unreachable"


class UnavailableError(ApiError):
    status, code = 503, "unavailable"
    headers: ClassVar[dict[str, str]] = {"retry-after": "1"}


def describe_validation_error(
    error: ValidationError, model: type[BaseModel], within: str = ""
) -> str:
    """Return the first error and its location. The value is omitted: it may be private."""
    details = error.errors(include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in details["loc"])
    location = (within + "".join(steps)).lstrip(".")
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "extra_forbidden":
        names = _list_field_names(model, details["loc"][:-1])
        message = f"unknown name. Valid names: {', '.join(names) or 'none'}."
    return f"{location}: {message}" if location else message


def _list_field_names(annotation: object, path: Sequence[int | str]) -> list[str]:
    """Return the public field names of the model that is at `path` within `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not path:
            return list(fields)
        field = fields.get(str(path[0]))
        return _list_field_names(field.annotation, path[1:]) if field else []
    # The key or index of a container is a step of `path`, but the `None` of a union is not.
    path = path[1:] if get_origin(annotation) in (dict, list, tuple) else path
    return [name for argument in get_args(annotation) for name in _list_field_names(argument, path)]
