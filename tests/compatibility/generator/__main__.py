"""Record the files in tests/compatibility/data from a checkout of commit 41d7451.

Usage: python tests/compatibility/generator CHECKOUT

The tests do not run this. In this directory, `tests.harness` and `tests.scripted` are the
checkout's modules, so changes to the current test support do not affect the recording. Ids and
timestamps differ between recordings.
"""

import argparse
import os
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of commit 41d7451")
    checkout = parser.parse_args().checkout.resolve()
    tests_directory = Path(__file__).resolve().parents[2]

    # Both this process and its `python -m shotcaller` subprocesses must import the checkout.
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)
    os.chdir(checkout)
    import tests

    # The checkout has no tests.compatibility, so that package is found in this repository.
    tests.__path__.append(str(tests_directory))
    from tests.compatibility.generator import recording

    recording.record_database()
    recording.record_interface(checkout)


if __name__ == "__main__":
    main()
