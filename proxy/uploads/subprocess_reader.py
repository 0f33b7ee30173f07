"""Reads an upload's records in a child process that has limits on its memory and CPU time.

Readers of workbooks, JSON and CSV can need memory far beyond a file's size, and hold the GIL for
seconds. The child gets the options as one line of JSON on stdin, followed by the file. It writes
one line of JSON for each record, and then one with the report or an error.
"""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from core.errors import InvalidRequestError, TooLargeError
from core.protocol.json_limits import validate_json_structure
from proxy.uploads.column_detection import UploadOptions
from proxy.uploads.read_report import ReadReport
from proxy.uploads.records import read_records
from proxy.uploads.row_mapping import Record

_MAX_MEMORY_BYTES = 640 * 1024 * 1024
_MAX_CPU_SECONDS = 60
_OUT_OF_MEMORY_CODE = 3
# The relay decodes each record in one call that holds the GIL.
_MAX_RECORD_BYTES = 8 * 1024 * 1024
_MAX_RECORD_VALUES = 200_000
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
_RESOURCE_LIMIT_MESSAGE = (
    f"Reading the file takes over {_MAX_MEMORY_BYTES >> 20} MiB of memory or {_MAX_CPU_SECONDS} "
    "seconds of CPU time. Send it in parts, as CSV or JSONL."
)


def read_records_in_subprocess(
    data: bytes, options: UploadOptions, report: ReadReport
) -> Generator[Record, None, None]:
    """Yield what `read_records` yields. Closing the generator kills the child process."""
    # openpyxl imports NumPy, whose BLAS threads would each count towards the memory limit.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OPENBLAS_NUM_THREADS": "1",
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Warnings and tracebacks can quote the file.
        stderr=subprocess.DEVNULL,
        env=environment,
        # Ctrl-C must not end the child while the server drains its requests.
        start_new_session=True,
    ) as child:
        assert child.stdin
        assert child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.writelines([_encode_line(asdict(options)), data])
            result = yield from _receive_records(child.stdout)
            if result is None and (code := child.wait()) >= 0 and code != _OUT_OF_MEMORY_CODE:
                raise RuntimeError(f"The upload reader exited with code {code}.")
        finally:
            child.kill()
    if result is None:
        # The kernel enforces the CPU limit, and a container's memory limit, with a signal.
        raise TooLargeError(_RESOURCE_LIMIT_MESSAGE)
    if "error" in result:
        raise (TooLargeError if result["is_too_large"] else InvalidRequestError)(result["error"])
    vars(report).update(result["report"])


def _receive_records(pipe: IO[bytes]) -> Generator[Record, None, dict[str, Any] | None]:
    """Yield the child's records, and return its last line, or None if it died before that."""
    for line in pipe:
        if not line.endswith(b"\n"):
            break
        message = json.loads(line)
        if isinstance(message, dict):
            return message
        location, value = message
        yield location, value
    return None


def _encode_line(value: object) -> bytes:
    # Unlike msgspec, this preserves NaN and unpaired surrogates, which validation must report.
    return _JSON_ENCODER.encode(value).encode(errors="surrogatepass") + b"\n"


def _encode_record(record: Record) -> bytes:
    line = _encode_line(record)
    if len(line) > _MAX_RECORD_BYTES:
        raise TooLargeError(f"{record[0]}: the row is over {_MAX_RECORD_BYTES >> 20} MiB.")
    try:
        validate_json_structure(line, _MAX_RECORD_VALUES)
    except TooLargeError as error:
        raise TooLargeError(f"{record[0]}: {error}") from None
    return line


def _limit_resources() -> None:
    for resource_id, limit in (
        (resource.RLIMIT_DATA, _MAX_MEMORY_BYTES),
        (resource.RLIMIT_CPU, _MAX_CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        # This fails if the inherited limit is lower, or the system does not support it.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource_id, (limit, limit))
    # If a container runs out of memory, Linux kills this process instead of the relay.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _write_records(source: IO[bytes], destination: IO[bytes]) -> None:
    options = UploadOptions(**json.loads(source.readline()))
    report = ReadReport()
    result: dict[str, Any] = {"report": vars(report)}
    try:
        destination.writelines(map(_encode_record, read_records(source.read(), options, report)))
    except (InvalidRequestError, TooLargeError) as error:
        result = {"error": str(error), "is_too_large": isinstance(error, TooLargeError)}
    destination.write(_encode_line(result))
    destination.flush()


if __name__ == "__main__":
    _limit_resources()
    try:
        _write_records(sys.stdin.buffer, sys.stdout.buffer)
    except MemoryError:
        # Writing an error, or exiting normally, could need memory that is still in use.
        os._exit(_OUT_OF_MEMORY_CODE)
