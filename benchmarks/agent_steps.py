"""Optimize on an agent's episodes, and score the steps that have a tool result in their history."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.conversations import (
    create_parser,
    optimize_task,
    sample_conversations,
    start_server,
)
from optimizer.scorers.base import ScorerInput
from optimizer.scorers.tool_call import score_tool_calls
from shotcaller.client.api_client import ApiClient

MAX_TOKENS, CONCURRENCY, BOOTSTRAP_SAMPLE_COUNT = 120, 32, 2000


class Totals(NamedTuple):
    """The sums over an episode's steps."""

    call_steps: float
    calls_chosen: float
    argument_score: float
    reply_steps: float
    replies_chosen: float


METRICS = {
    "Calls where it should": lambda t: t.calls_chosen / t.call_steps,
    "Replies where it should": lambda t: t.replies_chosen / t.reply_steps,
    "Mean of the two": lambda t: (
        (t.calls_chosen / t.call_steps + t.replies_chosen / t.reply_steps) / 2
    ),
    "Right choice, all steps": lambda t: (
        (t.calls_chosen + t.replies_chosen) / (t.call_steps + t.reply_steps)
    ),
    "Argument F1": lambda t: t.argument_score / t.call_steps,
}


def score_step(expected, actual):
    if not expected.get("tool_calls"):
        return Totals(0, 0, 0, 1, not actual.get("tool_calls") and bool(actual["content"]))
    if not actual.get("tool_calls"):
        return Totals(1, 0, 0, 0, 0)
    output, label = json.dumps(actual["tool_calls"]), json.dumps(expected["tool_calls"])
    return Totals(1, 1, score_tool_calls(ScorerInput("", output, (label,))), 0, 0)


def score_episodes(http, task_id, rows):
    """Return a row of `Totals` for each episode. Every step has the dataset's own history."""
    model = http.get("/v1/models").json()["data"][0]["id"]

    def score_episode(row):
        messages, totals = row["messages"], np.zeros(len(Totals._fields))
        for index, expected in enumerate(messages):
            history = messages[:index]
            if expected["role"] == "assistant" and any(m["role"] == "tool" for m in history):
                body = {"model": model, "messages": history, "tools": row["tools"]}
                body |= {"temperature": 0, "max_tokens": MAX_TOKENS}
                response = http.post(f"/tasks/{task_id}/v1/chat/completions", json=body)
                actual = response.raise_for_status().json()["choices"][0]["message"]
                totals += score_step(expected, actual)
        return totals

    with ThreadPoolExecutor(CONCURRENCY) as executor:
        return np.array(list(executor.map(score_episode, rows)))


def print_gains(baseline, candidate):
    """The intervals are from a paired bootstrap over episodes."""
    size = BOOTSTRAP_SAMPLE_COUNT, len(baseline)
    indexes = np.random.default_rng(0).integers(len(baseline), size=size)
    print(Totals(*candidate.sum(axis=0).tolist()))
    for name, metric in METRICS.items():
        before, after = (100 * metric(Totals(*rows.sum(axis=0))) for rows in (baseline, candidate))
        samples = [
            100 * metric(Totals(*rows[indexes].sum(axis=1).T)) for rows in (baseline, candidate)
        ]
        low, high = np.nanpercentile(samples[1] - samples[0], [2.5, 97.5])
        gain = f"{after - before:+.0f} ({low:.0f} to {high:.0f})"
        print(f"| {name} | {before:.0f} | {after:.0f} | {gain} |")


def main():
    parser = create_parser(__doc__)
    sharing = ["private", "shared"]
    parser.add_argument("--sharing", nargs="+", choices=sharing, default=sharing)
    options = parser.parse_args()
    rows = sample_conversations(options.dataset, "test.jsonl", options.test_rows)
    with start_server(options) as http:
        baseline = None
        for task_id in options.sharing:
            optimize_task(ApiClient(http), task_id, options, task_id == "shared")
            if baseline is None:
                baseline = score_episodes(http, "baseline", rows)
            print_gains(baseline, score_episodes(http, task_id, rows))


if __name__ == "__main__":
    main()
