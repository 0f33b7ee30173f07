"""A server as a cluster exposes it: under a prefix, to other origins, and with a metrics key."""

import subprocess
import tomllib

import pytest

from core.errors import SetupError
from core.settings import load_settings
from proxy.auth import validate_exposure
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import (
    CHAT_PATH,
    COMMAND,
    Server,
    build_environment,
    get_error_message,
    make_messages,
)

ORIGIN, PREFIX = "https://app.example.com", "/tools/shotcaller"
CHAT_BODY = {"model": "small", "messages": make_messages("hi")}
PREFLIGHT_HEADERS = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-task-id",
}


@pytest.fixture(scope="module")
def gateway(shared_backend, tmp_path_factory):
    settings = {
        "server__root_path": "tools/shotcaller/",
        "server__cors_origins": "HTTPS://App.example.com:443/, http://localhost:5173",
        "auth__admin_key": "admin",
        "auth__app_key": "app",
        "auth__metrics_key": "metrics",
        "auth__keys__next__key": "next-metrics",
        "auth__keys__next__role": "metrics",
    }
    flags = "--backend", shared_backend.url, "--no-worker"
    with Server(tmp_path_factory.mktemp("gateway"), *flags, **settings) as running_server:
        yield running_server


def build_auth_headers(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize("key", ["metrics", "next-metrics"])
def test_metrics_key_grants_only_the_metrics(gateway, backend, key):
    assert "shotcaller_workers" in gateway.api.get("/metrics", headers=build_auth_headers(key)).text
    for method, path in (
        ("POST", CHAT_PATH),
        ("GET", "/v1/models"),
        ("POST", "/v1/feedback"),
        ("GET", "/v1/tasks"),
        ("GET", "/v1/audit"),
    ):
        response = gateway.api.request(method, path, headers=build_auth_headers(key))
        assert "only for GET /metrics" in get_error_message(response, 403)
    assert gateway.api.get("/", headers=build_auth_headers(key)).status_code == 403
    assert gateway.api.post("/console/sign-in", data={"key": key}).status_code in (401, 403)
    assert "metrics key" in get_error_message(
        gateway.api.get("/metrics", headers=build_auth_headers("app")), 403
    )
    assert backend.requests == []


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_routes_work_with_and_without_the_root_path(gateway, backend, prefix):
    response = gateway.api.post(
        f"{prefix}/tasks/a{CHAT_PATH}", json=CHAT_BODY, headers=build_auth_headers("app")
    )
    assert response.headers["x-shotcaller-version"] == "none"
    assert len(backend.chat_requests) == 1
    assert gateway.api.get(f"{prefix}/healthz").is_success
    assert gateway.api.get(f"{prefix}/v1/tasks", headers=build_auth_headers("admin")).is_success
    get_error_message(gateway.api.get(f"{prefix}/v1/tasks", headers=build_auth_headers("app")), 403)
    assert gateway.api.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": PREFIX}]


def test_command_calls_a_server_under_its_root_path(gateway):
    command = [*COMMAND, "tasks", "--json", "--url", gateway.url + PREFIX]
    subprocess.run(command, env=build_environment(auth__admin_key="admin"), check=True)


def test_listed_origin_can_read_responses_and_errors(gateway, backend):
    origin = {"origin": ORIGIN}
    preflight = gateway.api.options(PREFIX + CHAT_PATH, headers=PREFLIGHT_HEADERS | origin)
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-task-id"
    responses = [
        preflight,
        gateway.api.post(CHAT_PATH, json=CHAT_BODY, headers=origin),
        gateway.api.get("/v1/tasks", headers=origin | build_auth_headers("admin")),
        gateway.api.post(
            CHAT_PATH, json=CHAT_BODY | {"stream": True}, headers=origin | build_auth_headers("app")
        ),
    ]
    assert [response.status_code for response in responses] == [200, 401, 200, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {ORIGIN}
    assert "x-request-id" in responses[-1].headers["access-control-expose-headers"]
    assert "origin" not in backend.chat_requests[0].headers


def test_unlisted_origin_is_refused_with_the_name_of_the_setting(gateway, server):
    origin = {"origin": f"{ORIGIN}.example.org"}
    for api in (gateway.api, server.api):
        preflight = api.options(CHAT_PATH, headers=PREFLIGHT_HEADERS | origin)
        assert "server.cors_origins" in get_error_message(preflight, 403)
        assert "access-control-allow-origin" not in preflight.headers
        response = api.get("/v1/tasks", headers=origin | build_auth_headers("admin"))
        assert "access-control-allow-origin" not in response.headers


def test_server_without_keys_admits_a_listed_origin_except_to_the_console(tmp_path, backend):
    flags = "--backend", backend.url, "--no-worker"
    with Server(tmp_path, *flags, server__cors_origins=f'["{ORIGIN}"]') as server:
        headers = {"origin": ORIGIN, "sec-fetch-site": "cross-site"}
        assert server.api.post(CHAT_PATH, json=CHAT_BODY, headers=headers).is_success
        assert server.api.get("/", headers=headers).status_code == 403
        get_error_message(server.api.get("/v1/tasks", headers=headers | {"origin": "null"}), 403)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"server": {"root_path": "/v1"}}, "server.root_path: must not start with /v1"),
        ({"server": {"root_path": "/a/../b"}}, "server.root_path: must be a URL path"),
        ({"server": {"cors_origins": [f"{ORIGIN}/page"]}}, "origin without a path"),
        ({"server": {"cors_origins": ["*"]}}, "server.cors_origins needs keys"),
        ({"logging": {"format": "xml"}}, "logging.format: Input should be 'text' or 'json'"),
        ({"sever": {"port": 1}}, "sever: unknown name. Valid names: database, server, backend"),
        ({"auth": {"keys": {"a": {"key": "k", "rol": "canary"}}}}, "names: key, role, prefix"),
        ({"webhook": {"url": "https://host:canary"}}, "webhook.url: must be an HTTP"),
        ({"auth": {"keys": {"a": {"key": "k", "role": "metrics", "prefix": "a"}}}}, "no prefix"),
    ],
)
def test_invalid_setting_is_rejected(settings, expected_message):
    with pytest.raises(SetupError, match=expected_message) as error:
        validate_exposure(load_settings(None, settings))
    assert "canary" not in str(error.value)


def test_version_flag_prints_the_release():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    output = subprocess.check_output([*COMMAND, "--version"], text=True)
    assert output == f"shotcaller {project['version']}\n"
