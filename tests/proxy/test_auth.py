import pytest

from tests.support.fake_backend import make_error_response
from tests.support.server import Server, get_error_message, make_messages

CHAT_BODY = {"model": "small", "messages": make_messages("hi")}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"host": "example.com"},
        {"host": "127.0.0.1.example.com"},
    ],
)
def test_cross_origin_request_is_rejected_when_no_keys_are_configured(server, backend, headers):
    assert "keys" in get_error_message(server.api.get("/v1/tasks", headers=headers), 403)
    get_error_message(server.api.post("/v1/chat/completions", json=CHAT_BODY, headers=headers), 403)
    assert backend.requests == []


def test_same_origin_request_forwards_client_key_when_no_keys_are_configured(server, backend):
    headers = {"origin": server.url, "sec-fetch-site": "same-origin", "authorization": "Bearer k"}
    server.api.post("/v1/chat/completions", json=CHAT_BODY, headers=headers).raise_for_status()
    assert backend.chat_requests[0].headers["authorization"] == "Bearer k"


def test_key_authorizes_only_its_role_and_is_never_forwarded_or_logged(tmp_path, backend):
    keys = {"auth__admin_key": "admin-canary", "auth__app_key": "app-canary"}
    with Server(
        tmp_path, "--backend", backend.url, backend__api_key="own-canary", **keys
    ) as server:

        def get_status(path, key, body=None):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            response = server.api.request(
                "POST" if body else "GET", path, json=body, headers=headers
            )
            assert "canary" not in response.text
            return response.status_code

        client_keys = (None, "wrong", "app-canary", "admin-canary")
        label = {"completion_id": "none", "score": 1}
        assert [get_status("/v1/chat/completions", k, CHAT_BODY) for k in client_keys] == [
            401,
            401,
            200,
            200,
        ]
        assert [get_status("/v1/feedback", k, label) for k in client_keys] == [401, 401, 404, 404]
        for path in ("/v1/tasks", "/tasks/a/v1/tasks", "/metrics"):
            assert [get_status(path, key) for key in client_keys] == [401, 401, 403, 200]
        assert get_status("/healthz", None) == get_status("/readyz", None) == 200
        backend.respond = lambda body: make_error_response(500, "broken")
        assert get_status("/v1/chat/completions", "app-canary", CHAT_BODY) == 500
    assert {call.headers["authorization"] for call in backend.requests} == {"Bearer own-canary"}
    assert "canary" not in server.log_path.read_text()


def test_key_prefix_isolates_tasks_between_teams(tmp_path, backend):
    keys = {
        "auth__admin_key": "old",
        "auth__keys__new__key": "new",
        "auth__keys__new__role": "admin",
    }
    for name, role in (("lead", "admin"), ("bot", "app")):
        fields = {"key": name, "role": role, "prefix": "a-"}
        keys |= {f"auth__keys__{name}__{field}": value for field, value in fields.items()}
    with Server(tmp_path, "--backend", backend.url, "--no-worker", **keys) as server:

        def send_request(key, method, path, body=None):
            headers = {"authorization": f"Bearer {key}"}
            return server.api.request(method, path, json=body, headers=headers)

        def send_chat(key, task):
            return send_request(
                key, "POST", f"/tasks/{task}/v1/chat/completions", CHAT_BODY | {"user": "u"}
            )

        team_a_id, other_team_id = (
            send_chat("bot", "a-1").json()["id"],
            send_chat("old", "A-2").json()["id"],
        )
        assert "'a-'" in get_error_message(send_chat("bot", "A-2"), 403)
        labels = [{"completion_id": id_, "score": 1} for id_ in (team_a_id, other_team_id)]
        labels += [{"task": "A-2", "reference_id": "1", "score": 1}]
        assert [
            send_request("bot", "POST", "/v1/feedback", label).status_code for label in labels
        ] == [
            200,
            404,
            403,
        ]
        get_error_message(
            send_request("bot", "POST", "/v1/tasks/a-1/examples?shareable=true", []), 403
        )
        for path in ("/v1/tasks/A-2", "/v1/tasks/A-2/completions", "/metrics"):
            get_error_message(send_request("lead", "GET", path), 403)
        assert [task["id"] for task in send_request("lead", "GET", "/v1/tasks").json()["data"]] == [
            "a-1"
        ]
        send_request("new", "PATCH", "/v1/tasks/A-2", {"paused": True})
        assert send_request("lead", "DELETE", "/v1/users/u").json()["erased"]["completions"] == 1
        actors = [
            [e["by"] for e in send_request(k, "GET", "/v1/audit").json()["data"]]
            for k in ("lead", "old")
        ]
        assert actors == [["lead"], ["lead", "new"]]
