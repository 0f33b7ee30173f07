"""The metrics that are read from the database at each scrape, and so are equal on all replicas."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session

from core.settings import OptimizerSettings
from optimizer.lifecycle.daily_quota import DailyQuota
from proxy.metrics.request_metrics import MAX_TASK_LABELS
from store import audit, runs, tasks, usage, versions, workers
from store.database import Database
from store.evidence import GateEvidence

_VERSION_ACTIONS = ("promoted", "rolled-back", "withdrawn")
_OTHER_TASKS = "other"

Samples = Mapping[tuple[str, ...], float]


class DatabaseCollector(Collector):
    def __init__(self, database: Database, settings: OptimizerSettings) -> None:
        self._database, self._settings = database, settings

    def collect(self) -> list[Metric]:
        try:
            with self._database.read() as session:
                metrics = [*self._collect_run_metrics(session), *_collect_task_metrics(session)]
        except SQLAlchemyError:
            # The request metrics must stay available during a database outage.
            metrics = []
        description = "1 if the database responded, else 0."
        return [*metrics, _build_gauge("database_up", description, {(): bool(metrics)})]

    def _collect_run_metrics(self, session: Session) -> Iterator[Metric]:
        counts: Samples = {(status,): n for status, n in runs.count_by_status(session).items()}
        yield _build_gauge("runs", "Stored runs, by status.", counts, ["status"])
        description = "Workers that sent a heartbeat in the last 30 seconds."
        yield _build_gauge("workers", description, {(): workers.count_alive(session)})
        remaining_tokens = DailyQuota.load(session, self._settings).remaining_tokens
        description = "Tokens that remain of the daily budget."
        yield _build_gauge("budget_left_tokens", description, {(): remaining_tokens})
        for measure, description in (
            ("tokens", "Tokens used by runs."),
            ("waited_seconds", "Time that runs waited for live traffic or for the backend."),
        ):
            total = usage.sum_usage(session, measure)
            yield CounterMetricFamily(f"shotcaller_run_{measure}", description, total)


def _collect_task_metrics(session: Session) -> Iterator[Metric]:
    summaries = tasks.list_summaries(session, MAX_TASK_LABELS)
    task_ids = [task_id for task_id, *_ in summaries]
    example_counts = Counter[tuple[str, ...]]({(task,): count for task, count, _ in summaries})
    if other_count := tasks.count_examples(session) - example_counts.total():
        example_counts[_OTHER_TASKS,] += other_count
    yield _build_gauge("examples", "Stored examples, by task.", example_counts, ["task"])
    numbers: Samples = {(task,): number or 0 for task, _, number in summaries}
    description = "The active version, by task. It is 0 for no block."
    yield _build_gauge("active_version", description, numbers, ["task"])

    evidence_by_task = versions.get_active_evidence(session, task_ids)
    gains: Samples = {(task,): evidence.gain or 0 for task, evidence in evidence_by_task.items()}
    description = "The active version's gain over its baseline, by task."
    yield _build_gauge("proven_gain", description, gains, ["task"])
    token_counts: Samples = {
        (task, token_type): count
        for task, evidence in evidence_by_task.items()
        if isinstance(evidence, GateEvidence)
        for token_type, count in evidence.tokens_added.model_dump().items()
    }
    description = "Cached and uncached tokens that the active version adds, by task."
    yield _build_gauge("block_tokens", description, token_counts, ["task", "kind"])
    yield _collect_version_changes(session, task_ids)


def _collect_version_changes(session: Session, task_ids: Sequence[str]) -> Metric:
    """Count the audited version changes, with a series for the first tasks that had one.

    The audit log outlives a task, so a deletion neither lowers a series nor moves a count between
    series. Tasks in `task_ids` get the unused labels, so that their series start at 0.
    """
    audited_counts = audit.count_by_task(session, _VERSION_ACTIONS)
    ordered_ids = dict.fromkeys([*(task for task, _ in audited_counts), *task_ids])
    task_labels = {*list(ordered_ids)[:MAX_TASK_LABELS], _OTHER_TASKS}
    counts = Counter({(task, action): 0 for task in task_labels for action in _VERSION_ACTIONS})
    for (task, action), count in audited_counts.items():
        counts[task if task in task_labels else _OTHER_TASKS, action] += count
    family = CounterMetricFamily(
        "shotcaller_version_changes",
        "Promotions, rollbacks and revocations, by task.",
        labels=["task", "action"],
    )
    for labels, count in counts.items():
        family.add_metric(labels, count)
    return family


def _build_gauge(
    name: str, description: str, samples: Samples, labels: Sequence[str] = ()
) -> Metric:
    family = GaugeMetricFamily(f"shotcaller_{name}", description, labels=labels)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family
