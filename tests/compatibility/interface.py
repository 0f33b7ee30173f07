"""Probe a server's public interface. The generator and the tests run the same probes.

Each probe returns a mapping from a name (a route, a command, a metric) to a list of facts about
it, such as a status code or a JSON key. The interface is compatible if no released fact is missing.
"""

import io
import json
import os
import re
import subprocess
import sys
import time

import openpyxl
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse

ADMIN_KEY = "admin-key"
INSTRUCTION = "Route the ticket to billing, shipping or returns."
TEAMS = ("billing", "shipping", "returns")
PIAST_PARAMS = {"examples": 3, "subsample": 6, "iterations": 1, "candidates": 2, "permutations": 1}
RUN_TIMEOUT_SECONDS = 120
_REJECTED_DEMONSTRATION = "a demonstration that the backend rejects"
_PUBLIC_HEADERS = ("x-request-id", "x-should-retry", "www-authenticate", "retry-after")
# The values of the other metric labels are data, not names.
_ENUMERATED_LABELS = ("kind", "source", "action", "block", "status")


def run_command(*arguments, **variables):
    """Run `shotcaller` with `variables` as its only SHOTCALLER_* environment variables."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SHOTCALLER_")}
    return subprocess.run(
        [sys.executable, "-m", "shotcaller", *map(str, arguments)],
        env=inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def wait_for_run(client, task_id, pending_statuses=("queued", "running")):
    """Return the task's latest run once its status is not in `pending_statuses`."""
    deadline = time.monotonic() + RUN_TIMEOUT_SECONDS
    while True:
        run = client.get(f"/v1/tasks/{task_id}/runs").raise_for_status().json()["data"][0]
        if run["status"] not in pending_statuses:
            return run
        assert time.monotonic() < deadline, f"The run timed out: {run}"
        time.sleep(0.1)


def build_tickets(count, start=0):
    numbers = range(start, start + count)
    return [{"input": f"secret{n} on {TEAMS[n % 3]}", "output": TEAMS[n % 3]} for n in numbers]


def build_chat_body(text="hello", **fields):
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
    return {"model": "small", "messages": messages} | fields


def build_backend_handler(default_handler):
    """Return the fake backend's handler for the probes, which rejects one demonstration."""

    def respond(body):
        if _REJECTED_DEMONSTRATION in str(body):
            return JSONResponse({"error": {"message": "roles must alternate"}}, 400)
        is_malformed = "role" not in body["messages"][-1]
        return "billing" if is_malformed else default_handler(body)

    return respond


def list_key_paths(value, prefix=""):
    """Return the paths of all keys in a JSON value, such as `.data[].evidence.gain`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}": item for key, item in value.items()}
    return set(paths).union(*(list_key_paths(item, path) for path, item in paths.items()))


def describe_keys(value):
    return [f"key {path}" for path in sorted(list_key_paths(value))]


def describe_values(mapping):
    return [f"{name} = {json.dumps(value)}" for name, value in mapping.items()]


def describe_response(response):
    media_type = response.headers.get("content-type", "").partition(";")[0]
    facts = [f"status {response.status_code}", f"content-type {media_type}"]
    facts += [f"header {name}" for name in _PUBLIC_HEADERS if name in response.headers]
    facts += [f"{k}: {v}" for k, v in response.headers.items() if k.startswith("x-shotcaller-")]
    if media_type != "application/json":
        return facts
    body = response.json()
    if response.is_error:
        facts += describe_values({name: body["error"][name] for name in ("type", "code")})
    return facts + describe_keys(body)


def probe_routes(client):
    """Call every management route. Leave the task `routes` with an active, proven version."""
    facts, parameters = {}, {"task": "routes", "number": 1, "user": "alice"}

    def call_route(route, variant="", **request):
        method, path = route.split()
        response = client.request(method, path.format(**parameters), **request)
        facts[f"{route} {variant}".strip()] = describe_response(response)
        return response

    def send_chat(text, **fields):
        path = "/tasks/routes/v1/chat/completions"
        return client.post(path, json=build_chat_body(text, **fields)).json()["id"]

    call_route("PATCH /v1/tasks/{task}", json={"instruction": INSTRUCTION, "fair_labels": True})
    call_route("POST /v1/tasks/{task}/examples", json=build_tickets(40))
    completion_id = send_chat("by id", user="alice", metadata={"reference_id": "4711"})
    call_route("POST /v1/feedback", json={"completion_id": completion_id, "output": "billing"})
    call_route(
        "POST /v1/feedback", "list", json=[{"task": "routes", "reference_id": 4711, "score": 1}]
    )
    parameters["completion_id"] = send_chat("to erase")
    client.post("/v1/feedback", json={"completion_id": parameters["completion_id"], "score": 0})
    call_route("GET /v1/tasks/{task}/completions")
    examples = call_route("GET /v1/tasks/{task}/examples", params={"misfits": False}).json()["data"]
    parameters["example_id"] = examples[0]["id"]
    change = {"output": "returns", "shareable": True}
    call_route("PATCH /v1/tasks/{task}/examples/{example_id}", json=change)
    call_route("DELETE /v1/tasks/{task}/examples/{example_id}")
    call_route("DELETE /v1/tasks/{task}/completions/{completion_id}")
    call_route("DELETE /v1/users/{user}")

    limits = {"budget_tokens": 1_000_000, "time_limit_seconds": 600}
    run = {"method": "piast", "params": PIAST_PARAMS, "seed": 1} | limits
    parameters["run_id"] = call_route("POST /v1/tasks/{task}/runs", json=run).json()["id"]
    assert wait_for_run(client, "routes")["status"] == "promoted"
    call_route("GET /v1/tasks/{task}/runs")
    call_route("GET /v1/tasks/{task}/runs/{run_id}")
    call_route("DELETE /v1/tasks/{task}/runs/{run_id}")

    block = {"examples": build_tickets(1), "instruction": "Be brief.", "layout": "inline"}
    call_route("POST /v1/tasks/{task}/versions", json=block | {"activate": False})
    call_route("PUT /v1/tasks/{task}/active", json={"version": 2})
    call_route("POST /v1/tasks/{task}/rollback", params={"reason": "a reason"})
    call_route("GET /v1/tasks/{task}/versions")
    call_route("GET /v1/tasks/{task}/versions/{number}/messages")
    call_route("POST /v1/tasks/{task}/try", json={"input": "a note on billing", "version": 1})
    call_route("GET /v1/tasks/{task}")
    for path in ("/v1/tasks", "/healthz", "/readyz", "/metrics", "/"):
        call_route(f"GET {path}")
    call_route("GET /v1/audit", params={"task": "routes"})
    for page in ("", "/label", "/versions/{number}", "/runs/{run_id}"):
        call_route("GET /console/tasks/{task}" + page)

    parameters["task"] = "deleted"
    client.patch("/v1/tasks/deleted", json={"paused": True})
    call_route("POST /v1/tasks/{task}/runs", "conflict")
    call_route("PATCH /v1/tasks/{task}", "invalid", json={"no_such_setting": 1})
    call_route("DELETE /v1/tasks/{task}")
    call_route("GET /v1/tasks/{task}", "missing")
    call_route("GET /v1/tasks", "unauthorized", headers={"authorization": "Bearer wrong"})
    return facts


def probe_relayed_routes(client):
    routes = [
        *(f"POST /v1/{name}" for name in ("chat/completions", "responses", "completions")),
        *(f"POST /v1/{name}" for name in ("embeddings", "rerank", "score")),
        *(f"POST /v1/audio/{name}" for name in ("transcriptions", "translations")),
        *(f"GET /v1/{name}" for name in ("models", "models/small")),
        *(f"GET /v1/responses/resp_1{suffix}" for suffix in ("", "/input_items")),
        "POST /v1/responses/resp_1/cancel",
        "DELETE /v1/responses/resp_1",
    ]
    facts = {}
    for method, path in map(str.split, routes):
        body = build_chat_body(input="hello") if method == "POST" else None
        for prefix in ("", "/tasks/relayed"):
            response = client.request(method, prefix + path, json=body)
            # The body is the fake backend's, so its keys are not part of the interface.
            facts[f"{method} {prefix}{path}"] = [
                fact for fact in describe_response(response) if not fact.startswith("key ")
            ]
    return facts


def probe_headers(client):
    """Provoke each `x-shotcaller-reason` that needs no fault injection. Run after probe_routes."""

    def send_request(task_id, body=None, route="chat/completions", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        prefix = f"/tasks/{task_id}" if task_id else ""
        return client.post(f"{prefix}/v1/{route}", json=body or build_chat_body(), headers=headers)

    for task_id, text in (("holdout", "a note"), ("refused", _REJECTED_DEMONSTRATION)):
        block = {"examples": [{"input": text, "output": "billing"}], "activate": True}
        client.post(f"/v1/tasks/{task_id}/versions", json=block).raise_for_status()
    client.patch("/v1/tasks/holdout", json={"holdout_share": 0.999999}).raise_for_status()
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    stored = {"model": "small", "input": "hello", "store": True}
    responses = {
        "task in the URL": send_request("routes"),
        "task in a header": send_request(None, x_task_id="routes", x_reference_id="1"),
        "task in metadata": send_request(None, build_chat_body(metadata={"task_id": "routes"})),
        "stream": send_request("routes", build_chat_body(stream=True)),
        "pinned": send_request("routes", x_shotcaller_version="2"),
        "invalid X-Shotcaller-Log": send_request("routes", x_shotcaller_log="maybe"),
        "no-active-version": send_request("without-version"),
        "bypassed": send_request("routes", x_shotcaller_version="none"),
        "unknown-version": send_request("routes", x_shotcaller_version="99"),
        "other-model": send_request("routes", build_chat_body(model="large")),
        "other-frame": send_request(
            "routes", build_chat_body(messages=[{"role": "user", "content": "?"}])
        ),
        "media-or-tool-results": send_request("routes", build_chat_body(messages=image)),
        "holdout": send_request("holdout"),
        "stored-history": send_request("routes", stored, "responses"),
        "asks-for-prompt": send_request("routes", build_chat_body(prompt_logprobs=0)),
        "no-room": send_request("routes", build_chat_body(max_tokens=4090)),
        "refused-by-backend": send_request("refused"),
        "unreadable-request": send_request("routes", build_chat_body(messages=[{"content": 1}])),
    }
    return {
        name: [fact for fact in describe_response(response) if not fact.startswith("key ")]
        for name, response in responses.items()
    }


def probe_query_parameters(client):
    """Describe the effect of each query parameter, since an unknown one is silently ignored."""

    def upload_file(task_id, **request):
        path = f"/v1/tasks/{task_id}/examples"
        result = client.post(path, **request).raise_for_status().json()
        example = client.get(path).json()["data"][0]
        fields = {name: example[name] for name in ("input", "output", "shareable")}
        return describe_keys(result) + describe_values(fields)

    workbook, workbook_file = openpyxl.Workbook(), io.BytesIO()
    for sheet in (workbook.active, workbook.create_sheet("Second")):
        sheet.append(["input", "output"])
        sheet.append([f"from {sheet.title}", "billing"])
    workbook.save(workbook_file)
    table = "input,output,left,right\na,b,привет,d\n"
    columns = {"input_column": "left", "output_column": "right"}
    options = columns | {"encoding": "koi8-r", "shareable": "true"}
    files = {"file": ("labels.csv", table.encode("koi8-r"))}

    first, second = client.get("/v1/tasks/routes/versions").json()["data"]
    page = client.get("/v1/tasks/routes/versions", params={"limit": 1}).json()
    rest = client.get("/v1/tasks/routes/versions", params={"after": first["number"]}).json()
    client.patch("/v1/tasks/audited", json={"pinned": True}, params={"reason": "a reason"})
    audit = client.get("/v1/audit", params={"task": "audited"}).json()["data"]
    misfits = client.get("/v1/tasks/routes/examples", params={"misfits": True}).json()["data"]
    return {
        "upload options in the query": upload_file(
            "query", content=files["file"][1], params=options
        ),
        "upload options in the form": upload_file("form", files=files, data=options),
        "sheet": upload_file("sheet", content=workbook_file.getvalue(), params={"sheet": "Second"}),
        "limit": describe_values({"count": len(page["data"]), "has_more": page["has_more"]}),
        "after": describe_values({"is_next_page": rest["data"] == [second]}),
        "task and reason": describe_values({"entries": [[e["task"], e["reason"]] for e in audit]}),
        "misfits": describe_values({"count": len(misfits)}),
    }


def probe_defaults(client, task_setting_names):
    """Describe the default task settings and the default params of every method."""
    client.patch("/v1/tasks/defaults", json=dict.fromkeys(task_setting_names)).raise_for_status()
    # Unlike a task's own route, the list does not fill in values learned from traffic.
    (task,) = [row for row in client.get("/v1/tasks").json()["data"] if row["id"] == "defaults"]
    settings = {name: task[name] for name in task_setting_names}
    # JSON does not distinguish 30 from 30.0.
    settings |= {name: float(value) for name, value in settings.items() if type(value) is int}
    facts = {"task settings": describe_values(settings)}
    for method in ("auto", "piast", "adv-icl"):
        path = f"/v1/tasks/params-{method}"
        client.patch(path, json={"method": method}).raise_for_status()
        params = client.post(f"{path}/runs").raise_for_status().json()["params"]
        facts[f"{method} params"] = describe_values(params)
    return facts


def probe_metrics(client):
    """Describe every metric. Run after the probes that send traffic."""
    facts = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name.endswith("_created"):
                continue
            facts.setdefault(sample.name, set()).update(
                [f"type {family.type}", f"labels {sorted(sample.labels)}"],
                (f"{k}={v}" for k, v in sample.labels.items() if k in _ENUMERATED_LABELS),
            )
    return {name: sorted(values) for name, values in facts.items()}


def probe_command_output(client, backend_url, database_url, directory):
    """Describe the exit status and the `--json` keys of each command that has that flag."""
    labels_file = directory / "labels.json"
    labels_file.write_text(json.dumps(build_tickets(3)))
    commands = {
        "tasks": [],
        "status": ["routes"],
        "versions": ["routes"],
        "approve": ["routes", 2],
        "rollback": ["routes"],
        "export": ["routes"],
        "set": ["commands", "pinned=true"],
        "upload": ["commands", labels_file],
        "optimize": ["commands", "--no-wait"],
        "doctor": ["--backend", backend_url, "--database", database_url],
    }
    variables = {"SHOTCALLER_URL": str(client.base_url), "SHOTCALLER_AUTH__ADMIN_KEY": ADMIN_KEY}
    facts = {}
    for name, arguments in commands.items():
        result = run_command(name, *arguments, "--json", **variables)
        assert result.stdout, result.stderr
        output = json.loads(result.stdout)
        facts[name] = [f"exit status {result.returncode}", *describe_keys(output)]
        if name == "doctor":
            facts[name] += [f"check {finding['check']}" for finding in output]
    return facts


def probe_flags(command_names):
    facts = {}
    for name in command_names:
        result = run_command(name, "--help")
        # Only the first column: a description may mention another command's flag.
        options = re.findall(r"^  (?:-\w, )?(--[\w-]+(?: / --[\w-]+)?)", result.stdout, re.M)
        flags = [flag for option in options for flag in option.split(" / ")]
        facts[name] = [f"exit status {result.returncode}", *flags]
    return facts


def probe_server(server_client, backend_url, database_url, directory, task_setting_names):
    """Run every probe that needs a server, on an empty one whose admin key is ADMIN_KEY."""
    server_client.headers["authorization"] = f"Bearer {ADMIN_KEY}"
    return {
        "routes": probe_routes(server_client),
        "relayed_routes": probe_relayed_routes(server_client),
        "headers": probe_headers(server_client),
        "query_parameters": probe_query_parameters(server_client),
        "metrics": probe_metrics(server_client),
        "defaults": probe_defaults(server_client, task_setting_names),
        "command_output": probe_command_output(server_client, backend_url, database_url, directory),
    }
