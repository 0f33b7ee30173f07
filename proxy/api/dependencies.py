"""The FastAPI dependencies and request parsers that the API and the console share."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar, cast, get_args

from fastapi import Depends, Path, Query, Request
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.datastructures import UploadFile

from core.errors import (
    InvalidRequestError,
    TooLargeError,
    UnavailableError,
    describe_validation_error,
)
from core.ids import validate_task_id
from core.protocol.json_codec import BYTE_ORDER_MARK
from core.protocol.json_limits import validate_json_structure
from optimizer.services.context import ServiceContext
from optimizer.services.feedback_batcher import FeedbackBatcher
from optimizer.services.schemas.base import MAX_INT32
from proxy.auth import Caller
from proxy.metrics.request_metrics import Metrics
from proxy.relay.router import BackendRouter
from proxy.uploads.column_detection import LabelledTurns, UploadOptions
from store.audit import AuditActor
from store.pagination import PageRequest

Model = TypeVar("Model", bound=BaseModel)
PageLimit = Annotated[int, Query(ge=1, le=1000)]
IntegerId = Annotated[int, Path(ge=0, le=MAX_INT32)]
ExpectedVersion = Annotated[int | None, Query(ge=0, le=MAX_INT32)]
# Pydantic holds the GIL while it validates an object, and can build an error for every value.
_MAX_OBJECT_BYTES = 8 * 1024 * 1024
_MAX_OBJECT_VALUES = 50_000
# An upload's rows take many times the memory of its file, so a relay processes one at a time.
_UPLOAD_LOCK = asyncio.Lock()
_UPLOAD_WAIT_SECONDS = 30
# A read must not wait for a long transaction that blocks the log.
_LOG_WAIT_SECONDS = 1
_OPTIONAL_BOOL = TypeAdapter[bool | None](bool | None)


@dataclass(frozen=True)
class AppState:
    service_context: ServiceContext
    metrics: Metrics
    router: BackendRouter
    feedback_batcher: FeedbackBatcher


@dataclass(frozen=True)
class Upload:
    content: bytes
    options: UploadOptions
    shareable: bool | None
    is_dry_run: bool


async def _get_app_state(request: Request) -> AppState:
    app_state: AppState = request.state.app_state
    return app_state


async def _get_service_context(request: Request) -> ServiceContext:
    """Return the context, once the completions that this process has answered are in the log.

    A run, a list or a status then includes the requests that the caller has just made.
    """
    context = (await _get_app_state(request)).service_context
    if not context.relay.is_completion_log_stalled():
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOG_WAIT_SECONDS):
                await context.relay.wait_for_completion_log()
    return context


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _get_body(request: Request) -> bytes:
    body: bytes = request.state.body
    return body


AppStateDep = Annotated[AppState, Depends(_get_app_state)]
ContextDep = Annotated[ServiceContext, Depends(_get_service_context)]
CallerDep = Annotated[Caller, Depends(_get_caller)]
BodyDep = Annotated[bytes, Depends(_get_body)]


async def _get_actor(
    caller: CallerDep, reason: Annotated[str | None, Query(max_length=500)] = None
) -> AuditActor:
    return AuditActor(caller.name, reason or None)


async def _get_authorized_task_id(task: str, caller: CallerDep) -> str:
    return caller.require_access(validate_task_id(task))


async def _parse_string_cursor(limit: PageLimit = 100, after: str | None = None) -> PageRequest:
    return PageRequest(limit, after)


async def _parse_integer_cursor(
    limit: PageLimit = 100, after: Annotated[int | None, Query(ge=0, le=MAX_INT32)] = None
) -> PageRequest:
    return PageRequest(limit, after)


async def _acquire_upload(request: Request, body: BodyDep) -> AsyncIterator[Upload]:
    """Yield the request's upload, and hold `_UPLOAD_LOCK` until its handler returns."""
    try:
        async with asyncio.timeout(_UPLOAD_WAIT_SECONDS):
            await _UPLOAD_LOCK.acquire()
    except TimeoutError:
        raise UnavailableError(
            "A relay processes one upload at a time, and the others took over "
            f"{_UPLOAD_WAIT_SECONDS} seconds. Try again."
        ) from None
    try:
        yield await _read_upload(request, body)
    finally:
        _UPLOAD_LOCK.release()


async def _read_upload(request: Request, body: bytes) -> Upload:
    """Return the body, or a multipart form's `file`, with the options in the query or the form."""
    parameters = dict(request.query_params)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        async with request.form() as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidRequestError("The form has no file named `file`.", param="file")
            body = await file.read()
            parameters |= {name: value for name, value in form.items() if isinstance(value, str)}
    options = UploadOptions(
        input_column=parameters.get("input_column") or None,
        output_column=parameters.get("output_column") or None,
        sheet=parameters.get("sheet") or None,
        encoding=parameters.get("encoding") or None,
        labelled_turns=_parse_turns(parameters.get("turns")),
    )
    shareable, is_dry_run = (_parse_flag(parameters, name) for name in ("shareable", "dry_run"))
    return Upload(body, options, shareable, bool(is_dry_run))


def _parse_turns(value: str | None) -> LabelledTurns | None:
    if value and value not in get_args(LabelledTurns):
        raise InvalidRequestError("turns must be all or last.", param="turns")
    return cast(LabelledTurns | None, value or None)


def _parse_flag(parameters: Mapping[str, str], name: str) -> bool | None:
    try:
        return _OPTIONAL_BOOL.validate_python(parameters.get(name))
    except ValidationError:
        raise InvalidRequestError(f"{name} must be true or false.", param=name) from None


ActorDep = Annotated[AuditActor, Depends(_get_actor)]
TaskIdDep = Annotated[str, Depends(_get_authorized_task_id)]
StringCursorDep = Annotated[PageRequest, Depends(_parse_string_cursor)]
IntegerCursorDep = Annotated[PageRequest, Depends(_parse_integer_cursor)]
UploadDep = Annotated[Upload, Depends(_acquire_upload, scope="function")]


def parse_body(model: type[Model], body: bytes, location: str = "body") -> Model:
    """Parse `body` as JSON regardless of its Content-Type, so that `curl -d` works.

    Errors name `location`. Call this on a thread if `body` can be large.
    """
    if len(body) > _MAX_OBJECT_BYTES:
        raise TooLargeError(f"{location}: the JSON object is over {_MAX_OBJECT_BYTES >> 20} MiB.")
    validate_json_structure(body, _MAX_OBJECT_VALUES)
    with _translate_validation_error(model, location):
        return model.model_validate_json(body.removeprefix(BYTE_ORDER_MARK))


def parse_fields(model: type[Model], fields: Mapping[str, object]) -> Model:
    """Validate `fields`, keyed by public name, as `parse_body` validates a JSON object."""
    with _translate_validation_error(model, "body"):
        return model.model_validate(fields)


@contextmanager
def _translate_validation_error(model: type[BaseModel], location: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InvalidRequestError(describe_validation_error(error, model, location)) from None
