"""Compares mathematical expressions by value with math-verify, in a child process.

Its timeouts use signals, which need a main thread, and an expression such as 9^9^9 needs one. The
child reads a JSON pair of expressions from each line of stdin, and writes a line with 1 or 0.
"""

import json
import logging
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

from core.errors import RunError

_TIMEOUT_SECONDS = 3
_MAX_EXPRESSION_CHARACTERS = 500
_DECIMAL_PLACES = 9
_PLAIN_TEXT_REWRITES = (
    (r"(?<!\\)(?:sqrt|√) ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"√ ?(\w+)", r"\\sqrt{\1}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"\*\*", "^"),
    (r"(?<=\d)[eE]\+?(-?\d+)\Z", r"\\times 10^{\1}"),
    (r"\^(-?\d+)", r"^{\1}"),
)
_lock = threading.Lock()


def are_expressions_equal(expected: str, actual: str) -> bool:
    if expected.replace(" ", "") == actual.replace(" ", ""):
        return True
    if max(len(expected), len(actual)) > _MAX_EXPRESSION_CHARACTERS:
        return False
    with _lock:
        child = _start_child()
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([expected, actual]), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            _start_child.cache_clear()
            raise RunError(f"The process that compares expressions ended with code {child.wait()}.")
    return line.strip() == "1"


@cache
def _start_child() -> subprocess.Popen[str]:
    """The child ends with this process, which closes its stdin."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Warnings can quote an expression.
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
    )


def _serve_comparisons() -> None:
    from math_verify import parse, verify

    def parse_expression(text: str) -> object:
        for pattern, replacement in _PLAIN_TEXT_REWRITES:
            text = re.sub(pattern, replacement, text)
        return parse(
            f"$\\boxed{{{text}}}$", extraction_mode="first_match", parsing_timeout=_TIMEOUT_SECONDS
        )

    logging.disable()
    for line in sys.stdin:
        expected, actual = map(parse_expression, json.loads(line))
        is_equal = verify(expected, actual, _DECIMAL_PLACES, timeout_seconds=_TIMEOUT_SECONDS)
        print(int(is_equal), flush=True)


if __name__ == "__main__":
    _serve_comparisons()
