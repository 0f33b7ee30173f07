"""The route of the OpenAPI schema, which completes what FastAPI derives from the handlers.

Handlers parse their own bodies and the relay bypasses FastAPI, so both are described here.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from core.protocol.json_codec import encode_json
from core.release import get_package_version
from optimizer.lifecycle.runs import RunRequest
from optimizer.services.bundle_format import Bundle
from optimizer.services.schemas.base import ResponseModel
from optimizer.services.schemas.completions import FeedbackRequest
from optimizer.services.schemas.evaluations import EvaluationRequest
from optimizer.services.schemas.examples import UpdateExampleRequest
from optimizer.services.schemas.tasks import UpdateTaskRequest
from optimizer.services.schemas.versions import (
    CreateVersionRequest,
    SetActiveVersionRequest,
    TryRequest,
)
from proxy.api import evaluations, examples, feedback, health, previews, runs, tasks, versions
from proxy.api.openapi_parts import (
    LABEL_FILE_BODY,
    LABEL_FILE_PARAMETERS,
    LOG_IMPORT_BODY,
    UPLOAD_PARAMETERS,
    Schema,
    build_json_content,
    build_relayed_paths,
)
from proxy.api.routing import create_router

OPENAPI_PATH = "/openapi.json"
_REF_TEMPLATE = "#/components/schemas/{model}"
_REQUEST_TYPES: dict[Callable[..., Any], Any] = {
    feedback.submit_feedback: FeedbackRequest | list[FeedbackRequest],
    tasks.update_task: UpdateTaskRequest,
    examples.update_example: UpdateExampleRequest,
    runs.start_run: RunRequest,
    evaluations.start_evaluation: EvaluationRequest,
    versions.create_version: CreateVersionRequest,
    versions.set_active_version: SetActiveVersionRequest,
    previews.try_input: TryRequest,
}
_ENDPOINTS_WITH_OPTIONAL_BODY = (runs.start_run, evaluations.start_evaluation)

router = create_router()


class ErrorDetails(ResponseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str


class ErrorResponse(ResponseModel):
    """An error in OpenAI's format."""

    error: ErrorDetails


@router.get(OPENAPI_PATH)
def get_openapi_schema(request: Request) -> Response:
    """Return the OpenAPI 3.1 schema of the API. No key is required."""
    return Response(_encode_schema(request.app), media_type="application/json")


@cache
def _encode_schema(api: FastAPI) -> bytes:
    schema = get_openapi(
        title="Shotcaller", version=get_package_version(), routes=api.routes, servers=api.servers
    )
    components, paths = schema["components"]["schemas"], schema["paths"]
    # Invalid parameters get a 400 in OpenAI's format, and not FastAPI's 422.
    del components["HTTPValidationError"], components["ValidationError"]
    operations = {
        route.endpoint: paths[route.path_format][min(route.methods).lower()]
        for route in api.routes
        if isinstance(route, APIRoute)
    }
    _describe_bodies(operations, components)
    for endpoint in (health.check_liveness, health.check_readiness, get_openapi_schema):
        operations[endpoint]["security"] = []
    paths |= build_relayed_paths()
    error_content = build_json_content(_register_type(ErrorResponse, components))
    for operation in (operation for path in paths.values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = {"description": "An error.", "content": error_content}
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]
    return encode_json(schema)


def _describe_bodies(operations: dict[Callable[..., Any], Schema], components: Schema) -> None:
    for endpoint, request_type in _REQUEST_TYPES.items():
        operations[endpoint]["requestBody"] = {
            "required": endpoint not in _ENDPOINTS_WITH_OPTIONAL_BODY,
            "content": build_json_content(_register_type(request_type, components)),
        }
    for endpoint in (examples.upload_examples, evaluations.start_file_evaluation):
        operations[endpoint]["requestBody"] = LABEL_FILE_BODY
        operations[endpoint]["parameters"] += LABEL_FILE_PARAMETERS
    operations[examples.upload_examples]["parameters"] += UPLOAD_PARAMETERS
    operations[tasks.import_completions]["requestBody"] = LOG_IMPORT_BODY

    (bundle_schema,), bundle_components = msgspec.json.schema_components(
        [Bundle], ref_template=_REF_TEMPLATE.format(model="{name}")
    )
    components |= bundle_components
    bundle_content = build_json_content(bundle_schema)
    operations[versions.import_bundle]["requestBody"] = {
        "required": True,
        "content": bundle_content,
    }
    for endpoint, content in (
        (versions.export_bundle, bundle_content),
        (health.get_metrics, {"text/plain": {"schema": {"type": "string"}}}),
        (get_openapi_schema, build_json_content({"type": "object"})),
    ):
        operations[endpoint]["responses"]["200"]["content"] = content


def _register_type(annotation: Any, components: Schema) -> Schema:
    """Add the models in `annotation` to `components`, and return a schema that refers to them."""
    schemas, definitions = TypeAdapter.json_schemas(
        [(None, "validation", TypeAdapter(annotation))], ref_template=_REF_TEMPLATE
    )
    components |= definitions["$defs"]
    return schemas[None, "validation"]
