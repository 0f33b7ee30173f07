"""Measure the relay's throughput, latency and memory usage.

Requires two idle cores, wrk, and nginx with its echo module.
"""

import argparse
import os
import re
import resource
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import httpx

from benchmarks.process_stats import get_cpu_ticks, get_memory_megabytes
from benchmarks.relay import gateways
from benchmarks.relay.load import (
    WORKLOADS,
    Workload,
    measure_time_to_first_token,
    run_wrk,
    send_request,
)
from benchmarks.relay.mock_backend import STREAM_CHUNK_COUNT, run_mock_backend
from benchmarks.relay.processes import LOAD_CORE

CONNECTION_COUNT = 64
CONCURRENT_STREAM_COUNT = 1000


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    parser.add_argument(
        "--baseline",
        type=parse_checkout_directory,
        metavar="DIRECTORY",
        help="another checkout of Shotcaller to compare with, run with this Python environment",
    )
    parser.add_argument(
        "--peers",
        type=Path,
        metavar="DIRECTORY",
        help="a virtual environment with tensorzero, vllm-router and litellm",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=gateways.GATEWAY_NAMES,
        help="gateways to measure (default: all that --baseline and --peers make available)",
    )
    parser.add_argument("--seconds", type=int, default=3, help="duration of one measurement")
    parser.add_argument(
        "--rounds", type=int, default=3, help="interleaved repetitions; the median is reported"
    )
    parser.add_argument(
        "--endurance", type=int, default=500_000, help="requests in the soak test; 0 skips it"
    )
    return parser.parse_args()


def parse_checkout_directory(value):
    directory = Path(value).resolve()
    # Without this check, Python would silently import the installed package instead.
    if not (directory / "shotcaller" / "__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{value} does not contain shotcaller/__main__.py")
    return directory


def select_launchers(options):
    launchers = gateways.get_launchers(options.baseline, options.peers)
    names = options.only or list(launchers)
    for name in names:
        if name not in launchers:
            flag = "--baseline" if name == gateways.BASELINE else "--peers"
            raise SystemExit(f"--only {name} requires {flag}.")
    return {name: launchers[name] for name in names}


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*column_names):
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def wait_until_idle(targets):
    """Wait until no gateway uses the CPU.

    All gateways share one core, so the backlog of one would otherwise slow down the next.
    """

    def get_total_ticks():
        return sum(get_cpu_ticks(target.process) for target in targets.values() if target.process)

    previous_ticks = -10
    while (ticks := get_total_ticks()) > previous_ticks + 1:
        previous_ticks = ticks
        time.sleep(0.2)


def run_interleaved(targets, repetition_count, measure):
    """Call `measure` on each gateway in round-robin order, and return the results by name."""
    results = {name: [] for name in targets}
    for _ in range(repetition_count):
        for name, target in targets.items():
            wait_until_idle(targets)
            results[name].append(measure(target))
    return results


def measure_throughput(backend, targets, workload, seconds, repetition_count):
    """Return the median requests per second, by gateway name."""
    results_by_name = run_interleaved(
        targets,
        repetition_count,
        lambda target: run_wrk(backend, target, workload, CONNECTION_COUNT, seconds),
    )
    return {
        name: median(result["requests"] / result["seconds"] for result in results)
        for name, results in results_by_name.items()
    }


def report_throughput(backend, targets, seconds, repetition_count):
    other_names = [name for name in targets if name not in (gateways.DIRECT, gateways.SHOTCALLER)]
    compared_names = other_names if gateways.SHOTCALLER in targets else []
    ratio_headers = (f"{gateways.SHOTCALLER} / {name}" for name in compared_names)
    print_header("Requests per second", *targets, *ratio_headers)
    for title, workload in WORKLOADS.items():
        rates = measure_throughput(backend, targets, workload, seconds, repetition_count)
        ratios = (
            f"{rates[gateways.SHOTCALLER] / rates[name]:.2f}" if rates[name] else ""
            for name in compared_names
        )
        print_row(title, *(f"{rate:,.0f}" for rate in rates.values()), *ratios)


def report_latency(backend, targets, seconds, repetition_count):
    def format_percentiles(workload):
        results_by_name = run_interleaved(
            targets,
            repetition_count,
            lambda target: run_wrk(backend, target, workload, 1, max(seconds // 2, 1)),
        )
        for results in results_by_name.values():
            p50, p99 = (median(result[key] for result in results) for key in ("p50", "p99"))
            yield f"{p50:.2f}, {p99:.2f}"

    print_header("Latency in ms: p50, p99", *targets)
    for title, workload in WORKLOADS.items():
        print_row(title, *format_percentiles(workload))
    workload = Workload(response_mode="stream")
    latencies_by_name = run_interleaved(
        targets,
        repetition_count,
        lambda target: measure_time_to_first_token(backend, target, workload, 1),
    )
    medians = (f"{median(latencies):.2f}" for latencies in latencies_by_name.values())
    print_row("Time to first token, p50", *medians)


def sum_metric(gateway, series_prefix):
    """Return the sum of the series that start with "shotcaller_" and `series_prefix`."""
    metrics_text = httpx.get(gateway.url.replace("/v1", "/metrics"), trust_env=False).text
    values = re.findall(rf"^shotcaller_{series_prefix}\S* (\S+)", metrics_text, re.MULTILINE)
    return int(sum(map(float, values)))


def report_counters(name, gateway):
    series_prefix = f'requests_total{{block="true",status="200",task="{gateways.TASK_ID}"'
    print(
        f"\n{name}: {sum_metric(gateway, series_prefix):,} requests had the prompt block. "
        f"Dropped log rows: {sum_metric(gateway, 'log_dropped_rows_total')}. "
        f"Peak RSS: {get_memory_megabytes(gateway.process, 'VmHWM')} MB."
    )


def run_soak_test(backend, name, gateway, min_request_count):
    request_count, rss_samples = 0, []
    while request_count < min_request_count:
        request_count += run_wrk(backend, gateway, Workload(), CONNECTION_COUNT, 5)["requests"]
        rss_samples.append(get_memory_megabytes(gateway.process))
    print(
        f"\n{name}: ready after {gateway.startup_seconds:.1f} s. "
        f"RSS in MB over {request_count:,} requests: {rss_samples}."
    )
    backend.set_response_mode("slow")
    workload = Workload(response_mode="slow")
    connections = [send_request(gateway, workload) for _ in range(CONCURRENT_STREAM_COUNT)]
    responses = [connection.getresponse() for connection in connections]
    rss_megabytes = get_memory_megabytes(gateway.process)
    complete_count = sum(
        response.read().count(b"data: ") == STREAM_CHUNK_COUNT + 1 for response in responses
    )
    print(
        f"{complete_count} of {CONCURRENT_STREAM_COUNT} concurrent streams completed, "
        f"with an RSS of {rss_megabytes} MB."
    )


def main():
    options = parse_options()
    launchers = select_launchers(options)
    relay_names = [name for name in launchers if name in (gateways.SHOTCALLER, gateways.BASELINE)]
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    os.sched_setaffinity(0, {LOAD_CORE})
    with tempfile.TemporaryDirectory() as directory, run_mock_backend(Path(directory)) as backend:
        with ExitStack() as stack:
            targets = {
                name: stack.enter_context(launch(backend)) for name, launch in launchers.items()
            }
            # Warm-up. The result is discarded.
            measure_throughput(backend, targets, Workload(), seconds=1, repetition_count=1)
            report_throughput(backend, targets, options.seconds, options.rounds)
            report_latency(backend, targets, options.seconds, options.rounds)
            for name in relay_names:
                report_counters(name, targets[name])
        if options.endurance:
            for name in relay_names:
                with launchers[name](backend) as gateway:
                    run_soak_test(backend, name, gateway, options.endurance)
                    report_counters(name, gateway)


if __name__ == "__main__":
    main()
