"""CPU time and memory usage of a process, read from Linux's /proc."""

import re
from pathlib import Path


def get_cpu_ticks(process):
    """Return the user plus system CPU time of `process`, in clock ticks."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def get_memory_megabytes(process, status_field="VmRSS"):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(re.search(rf"{status_field}:\s*(\d+)", status)[1]) * 1024 / 1e6)
