import inspect
import json
import re

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from proxy.api.app import ROUTERS
from proxy.api.dependencies import BodyDep, UploadDep
from tests.support.server import make_messages, make_tickets

ROUTES = [route for router in ROUTERS for route in router.routes]


@pytest.fixture(scope="module")
def schema(server):
    return server.api.get("/openapi.json").raise_for_status().json()


def test_schema_is_valid_and_types_every_body(schema):
    OpenAPI.model_validate(schema)
    references = set(re.findall(r'"\$ref": "#/components/schemas/([^"]+)"', json.dumps(schema)))
    assert references == schema["components"]["schemas"].keys()
    operation_ids = [op["operationId"] for path in schema["paths"].values() for op in path.values()]
    assert len(set(operation_ids)) == len(operation_ids)
    for route in ROUTES:
        operation = schema["paths"][route.path_format][min(route.methods).lower()]
        assert operation["responses"].keys() == {"200", "default"}
        assert all(media["schema"] for media in operation["responses"]["200"]["content"].values())
        annotations = [p.annotation for p in inspect.signature(route.endpoint).parameters.values()]
        if BodyDep in annotations or UploadDep in annotations:
            assert "requestBody" in operation, route.path


def test_real_requests_and_responses_match_the_schema(schema, labelled_task):
    def validate_body(body, description):
        body_schema = description["content"]["application/json"]["schema"]
        jsonschema.validate(body, body_schema | {"components": schema["components"]})

    def call_route(method, path, body=None, status="200"):
        operation = schema["paths"][path][method]
        url = path.format(task=labelled_task.name, number=1, run_id="missing")
        response = labelled_task.api.request(method, url, json=body)
        assert response.is_success == (status == "200"), response.text
        if body is not None:
            validate_body(body, operation["requestBody"])
        validate_body(response.json(), operation["responses"][status])
        return response.json()

    assert labelled_task.run_to_completion()["status"] == "promoted"
    task_path = "/v1/tasks/{task}"
    chat_body = {"model": "small", "messages": make_messages("hi")}
    completion = call_route("post", "/tasks/{task}/v1/chat/completions", chat_body)
    call_route("post", "/v1/feedback", [{"completion_id": completion["id"], "score": 1}])
    call_route("patch", task_path, {"trial_share": 0.5})
    call_route("post", f"{task_path}/examples", make_tickets(2))
    call_route("post", f"{task_path}/try", {"input": "hi"})
    bundle = call_route("get", f"{task_path}/versions/{{number}}/bundle")
    call_route("post", f"{task_path}/bundles", bundle)
    call_route("put", f"{task_path}/active", {"version": None})
    for resource in ("runs", "versions", "examples", "completions", "versions/{number}/messages"):
        call_route("get", f"{task_path}/{resource}")
    for path in ("/v1/tasks", "/v1/audit", "/healthz"):
        call_route("get", path)
    call_route("get", f"{task_path}/runs/{{run_id}}", status="default")
    with pytest.raises(jsonschema.ValidationError):
        validate_body({"trial_share": 2}, schema["paths"][task_path]["patch"]["requestBody"])
