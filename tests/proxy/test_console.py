"""Operates the console in Chromium, behind nginx, under a path prefix."""

import json

import pytest
from playwright.sync_api import expect

from optimizer.services.schemas.tasks import UpdateTaskRequest
from tests.optimizer.gate.test_biased_feedback import send_corrections
from tests.support.browser import CHROMIUM, ConsoleTab, open_browser_context
from tests.support.nginx import NGINX, run_nginx
from tests.support.orders import ORDER_FORMAT
from tests.support.responders import make_rule_based_responder
from tests.support.server import Server, Task, make_tickets

pytestmark = pytest.mark.skipif(not (CHROMIUM and NGINX), reason="needs Chromium and nginx")

ROOT_PATH = "/llm"
HTML_PAYLOAD = "<img src=x onerror=alert(1)><b>bold</b> on billing"


@pytest.fixture(scope="module")
def server(shared_backend, tmp_path_factory):
    settings = {"auth__admin_key": "boss", "auth__app_key": "app", "server__root_path": ROOT_PATH}
    directory = tmp_path_factory.mktemp("console")
    with Server(directory, "--backend", shared_backend.url, **settings) as running_server:
        running_server.api.headers["authorization"] = "Bearer boss"
        yield running_server
    assert "Traceback" not in running_server.log_path.read_text()


@pytest.fixture(scope="module")
def browser(server, tmp_path_factory):
    """Return a browser context, and the console's URL."""
    directory = tmp_path_factory.mktemp("nginx")
    with run_nginx(directory, server.url, ROOT_PATH) as url, open_browser_context() as context:
        yield context, url


@pytest.fixture
def open_tab(browser):
    context, url = browser
    context.request.post(f"{url}/console/sign-in", form={"key": "boss"}, max_redirects=0)
    tabs = []

    def open_console_tab():
        tabs.append(ConsoleTab(context, url))
        return tabs[-1]

    yield open_console_tab
    for tab in tabs:
        tab.page.close()
    assert [error for tab in tabs for error in tab.errors] == []


@pytest.fixture
def tab(open_tab):
    return open_tab()


@pytest.fixture
def task(server, backend, task_name):
    yield create_task(server, task_name)
    server.stop_runs()


def create_task(server, name):
    task = Task(server, name)
    task.sdk.api_key = "app"
    task.update_settings()
    return task


def send_requests(task, texts, **fields):
    for text in texts:
        task.send_chat(text, **fields)
    task.wait_for_completions(len(texts))


def list_outputs(task):
    return [example["output"] for example in task.list_items("examples")]


def test_deep_link_survives_sign_in_and_cookie_is_limited_to_the_prefix(browser, tab, task):
    context, url = browser
    context.clear_cookies()
    assert tab.open_task(task, "/examples?q=kettle").status == 401
    tab.fill_field("Admin key", "app")
    tab.click_button("Sign in")
    tab.expect_alert("no admin key")
    tab.fill_field("Admin key", "boss")
    tab.press_and_navigate("Enter")
    assert tab.page.url == f"{url}/console/tasks/{task.name}/examples?q=kettle"
    assert [cookie["path"] for cookie in context.cookies()] == [ROOT_PATH]
    tab.open_path("/console")
    assert tab.page.url == f"{url}/"
    tab.click_and_navigate("Sign out")
    tab.expect_text("Sign in", "h1")
    assert context.cookies() == []


def test_uploaded_label_is_previewed_found_corrected_shared_and_deleted(tab, task):
    rows = make_tickets(120)
    rows[7] = {"input": f"Überfällige {HTML_PAYLOAD}", "output": "returns"}
    content = "text,label\n" + "".join(f"{row['input']},{row['output']}\n" for row in rows)
    tab.open_task(task, "/upload")
    file = {"name": "a.csv", "mimeType": "text/csv", "buffer": content.encode()}
    tab.page.locator("[type=file]").set_input_files(file)
    tab.page.get_by_label("No, only score").check()
    tab.click_button("Preview")
    tab.expect_text("Input, from “text”", "#result")
    assert list_outputs(task) == []
    tab.click_and_navigate("Store as private")
    tab.page.reload()
    tab.expect_text("120 added")

    tab.page.get_by_role("searchbox").fill("ÜBERFÄLLIGE")
    tab.press_and_navigate("Enter")
    expect(tab.page.locator("td a")).to_have_text([rows[7]["input"]])
    tab.click_and_navigate(rows[7]["input"])
    tab.page.keyboard.type("bil")
    tab.press_and_navigate("Enter")
    tab.click_and_navigate("Share")
    example = task.list_items("examples")[7]
    assert (example["output"], example["shareable"]) == ("billing", True)
    tab.click_and_navigate("Delete")
    tab.expect_text("119 labels", "h1")


def test_search_continues_until_it_reaches_the_oldest_label(tab, task):
    task.upload_examples([{"input": "needle", "output": "billing"}, *make_tickets(5100)])
    tab.open_task(task, "/examples?q=needle")
    expect(tab.page.locator("td a")).to_have_text(["needle"])


def test_label_is_saved_once_shown_and_undone(tab, task):
    send_requests(task, ["older on returns", *[HTML_PAYLOAD] * 5])
    tab.open_task(task, "/label")
    tab.expect_text("2 waiting", "#counts")
    tab.page.keyboard.type("abs 123")
    with tab.page.expect_navigation():
        tab.page.get_by_role("button", name="Accept").dblclick()
    tab.expect_text(f"Saved no idea for “{HTML_PAYLOAD}”", "[role=status]")
    tab.expect_text("1 waiting · 1 label so far", "#counts")
    assert list_outputs(task) == ["no idea"]

    tab.click_and_navigate("Undo")
    expect(tab.page.locator("[data-role=user]")).to_have_text(HTML_PAYLOAD)
    assert list_outputs(task) == []
    assert [row["label"] for row in task.list_items("completions")] == [None] * 6
    for _ in range(2):
        tab.click_and_navigate("Skip")
    tab.expect_text("You skipped 2 requests")


def test_json_output_is_edited_and_checked_against_its_schema(tab, task, backend):
    order = {"item": "kettle " * 100 + "lid", "count": 1}
    backend.respond = lambda body: json.dumps(order)
    send_requests(task, ["two kettles"], response_format=ORDER_FORMAT)
    tab.open_task(task, "/label")
    tab.expect_text('lid"', ".output")
    editor = tab.page.get_by_label("Label", exact=True)
    text = editor.input_value()
    for count, expected_error in (("2,", "not valid JSON"), ('"two"', "$.count must satisfy")):
        editor.fill(text.replace('"count": 1', f'"count": {count}'))
        tab.click_button("Save")
        tab.expect_alert(expected_error)
        assert count in editor.input_value()
    editor.fill(text.replace('"count": 1', '"count": 2'))
    tab.press_and_navigate("Control+Enter")
    assert list_outputs(task) == [json.dumps(order | {"count": 2})]


def test_all_of_40_classes_are_completed_and_a_typo_needs_confirmation(tab, task):
    classes = [f"{noun} {problem}" for noun in "abcdefgh" for problem in "vwxyz"]
    task.upload_examples([{"input": f"row {n}", "output": classes[n % 40]} for n in range(80)])
    history = [{"role": role, "content": "chat " * 60} for role in ("user", "assistant") * 15]
    for text in ("second question", "first question"):
        task.send_chat(messages=[*history, {"role": "user", "content": text}])
    task.wait_for_completions(2)
    tab.open_task(task, "/label")
    expect(tab.page.get_by_text("first question")).to_be_in_viewport()
    buttons = tab.page.locator("#classes").get_by_role("button")
    expect(buttons).to_have_text(classes)
    tab.page.keyboard.type("h ")
    expect(buttons).to_have_text(classes[-5:])
    tab.page.keyboard.type("Z")
    tab.press_and_navigate("Enter")

    tab.page.keyboard.type("h zz\n")
    tab.expect_alert("Did you mean “h z”?")
    assert list_outputs(task)[80:] == ["h z"]
    tab.click_and_navigate("Save it anyway")
    assert list_outputs(task)[80:] == ["h z", "h zz"]


def test_every_setting_is_explained_and_saved(tab, task):
    values = {"model": "small", "instruction": "One.\nTwo.", "classes": ["a, b", "c"]}
    values |= {"scorer": "judge", "method": "piast", "teacher": "large", "promotion": "manual"}
    values |= {"budget_tokens": 5000, "max_block_tokens": 300, "retention_days": 1.5}
    values |= {"trial_share": 0.2, "holdout_share": 0.1, "log_share": 0.5}
    tab.open_task(task, "/settings")
    tab.fill_field("instruction", "  ")
    tab.click_button("Save")
    tab.expect_alert("The field instruction has only whitespace.")

    names = [field.alias or name for name, field in UpdateTaskRequest.model_fields.items()]
    for name in names:
        control = tab.page.get_by_label(name, exact=True)
        assert len(tab.page.locator(f"[id='{name}.description']").inner_text()) > 20
        is_select = control.evaluate("element => element.matches('select')")
        value = values.setdefault(name, True if is_select else "Some text.")
        text = "\n".join(value) if isinstance(value, list) else str(value)
        control.select_option(text.lower()) if is_select else control.fill(text)
    tab.click_and_navigate("Save")
    assert task.get_state().items() >= values.items()
    confirmation = tab.page.get_by_role("status").inner_text()
    assert [name for name in names if name not in confirmation] == []
    tab.expect_text("trial_share = 0.2", "#changes")


def test_one_of_300_tasks_is_found_and_a_failed_run_is_listed_first(tab, server, backend):
    for number in range(300):
        server.api.patch(f"/v1/tasks/fleet-{number:03}", json={}).raise_for_status()
    assert Task(server, "fleet-288").run_to_completion()["status"] == "failed"
    tab.open_path("/")
    tab.page.get_by_role("searchbox").fill("FLEET")
    tab.press_and_navigate("Enter")
    tab.expect_text("300 tasks", "h1")
    expect(tab.page.locator("tr").nth(1)).to_contain_text("fleet-288")
    tab.expect_text("run failed", "td")
    with tab.page.expect_navigation():
        tab.page.get_by_label("Order").select_option("name")
    tab.click_and_navigate("Next")
    tab.expect_text("fleet-050", "td")
    tab.page.get_by_role("searchbox").fill("t-217")
    tab.press_and_navigate("Enter")
    tab.click_and_navigate("fleet-217")
    tab.expect_text("Not yet", "#effect")


@pytest.mark.parametrize(
    ("subpath", "label", "first_value", "second_value"),
    [
        ("/settings", "max_block_tokens", "100", "200"),
        ("/label", "Label", "billing", "returns"),
        ("/examples/{id}", "Label", "billing", "returns"),
    ],
)
def test_second_of_two_tabs_gets_a_conflict_and_keeps_its_input(
    open_tab, task, subpath, label, first_value, second_value
):
    send_requests(task, ["hello"])
    task.upload_examples([{"input": "uploaded", "output": "shipping"}])
    subpath = subpath.format(**task.list_items("examples")[0])
    first_tab, second_tab = open_tab(), open_tab()
    for tab, value in ((first_tab, first_value), (second_tab, second_value)):
        tab.open_task(task, subpath)
        tab.fill_field(label, value)
    first_tab.click_and_navigate("Save")
    second_tab.click_button("Save")
    second_tab.expect_alert("after the page was loaded")
    expect(second_tab.page.get_by_label(label, exact=True)).to_have_value(second_value)
    stored_values = {*list_outputs(task), str(task.get_state()["max_block_tokens"])}
    assert stored_values & {first_value, second_value} == {first_value}


def test_block_is_edited_evaluated_validated_approved_and_rolled_back(open_tab, task):
    task.send_labelled_requests(make_tickets(40))
    task.update_settings(promotion="manual")
    rows = [{"input": HTML_PAYLOAD, "output": "billing"}, {"input": "b", "output": "shipping"}]
    task.create_version(rows, instruction="Name the one right team.", activate=False)
    tab, run_tab = open_tab(), open_tab()
    tab.open_task(task, "/versions/1")
    tab.click_and_navigate("Edit a copy")
    tab.fill_field("Added instruction", "Name the one best team.")
    tab.click_button("Add a demonstration")
    tab.page.keyboard.type("c")
    tab.page.get_by_label("Output").last.fill("returns")
    tab.click_and_navigate("Save as a new version")
    expect(tab.page.locator(".diff .edited :is(del, ins)")).to_have_text(["right", "best"])
    tab.click_and_navigate("Evaluate")
    tab.expect_text("+100 points")
    tab.expect_text("Results by class")

    run_tab.open_task(task, "/versions/2")
    run_tab.click_and_navigate("Send through the gate")
    run_tab.expect_text("Version 3 awaits approval.")
    tab.open_task(task)
    tab.click_and_navigate("Approve version 3")
    tab.expect_text("Yes, +100 points", "#effect")
    run_tab.expect_text("Version 3 is active.")
    tab.fill_field("An input", HTML_PAYLOAD)
    tab.click_button("Try it with and without the block")
    expect(tab.page.locator("#result .output")).to_have_text(["no idea", "billing"])
    tab.click_and_navigate("Roll back")
    run_tab.expect_text("Version 3 was rolled back.")
    assert task.get_state()["active_version"] is None


def test_requested_labels_are_protected_and_their_outcome_is_shown(tab, task, backend):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: n % 8 in (0, 1, 2, 3))
    send_corrections(task, make_tickets(240))
    *label_requests, last_request = task.run_to_completion()["requested_labels"]
    labels = [
        {"completion_id": row["completion_id"], "output": row["input"].split()[-1]}
        for row in label_requests
    ]
    task.api.post("/v1/feedback", json=labels).raise_for_status()
    tab.accepts_confirmations = False
    tab.open_task(task)
    tab.expect_text("Give 1 label", "#next-step")
    tab.click_button("Start a run")
    assert f"has {len(labels)} of its {len(labels) + 1} labels" in tab.confirmations[0]

    tab.click_and_navigate("Label")
    tab.click_and_navigate(last_request["input"].split()[-1])
    tab.expect_text("Version 1 was rejected.", "#run-state")
    tab.open_task(task, "/versions/1")
    tab.expect_text("answers and broke", ".notice.bad")
    tab.click_button("Serve this version")
    assert tab.confirmations[1] == "Version 1 was rejected. Serve it anyway?"
    assert (task.get_state()["active_version"], len(task.list_items("runs"))) == (None, 1)


def test_pages_fit_a_phone_and_show_html_as_text(tab, server, backend):
    task = create_task(server, "n" * 64)
    text = f"{HTML_PAYLOAD} {'w' * 200}"
    backend.respond = lambda body: text
    task.create_version([{"input": text, "output": text}], instruction=text)
    task.update_settings(instruction=text, model=HTML_PAYLOAD)
    send_requests(task, [text, f"{text}!"], metadata={"episode_id": "</title><b>"})
    completion_id = task.list_items("completions")[0]["id"]
    task.send_feedback(completion_id=completion_id, output=text, comment=text)
    example_id = task.list_items("examples")[0]["id"]
    subpaths = ["", "/label", "/examples", f"/examples/{example_id}", "/completions", "/settings"]
    subpaths += ["/episode?id=</title><b>", "/versions", "/versions/1", "/editor?version=1"]
    tab.page.set_viewport_size({"width": 360, "height": 740})
    for path in ["/?q=nnn", *(f"/console/tasks/{task.name}{subpath}" for subpath in subpaths)]:
        assert tab.open_path(path).status == 200
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert tab.page.locator("img, b:text-is('bold')").count() == 0, path
        urls = tab.page.eval_on_selector_all(
            "a, form", "elements => elements.map(element => element.href ?? element.action)"
        )
        assert [url for url in urls if not url.startswith(f"{tab.base_url}/")] == [], path
