"""OpenAPI descriptions of what has no model: uploaded files, and the relayed routes."""

from typing import Any

from core.prompt.skip_reason import SkipReason

Schema = dict[str, Any]

_STRING: Schema = {"type": "string"}
_OBJECT: Schema = {"type": "object"}
_FILE: Schema = {"type": "string", "format": "binary"}


def build_json_content(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _build_array(item_schema: Schema) -> Schema:
    return {"type": "array", "items": item_schema}


def _build_object(required_names: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "required": required_names, "properties": properties}


def _build_parameter(name: str, location: str, schema: Schema = _STRING) -> Schema:
    return {"name": name, "in": location, "required": location == "path", "schema": schema}


def _build_upload_body(row_schema: Schema) -> Schema:
    content = build_json_content(_build_array(row_schema)) | {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": _build_object(["file"], file=_FILE)},
    }
    return {"required": True, "content": content}


LABEL_FILE_BODY = _build_upload_body(
    _build_object(
        [],
        input={},
        output={},
        messages=_build_array(_OBJECT),
        references=_build_array({}),
        shareable={"type": "boolean"},
    )
)
LOG_IMPORT_BODY = _build_upload_body(_build_object([], request=_OBJECT, response={}))
LABEL_FILE_PARAMETERS = [
    *(
        _build_parameter(name, "query")
        for name in ("input_column", "output_column", "sheet", "encoding")
    ),
    _build_parameter("turns", "query", _STRING | {"enum": ["all", "last"]}),
]
UPLOAD_PARAMETERS = [
    _build_parameter(name, "query", {"type": "boolean"}) for name in ("shareable", "dry_run")
]
_TAG_PARAMETERS = [
    *(_build_parameter(name, "header") for name in ("X-Reference-Id", "X-Episode-Id")),
    _build_parameter("X-Shotcaller-Version", "header", _STRING | {"pattern": r"^(\d+|none)$"}),
    _build_parameter("X-Shotcaller-Log", "header", {"type": "boolean"}),
]
_TAGGED_RESPONSE_HEADERS = {
    "x-request-id": {"description": "The completion id, for feedback.", "schema": _STRING},
    "x-shotcaller-version": {"description": "The version served, or `none`.", "schema": _STRING},
    "x-shotcaller-reason": {
        "description": "Why the request got no block, or only part of one.",
        "schema": _STRING | {"enum": [reason.value for reason in SkipReason]},
    },
}


def build_relayed_paths() -> Schema:
    """Return the routes that take tags, with only the fields of OpenAI's API that they need."""
    paths = {}
    for route, operation_id, input_field, input_schema, output_field in (
        (
            "chat/completions",
            "create_chat_completion",
            "messages",
            _build_array(_OBJECT),
            "choices",
        ),
        ("responses", "create_response", "input", {"type": ["string", "array"]}, "output"),
    ):
        request = _build_object(
            [input_field], model=_STRING, stream={"type": "boolean"}, **{input_field: input_schema}
        )
        response = _build_object(["id"], id=_STRING, **{output_field: _build_array(_OBJECT)})
        content = build_json_content(response) | {"text/event-stream": {"schema": _STRING}}
        for prefix, suffix, task_parameter in (
            ("", "", _build_parameter("X-Task-Id", "header")),
            ("/tasks/{task}", "_for_task", _build_parameter("task", "path")),
        ):
            operation = {
                "operationId": operation_id + suffix,
                "description": f"Relay a request to the backend's `/v1/{route}`, with the task's "
                "prompt block. It takes every other field that the backend does.",
                "parameters": [task_parameter, *_TAG_PARAMETERS],
                "requestBody": {"required": True, "content": build_json_content(request)},
                "responses": {
                    "200": {
                        "description": "The backend's response.",
                        "headers": _TAGGED_RESPONSE_HEADERS,
                        "content": content,
                    }
                },
            }
            paths[f"{prefix}/v1/{route}"] = {"post": operation}
    return paths
