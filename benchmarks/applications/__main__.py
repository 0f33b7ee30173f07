"""Run each application with default settings, acting only on the task's `waiting_for`.

Requests are built from model-generated word lists. For `library`, start vLLM with
--enable-auto-tool-choice --tool-call-parser hermes
--chat-template benchmarks/applications/tools.jinja
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import fmean

from openai import DefaultHttpxClient, OpenAI

from benchmarks.applications import helpdesk, kitchen, library, orders
from shotcaller import temporary_server
from shotcaller.client.api_client import UNFINISHED_STATUSES

APPLICATIONS = {"helpdesk": helpdesk, "orders": orders, "kitchen": kitchen, "library": library}
CONCURRENCY = 32
TEST_REQUEST_COUNT = 64
MAX_AB_TEST_BATCHES = 10


class ApplicationDriver:
    def __init__(self, api, name):
        self._api, self._task_path, self._application = api, f"/v1/tasks/{name}", APPLICATIONS[name]
        self._sdk = OpenAI(
            base_url=str(api.base_url.join(f"/tasks/{name}/v1")),
            api_key="unused",
            http_client=DefaultHttpxClient(trust_env=False),
        )
        self._model, self._random = self._sdk.models.list().data[0].id, Random(0)

    def send_traffic(self, request_count):
        """Send requests with feedback: the label if the application has one, else a score."""
        samples = [
            self._application.sample_request(self._random, False) for _ in range(request_count)
        ]
        results = self._send_requests(samples, {})
        feedback = [
            {"completion_id": id_} | ({"output": label} if label else {"score": is_correct})
            for (id_, is_correct), (_, label) in zip(results, samples, strict=True)
        ]
        self._api.post("/v1/feedback", json=feedback).raise_for_status()

    def measure_accuracy(self):
        random = Random(1)
        samples = [
            self._application.sample_request(random, True) for _ in range(TEST_REQUEST_COUNT)
        ]
        results = self._send_requests(samples, {"x-shotcaller-log": "false"})
        return round(fmean(is_correct for _, is_correct in results), 2)

    def wait_for_run(self):
        """Wait until no run is due or unfinished, and return the latest run, or {} if none."""
        while True:
            runs, task = self.get_json("/runs")["data"], self.get_json()
            is_due = "next tick" in task["waiting_for"]
            if not is_due and not (runs and runs[0]["status"] in UNFINISHED_STATUSES):
                return runs[0] if runs else {}
            time.sleep(2)

    def run_ab_test(self):
        self._api.patch(self._task_path, json={"trial_share": 0.5}).raise_for_status()
        for _ in range(MAX_AB_TEST_BATCHES):
            self.send_traffic(2 * CONCURRENCY)
            time.sleep(3)
            if not self.get_json()["trial"]:
                return

    def get_json(self, subpath=""):
        return self._api.get(self._task_path + subpath).raise_for_status().json()

    def _send_requests(self, samples, headers):
        """Return (completion id, whether the output is correct) for each (request, label)."""

        def send_request(sample):
            request, label = sample
            fields = request | {"model": self._model, "temperature": 0, "extra_headers": headers}
            if fields.pop("stream", False):
                with self._sdk.chat.completions.stream(**fields) as stream:
                    completion = stream.until_done().current_completion_snapshot
            else:
                completion = self._sdk.chat.completions.create(**fields)
            return completion.id, self._application.is_correct(completion.choices[0].message, label)

        with ThreadPoolExecutor(CONCURRENCY) as executor:
            return [send_request(samples[0]), *executor.map(send_request, samples[1:])]


def run_benchmark(driver, request_count):
    accuracy_before = driver.measure_accuracy()
    driver.send_traffic(request_count)
    run = driver.wait_for_run()
    if run.get("awaits") == "trial":
        driver.run_ab_test()
        run = driver.get_json(f"/runs/{run['id']}")
    task, versions = driver.get_json(), driver.get_json("/versions")["data"]
    return {
        "accuracy_before": accuracy_before,
        "accuracy_after": driver.measure_accuracy() if task["active_version"] else accuracy_before,
        **{key: run.get(key) for key in ("status", "reason", "notes", "spent")},
        **{key: task[key] for key in ("instruction", "scorer", "waiting_for", "advice")},
        "blocks": [
            {key: version[key] for key in ("instruction", "examples")} for version in versions
        ],
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.applications", description=__doc__)
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument("--only", nargs="+", choices=APPLICATIONS, default=list(APPLICATIONS))
    parser.add_argument("--requests", type=int, default=150, help="requests that get feedback")
    parser.add_argument("--time-limit-seconds", default="600")
    options = parser.parse_args()
    settings = {"SHOTCALLER_OPTIMIZER__TIME_LIMIT_SECONDS": options.time_limit_seconds}
    for name in options.only:
        with temporary_server.run_temporary_server(["--backend", options.backend], settings) as api:
            result = run_benchmark(ApplicationDriver(api, name), options.requests)
            print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
