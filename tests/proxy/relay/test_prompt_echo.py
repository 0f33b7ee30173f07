import pytest

from tests.support.server import make_messages

ECHO_FIELDS = (
    *("echo", "verbose", "prompt_logprobs", "return_prompt_text", "return_token_ids"),
    *("enable_response_messages", "return_prompt_token_ids", "return_hidden_states"),
)


@pytest.mark.parametrize(
    ("route", "prompt"),
    [("chat/completions", {"messages": make_messages("hi")}), ("responses", {"input": "hi"})],
)
def test_request_that_can_read_the_prompt_gets_no_block(backend, task, route, prompt):
    task.create_version([{"input": "private demonstration", "output": "billing"}])
    for name in ECHO_FIELDS:
        for value, expected_reason in ((True, "asks-for-prompt"), (False, None)):
            body = {"model": "small", name: value} | prompt
            response = task.api.post(f"/tasks/{task.name}/v1/{route}", json=body)
            assert response.headers.get("x-shotcaller-reason") == expected_reason, name
            forwarded = [call for call in backend.requests if call.path == f"/v1/{route}"][-1]
            assert (b"private demonstration" in forwarded.raw_body) is not value
