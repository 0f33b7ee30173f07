"""The timed operations.

Each value of `OPERATIONS` takes a `BenchmarkClient`, does any untimed setup, and returns the
function to time.
"""

import subprocess
from functools import partial
from itertools import count

from tests.support.server import COMMAND, Server, build_environment, make_tickets

TASK_PATH = "/v1/tasks/t0"
CONSOLE_PATH = "/console/tasks/t0"


class BenchmarkClient:
    def __init__(self, server, backend, task_count):
        self._server, self._backend = server, backend
        self._bulk_row_count, self._counter = 10 * task_count, count(1)

    def prepare_request(self, method, path, **options):
        return lambda: self._server.api.request(method, path, **options).raise_for_status()

    def prepare_command(self, *arguments):
        environment = build_environment(url=self._server.url)
        return partial(
            subprocess.run, [*COMMAND, *arguments], env=environment, capture_output=True, check=True
        )

    def prepare_run_page(self):
        return self.prepare_request("GET", f"{CONSOLE_PATH}/runs/{self._list_ids('runs')[0]}")

    def prepare_run_and_cancel(self):
        def start_and_cancel_run():
            run = self.prepare_request("POST", f"{TASK_PATH}/runs")().json()
            self.prepare_request("DELETE", f"{TASK_PATH}/runs/{run['id']}")()

        return start_and_cancel_run

    def prepare_feedback(self, item_count=1):
        output = f"team{next(self._counter)}"
        items = [
            {"completion_id": completion_id, "output": output}
            for completion_id in self._list_ids("completions", item_count)
        ]
        return self.prepare_request("POST", "/v1/feedback", json=items)

    def prepare_bulk_feedback(self):
        return self.prepare_feedback(self._bulk_row_count)

    def prepare_feedback_by_reference(self):
        body = {"task": "t0", "reference_id": 7, "score": 0}
        return self.prepare_request("POST", "/v1/feedback", json=body)

    def prepare_upload(self):
        return self.prepare_request("POST", f"{TASK_PATH}/examples", json=self._make_unique_rows())

    def prepare_example_update(self):
        body = {"output": next(self._counter)}
        return self.prepare_request("PATCH", f"{TASK_PATH}/examples/1", json=body)

    def prepare_row_deletion(self, collection):
        row_id = self._list_ids(collection)[0]
        return self.prepare_request("DELETE", f"{TASK_PATH}/{collection}/{row_id}")

    def prepare_task_deletion(self):
        task_path = "/v1/tasks/temporary"
        self.prepare_request("POST", f"{task_path}/examples", json=self._make_unique_rows())()
        return self.prepare_request("DELETE", task_path)

    def prepare_upload_command(self):
        csv_path = self._server.database_path.with_name("labels.csv")
        lines = (f"{row['input']},{row['output']}\n" for row in self._make_unique_rows())
        csv_path.write_text("text,label\n" + "".join(lines))
        return self.prepare_command("upload", "uploaded", str(csv_path))

    def prepare_doctor_command(self):
        return self.prepare_command(
            "doctor", "--backend", self._backend.url, "--database", self._server.database_url
        )

    def prepare_server_startup(self):
        server = Server(
            self._server.database_path.parent,
            "--backend",
            self._backend.url,
            database_url=self._server.database_url,
        )
        return lambda: server.__enter__().process.kill()

    def _list_ids(self, collection, id_count=1):
        ids = []
        while len(ids) < id_count:
            params = {"limit": min(id_count - len(ids), 1000)} | ({"after": ids[-1]} if ids else {})
            response = self.prepare_request("GET", f"{TASK_PATH}/{collection}", params=params)()
            rows = response.json()["data"]
            assert rows, f"{collection} has {len(ids)} rows, expected at least {id_count}"
            ids += [row["id"] for row in rows]
        return ids

    def _make_unique_rows(self):
        return make_tickets(self._bulk_row_count, start=next(self._counter) * 10**6)


def define_request(method, path, body=None):
    return f"{method} {path}", lambda client: client.prepare_request(method, path, json=body)


def define_command(arguments):
    return f"shotcaller {arguments}", lambda client: client.prepare_command(*arguments.split())


VERSION_BODY = {"examples": make_tickets(16), "activate": True}
COLLECTIONS = ("examples", "completions", "runs", "versions", "versions/1/messages")
GET_PATHS = (
    *("/v1/tasks", TASK_PATH, "/v1/audit", "/metrics", "/readyz"),
    *(f"{TASK_PATH}/{collection}" for collection in COLLECTIONS),
    *("/", CONSOLE_PATH, f"{CONSOLE_PATH}/versions/1", f"{CONSOLE_PATH}/label"),
)
COMMAND_LINES = (
    *("--help", "tasks", "status t0", "versions t0"),
    *("approve t0 1", "export t0", "export t0 --labels csv"),
)
OPERATIONS = dict(
    [
        *(define_request("GET", path) for path in GET_PATHS),
        ("GET a run page", BenchmarkClient.prepare_run_page),
        define_request("PATCH", TASK_PATH, {"max_block_tokens": 1999}),
        define_request("POST", f"{TASK_PATH}/try", {"input": "hello"}),
        define_request("POST", f"{TASK_PATH}/versions", VERSION_BODY),
        define_request("PUT", f"{TASK_PATH}/active", {"version": 1}),
        ("POST and DELETE a run", BenchmarkClient.prepare_run_and_cancel),
        ("Feedback by id", BenchmarkClient.prepare_feedback),
        ("Feedback by reference", BenchmarkClient.prepare_feedback_by_reference),
        ("Bulk feedback", BenchmarkClient.prepare_bulk_feedback),
        ("Upload", BenchmarkClient.prepare_upload),
        ("PATCH an example", BenchmarkClient.prepare_example_update),
        ("DELETE an example", lambda client: client.prepare_row_deletion("examples")),
        ("DELETE a completion", lambda client: client.prepare_row_deletion("completions")),
        define_request("DELETE", "/v1/users/nobody"),
        ("DELETE a task", BenchmarkClient.prepare_task_deletion),
        *map(define_command, COMMAND_LINES),
        ("shotcaller upload", BenchmarkClient.prepare_upload_command),
        ("shotcaller doctor", BenchmarkClient.prepare_doctor_command),
        ("shotcaller serve, until ready", BenchmarkClient.prepare_server_startup),
    ]
)
