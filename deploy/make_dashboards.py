"""Generates the JSON in grafana/dashboards. A test fails if those files are out of date."""

from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DataSourceRef, VariableRefresh

OUTPUT_DIRECTORY = Path(__file__).parent / "grafana" / "dashboards"
DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")
TASK_SELECTOR = 'task=~"$task"'


def build_rate_query(name, selector=TASK_SELECTOR, group_by=""):
    return f"sum by ({group_by}) (rate(shotcaller_{name}{{{selector}}}[$__rate_interval]))"


def build_gauge_query(name, selector="", group_by=""):
    """Return a query for a database-backed metric, which every replica reports identically."""
    return f"max by ({group_by}) (shotcaller_{name}{{{selector}}})"


def build_quantile_queries(name, selector=TASK_SELECTOR):
    buckets = build_rate_query(f"{name}_bucket", selector, "le")
    return {
        f"p{percentile}": f"histogram_quantile({percentile / 100}, {buckets})"
        for percentile in (50, 95, 99)
    }


def build_panel(title, unit, queries, description, panel_type=timeseries, span=12):
    panel = (
        panel_type.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .unit(unit)
        .span(span)
    )
    for ref_id, (legend, query) in zip("ABC", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(query).legend_format(legend).ref_id(ref_id))
    return panel.height(8 if panel_type is timeseries else 4)


def build_dashboard(uid, title, panels):
    builder = (
        dashboard.Dashboard(f"Shotcaller: {title}").uid(f"shotcaller-{uid}").tags(["shotcaller"])
    )
    for panel_id, panel in enumerate(panels, start=1):
        builder.with_panel(panel.id(panel_id))
    return builder.refresh("30s").time("now-6h", "now")


def build_task_variable():
    variable = dashboard.QueryVariable("task").label("Task").datasource(DATA_SOURCE)
    return variable.query("label_values(shotcaller_examples, task)").refresh(
        VariableRefresh.ON_TIME_RANGE_CHANGED
    )


def build_traffic_dashboard():
    requests, failed = (
        build_rate_query("requests_total"),
        build_rate_query("requests_total", f'{TASK_SELECTOR}, status=~"5.."'),
    )
    cached, prompt = (
        build_rate_query("tokens_total", f'{TASK_SELECTOR}, kind="{token_type}"')
        for token_type in ("cached", "prompt")
    )
    panels = [
        build_panel(
            "Requests",
            "reqps",
            {"block: {{block}}": build_rate_query("requests_total", group_by="block")},
            "With a block and without.",
        ),
        build_panel(
            "Errors",
            "percentunit",
            {"5xx": f"({failed} or vector(0)) / {requests}"},
            "Broken streams too.",
        ),
        build_panel(
            "Latency", "s", build_quantile_queries("request_duration_seconds"), "To the last byte."
        ),
        build_panel(
            "Time to first token", "s", build_quantile_queries("first_token_seconds"), "Of streams."
        ),
        build_panel(
            "Our overhead",
            "s",
            build_quantile_queries("overhead_seconds", ""),
            "Until the backend is called, for all tasks.",
        ),
        build_panel(
            "Tokens a second",
            "short",
            {"{{kind}}": build_rate_query("tokens_total", group_by="kind")},
            "Of tagged requests.",
        ),
        build_panel(
            "Prefix-cache hits",
            "percentunit",
            {"cached": f"{cached} / {prompt}"},
            "Of prompt tokens.",
        ),
        build_panel(
            "Dropped log rows",
            "short",
            {"a second": build_rate_query("log_dropped_rows_total", "")},
            "They take no feedback.",
        ),
        build_panel(
            "Incomplete blocks",
            "reqps",
            {
                "no retrieved examples": build_rate_query("nearest_missed_total", ""),
                "no prediction": build_rate_query("predictor_missed_total", ""),
            },
            "Requests whose retrieval or predictor was unavailable, for all tasks.",
        ),
        build_panel(
            "Relays",
            "none",
            {
                "scraped": 'sum(up{job="shotcaller"})',
                "connected to the database": "sum(shotcaller_database_up)",
            },
            "A relay without the database serves its last known blocks.",
        ),
    ]
    return build_dashboard("traffic", "traffic", panels).with_variable(
        build_task_variable().include_all(True).all_value(".*")
    )


def build_quality_dashboard():
    total, count = (
        f"sum by (version) (increase(shotcaller_live_score_{part}{{{TASK_SELECTOR}}}[1h]))"
        for part in ("sum", "count")
    )
    gain, version = (
        build_gauge_query("proven_gain", TASK_SELECTOR),
        build_gauge_query("active_version", TASK_SELECTOR),
    )
    panels = [
        build_panel("Active version", "none", {"": version}, "0 is none.", stat, span=6),
        build_panel(
            "Held-out gain", "percentunit", {"": gain}, "Over the version before.", stat, span=6
        ),
        build_panel(
            "Labels",
            "short",
            {"": build_gauge_query("examples", TASK_SELECTOR)},
            "Examples stored.",
            stat,
            span=6,
        ),
        build_panel(
            "Tokens added",
            "short",
            {"{{kind}}": build_gauge_query("block_tokens", TASK_SELECTOR, "kind")},
            "To each request.",
            stat,
            span=6,
        ),
        build_panel(
            "Live score by version",
            "percentunit",
            {"{{version}}": f"{total} / {count}"},
            "Over an hour. It is as fair as the feedback is.",
            span=24,
        ),
        build_panel(
            "Held-out gain over time", "percentunit", {"gain": gain}, "Of the active version."
        ),
        build_panel(
            "New labels a second",
            "short",
            {"{{source}}": build_rate_query("labels_total", group_by="source")},
            "Feedback and uploads.",
        ),
    ]
    changes = (
        f"max by (action) (increase(shotcaller_version_changes_total{{{TASK_SELECTOR}}}[1m])) > 0"
    )
    annotation = (
        dashboard.AnnotationQuery().name("Promotions and rollbacks").datasource(DATA_SOURCE)
    )
    annotation.enable(True).icon_color("green").expr(changes)
    return (
        build_dashboard("quality", "a task's quality", panels)
        .with_variable(build_task_variable())
        .annotation(annotation)
    )


def build_optimizer_dashboard():
    token_rate, wait_rate = (
        f"max(rate(shotcaller_run_{name}_total[$__rate_interval]))"
        for name in ("tokens", "waited_seconds")
    )
    unfinished, finished = (
        build_gauge_query("runs", f'status{operator}"queued|running"', "status")
        for operator in ("=~", "!~")
    )
    panels = [
        build_panel(
            "Workers",
            "none",
            {"": build_gauge_query("workers")},
            "Seen in the last 30 seconds.",
            stat,
        ),
        build_panel(
            "Daily budget left",
            "short",
            {"": build_gauge_query("budget_left_tokens")},
            "In tokens.",
            stat,
        ),
        build_panel("Queue", "none", {"{{status}}": unfinished}, "Runs that have not ended."),
        build_panel("Runs", "none", {"{{status}}": finished}, "All that are stored."),
        build_panel("Tokens a second", "short", {"spent": token_rate}, "By runs, cached or not."),
        build_panel(
            "Backing off",
            "percentunit",
            {"waiting": wait_rate},
            "Time that runs give way to live requests.",
        ),
    ]
    return build_dashboard("optimizer", "the optimizer", panels)


def render_dashboards():
    """Return the JSON text of each dashboard, by output path."""
    encoder = JSONEncoder(sort_keys=True, indent=1)
    dashboards = {
        "traffic": build_traffic_dashboard(),
        "quality": build_quality_dashboard(),
        "optimizer": build_optimizer_dashboard(),
    }
    return {
        OUTPUT_DIRECTORY / f"{name}.json": encoder.encode(builder.build()) + "\n"
        for name, builder in dashboards.items()
    }


if __name__ == "__main__":
    for file, text in render_dashboards().items():
        file.write_text(text)
