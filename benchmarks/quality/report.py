"""Aggregation of results into a Markdown table and a plot."""

import math
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.stats import bootstrap

from benchmarks.quality.baselines import NO_BLOCK

COLUMNS = (
    *("Dataset", "Scorer", "Test rows", "Method", "Test score", "Gain", "Run status"),
    *("Calls", "Uncached tokens", "Generated tokens"),
)
USAGE_AXES = ("calls", "uncached prompt tokens", "generated tokens")


def compute_mean_and_interval(values):
    """Return the mean of `values` and the bounds of its 95% bootstrap interval, in points."""
    points = np.array(values) * 100
    if np.ptp(points) == 0:
        return points[0], points[0], points[0]
    bounds = bootstrap([points], np.mean, method="percentile", rng=0).confidence_interval
    return points.mean(), bounds.low, bounds.high


class MethodSummary(NamedTuple):
    """The results of one method on one dataset, aggregated over seeds."""

    dataset_name: str
    scorer: str
    method: str
    scores: list
    gains: list | None
    """Over `NO_BLOCK`, if that was measured."""
    statuses: list
    usage: list

    @classmethod
    def from_results(cls, results, no_block_scores):
        """Aggregate `results`. `no_block_scores` is keyed by (dataset name, seed)."""
        scores = np.concatenate([result["scores"] for result in results])
        keys = [(result["set"], result["conditions"]["seed"]) for result in results]
        gains = None
        if all(key in no_block_scores for key in keys):
            gains = scores - np.concatenate([no_block_scores[key] for key in keys])
        return cls(
            *(results[0][key] for key in ("set", "scorer", "method")),
            scores,
            gains,
            list(dict.fromkeys(result.get("status", "") for result in results)),
            np.mean([extract_usage(result) for result in results], axis=0),
        )


def extract_usage(result):
    """Return one value for each of `USAGE_AXES`."""
    usage = defaultdict(int, result["spent"])
    uncached_tokens = usage["prompt_tokens"] - usage["cached_tokens"]
    return usage["calls"], uncached_tokens, usage["completion_tokens"]


def summarize_by_dataset(results):
    """Return a list of `MethodSummary` for each dataset, with `NO_BLOCK` first."""

    def get_sort_key(result):
        return result["set"], result["method"] != NO_BLOCK, result["method"]

    no_block_scores = {
        (result["set"], result["conditions"]["seed"]): result["scores"]
        for result in results
        if result["method"] == NO_BLOCK
    }
    summaries = [
        MethodSummary.from_results(list(group), no_block_scores)
        for _, group in groupby(sorted(results, key=get_sort_key), get_sort_key)
    ]
    return [list(group) for _, group in groupby(summaries, lambda summary: summary.dataset_name)]


def format_table(results):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for summaries in summarize_by_dataset(results):
        for summary in summaries:
            is_first = summary is summaries[0]
            cells = [f"`{summary.dataset_name}`", summary.scorer] if is_first else ["", ""]
            score = "{:.1f} ({:.0f} to {:.0f})".format(*compute_mean_and_interval(summary.scores))
            gain = ""
            if summary.gains is not None and summary.gains.any():
                gain = "{:+.1f} ({:.1f} to {:.1f})".format(
                    *compute_mean_and_interval(summary.gains)
                )
            cells += [len(summary.scores), summary.method, score, gain, ", ".join(summary.statuses)]
            rows.append(cells + [f"{amount:,.0f}" for amount in summary.usage])
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in rows)


def save_plot(results, path):
    summaries_by_dataset = summarize_by_dataset(results)
    dataset_count = len(summaries_by_dataset)
    methods = sorted({result["method"] for result in results})
    figure = Figure(figsize=(10, 1.7 * dataset_count + 1), layout="constrained")
    grid = figure.subplots(
        dataset_count, len(USAGE_AXES), sharey="row", sharex="col", squeeze=False
    )
    handles = {}
    for row_axes, summaries in zip(grid, summaries_by_dataset, strict=True):
        row_axes[0].set_ylabel(f"{summaries[0].dataset_name}\n{summaries[0].scorer}")
        for summary in summaries:
            mean, low, high = compute_mean_and_interval(summary.scores)
            errors, color = [[mean - low], [high - mean]], f"C{methods.index(summary.method)}"
            for axes, amount in zip(row_axes, summary.usage, strict=True):
                handles[summary.method] = axes.errorbar(amount, mean, errors, fmt="o", color=color)
    for axes, axis_label in zip(grid[-1], USAGE_AXES, strict=True):
        axes.set_xlabel(axis_label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    column_count = math.ceil(len(handles) / 2)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=column_count)
    figure.savefig(path, dpi=80)
