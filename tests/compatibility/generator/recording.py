"""Record the released server's database, responses and interface."""

import json
import lzma
import re
import sqlite3
import tempfile
import time
import tomllib
from contextlib import closing
from pathlib import Path

from tests.compatibility import interface, snapshot
from tests.compatibility.generator import scenarios, traffic
from tests.harness import Server, eventually, messages, user
from tests.scripted import INSTRUCTION, Backend, learner


def record_database():
    with tempfile.TemporaryDirectory() as temporary, Backend() as backend:
        directory, started_at = Path(temporary), time.time()
        with Server(directory, "--backend", backend.url) as server:
            scenarios.run_scenarios(server, backend)
            eventually(lambda: count_enqueued_workflows(server.file))
        backend.reset()
        with Server(directory, "--backend", backend.url, "--no-worker") as server:
            responses = record_responses(server.api)
            relayed_requests = record_relayed_requests(server.api, backend, responses)
        assert "Traceback" not in server.log.read_text(), server.log.read_text()
        schema, tables = dump_database(server.file)
    document = {
        "recording_interval": [int(started_at), int(time.time())],
        "schema": schema,
        "tables": tables,
        "responses": responses,
        "relayed_requests": relayed_requests,
    }
    compressed = lzma.compress(json.dumps(document).encode(), preset=7 | lzma.PRESET_EXTREME)
    snapshot.DATABASE_SNAPSHOT_FILE.write_bytes(compressed)


def count_enqueued_workflows(database_file):
    with closing(sqlite3.connect(database_file)) as connection:
        query = "SELECT count(*) FROM workflow_status WHERE name = 'run' AND status = 'ENQUEUED'"
        return connection.execute(query).fetchone()[0]


def dump_database(database_file):
    """Return the DDL and the rows. A SQL dump would truncate a text at a NUL."""
    with closing(sqlite3.connect(database_file)) as connection:
        objects = connection.execute("SELECT type, name, sql FROM sqlite_master").fetchall()
        schema = [sql for _, name, sql in objects if not name.startswith("sqlite_")]
        tables = {}
        for name in [name for object_type, name, _ in objects if object_type == "table"]:
            cursor = connection.execute(f'SELECT * FROM "{name}"')
            tables[name] = {
                "columns": [column[0] for column in cursor.description],
                # Every BLOB is UTF-8.
                "rows": [[v.decode() if type(v) is bytes else v for v in row] for row in cursor],
            }
    return schema, tables


def record_responses(client):
    """Return the body of every management GET, by path."""
    responses = {}

    def fetch(path):
        responses[path] = body = client.get(path).raise_for_status().json()
        assert not body.get("has_more"), path
        return body

    fetch("/v1/audit?limit=1000")
    for task in fetch("/v1/tasks")["data"]:
        path = f"/v1/tasks/{task['id']}"
        fetch(path)
        fetch(f"/v1/audit?task={task['id']}")
        for query in ("completions?limit=1000", "examples?limit=1000", "examples?misfits=true"):
            fetch(f"{path}/{query}")
        for run in fetch(f"{path}/runs")["data"]:
            fetch(f"{path}/runs/{run['id']}")
        for version in fetch(f"{path}/versions")["data"]:
            fetch(f"{path}/versions/{version['number']}/messages")
    return responses


def build_requests(task_id):
    """Yield the route and the body of each request to send to every version of a task."""
    system, opening, texts = INSTRUCTION, [], ["secret7 on shipping"]
    fields = {"tools": traffic.TOOLS} if task_id == "tool-calls" else {}
    if task_id == "misfits":
        system = "Route the ticket to invoices, refunds, shipping or returns."
    if task_id == "templated":
        system = f"{INSTRUCTION} The customer is c999."
        opening = [user("a sample"), {"role": "assistant", "content": "unknown"}]
        texts = ["Please read this ticket: secret7 on shipping (end of the ticket)"]
    if task_id.startswith("retrieval"):
        # These inputs have no tied retrieval scores, whose order would depend on the CPU.
        texts = [traffic.build_product_text(n, traffic.PRODUCTS[n % 24]) for n in (1001, 1002)]

    history = [user("hello"), {"role": "assistant", "content": "Yes?"}]
    for text in texts:
        system_message, last_message = messages(text, system)
        chat = {"model": "small", "messages": [system_message, *opening, last_message]} | fields
        yield "chat/completions", chat
        yield "chat/completions", chat | {"stream": True, "temperature": 0.5}
        yield "chat/completions", chat | {"tools": traffic.TOOLS}
        with_history = [system_message, *opening, *history, last_message]
        yield "chat/completions", chat | {"messages": with_history}
        body = {"model": "small", "instructions": system}
        body["input"] = [*opening, last_message] if opening else text
        yield "responses", body
        yield "responses", body | {"input": [*opening, *history, last_message]}
        tools = [{"type": "function", **tool["function"]} for tool in traffic.TOOLS]
        yield "responses", body | {"tools": tools}
    if task_id in ("live-trial", "holdout"):
        for number in range(12):
            yield "chat/completions", chat | {"user": f"user-{number}"}


def record_relayed_requests(client, backend, responses):
    """Return requests to every version, each with what the backend received for it."""
    records = []
    for task in responses["/v1/tasks"]["data"]:
        numbers = [str(v["number"]) for v in responses[f"/v1/tasks/{task['id']}/versions"]["data"]]
        for pinned_version in [None, *numbers] if numbers else []:
            for route, body in build_requests(task["id"]):
                request = {
                    "task": task["id"],
                    "route": route,
                    "pinned_version": pinned_version,
                    "body": json.dumps(body),
                }
                headers = snapshot.send_recorded_request(client, request)
                assert headers["reason"] != "nearest-unavailable", request
                received = (backend.responses if route == "responses" else backend.chats)[-1].raw
                records.append(request | {"headers": headers, "backend_body": received.decode()})
    return records


def record_interface(checkout):
    reference = (checkout / "docs/reference.md").read_text()

    def list_documented_names(heading):
        section = reference.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        return re.findall(r"^\| `([^`]+)`", section, re.MULTILINE)

    task_setting_names = list_documented_names("A task's settings")
    with tempfile.TemporaryDirectory() as temporary, Backend() as backend:
        directory = Path(temporary)
        backend.answer = interface.build_backend_handler(learner)
        flags = "--backend", backend.url
        with Server(directory, *flags, auth__admin_key=interface.ADMIN_KEY) as server:
            facts = interface.probe_server(
                server.api, backend.url, server.database, directory, task_setting_names
            )
    facts["flags"] = interface.probe_flags(re.findall(r"^### shotcaller (\w+)", reference, re.M))

    # The probes must cover everything that the release documents.
    for route in list_documented_names("Routes"):
        assert "status 200" in facts["routes"][route], route
    for metric in list_documented_names("Metrics"):
        assert {metric, f"{metric}_count"} & set(facts["metrics"]), metric
    for name, values in facts["headers"].items():
        is_reason = f"`{name}`" in (checkout / "docs/api.md").read_text()
        assert not is_reason or f"x-shotcaller-reason: {name}" in values, (name, values)
    settings = tomllib.loads((checkout / "config.toml").read_text())
    document = {"facts": facts, "task_setting_names": task_setting_names, "settings": settings}
    snapshot.INTERFACE_SNAPSHOT_FILE.write_text(json.dumps(document, indent=1) + "\n")
