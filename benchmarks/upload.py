"""Measure the upload time of CSV files, and the latency of tagged requests during each upload."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shotcaller import temporary_server
from tests.support.fake_backend import FakeBackend
from tests.support.server import make_messages, make_tickets

ROW_COUNTS = (100, 10_000, 100_000)


def time_post(api, path, **request_options):
    """Send a POST request and return its duration in seconds."""
    start_time = time.perf_counter()
    api.post(path, **request_options).raise_for_status()
    return time.perf_counter() - start_time


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    body = {"model": "small", "messages": make_messages("hello")}
    with (
        FakeBackend() as backend,
        temporary_server.run_temporary_server(["--backend", backend.url, "--no-worker"], {}) as api,
    ):
        print("| Rows | Upload (s) | Median request latency (ms) | Maximum (ms) |")
        print("| --- | --- | --- | --- |")
        for index, row_count in enumerate(ROW_COUNTS):
            lines = "".join(f"{row['input']},{row['output']}\n" for row in make_tickets(row_count))
            files, latencies = {"file": ("labels.csv", f"text,label\n{lines}")}, []
            upload_path = f"/v1/tasks/t{index}/examples"
            with ThreadPoolExecutor() as executor:
                upload = executor.submit(time_post, api, upload_path, files=files)
                while not latencies or not upload.done():
                    latencies.append(time_post(api, "/tasks/live/v1/chat/completions", json=body))
                    time.sleep(0.02)
            median_ms, max_ms = np.percentile(latencies, [50, 100]) * 1000
            print(f"| {row_count:,} | {upload.result():.2f} | {median_ms:.0f} | {max_ms:.0f} |")


if __name__ == "__main__":
    main()
