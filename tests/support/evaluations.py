"""Starts evaluations through the API."""

from tests.support.server import wait_until


def start_evaluation(task, rows=None, **request):
    path = f"{task.path}/evaluations"
    if rows:
        return task.api.post(f"{path}/file", json=rows).raise_for_status().json()
    return task.api.post(path, json=request).raise_for_status().json()


def run_evaluation(task, rows=None, **request):
    path = f"{task.path}/evaluations/{start_evaluation(task, rows, **request)['id']}"

    def get_finished_evaluation():
        evaluation = task.api.get(path).json()
        return evaluation["status"] not in ("queued", "running") and evaluation

    return wait_until(get_finished_evaluation)
