import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import get_error_message
from tests.support.workbooks import build_sparse_workbook, build_workbook, format_row

MIB = 1 << 20
HEADER = "input,output\n"
# These rows make a file large enough to be read in a child process.
PADDING_ROWS = "".join(f"{'a' * 1000}{index},b\n" for index in range(300))


def upload_file(task, data):
    return task.api.post(f"{task.path}/examples", files={"file": ("labels", data)})


def test_workbook_with_empty_cells_in_the_last_column_is_read(task):
    assert upload_file(task, build_sparse_workbook(2000)).json()["added"] == 2000


def test_large_file_gives_the_same_rows_warnings_and_errors_as_a_small_one(task):
    result = upload_file(
        task, (HEADER + '"café\r\nbill",b\n' + PADDING_ROWS).encode("cp1252")
    ).json()
    assert (result["added"], task.list_items("examples")[0]["input"]) == (301, "café\nbill")
    assert "windows-1252" in result["warnings"][0]
    for last_row, expected_message in (
        ("a,\n", "line 302: output"),
        ('"a,b\n', "line 302: a quot"),
    ):
        response = upload_file(task, HEADER + PADDING_ROWS + last_row)
        assert expected_message in get_error_message(response, 400)


def test_concurrent_uploads_all_succeed(task):
    files = [f"{HEADER}ticket {index},b\n{PADDING_ROWS}" for index in range(3)]
    with ThreadPoolExecutor() as executor:
        responses = list(executor.map(lambda data: upload_file(task, data), files))
    assert sorted(response.json()["added"] for response in responses) == [1, 1, 301]


@pytest.mark.parametrize(
    ("build_file", "expected_limit"),
    [
        (lambda: HEADER + "a,b" + "," * 20_000, "16,384 cells"),
        (lambda: HEADER + "\n" * 6_000_000, "5,000,000 lines"),
        (lambda: HEADER + "a" * 9 * MIB + ",b", "line 2: the row is over 8 MiB"),
        (lambda: "[" + "{}," * 6_000_000 + "{}]", "10,000,000 values"),
        (lambda: json.dumps({"messages": [{}] * 300_000}), "line 1: The JSON has over 200,000"),
        (lambda: build_workbook([" " * MIB] * 513), "512 MiB"),
        (lambda: build_workbook([format_row("a" * MIB, "b")] * 130), "128 MiB"),
        (lambda: build_workbook(["<row>", "<c/>" * 16_385, "</row>"]), "row 2: the row has over"),
        (lambda: build_workbook(["<row>", "<c/>" * 10**7]), "row 2: the row has over 16,384"),
    ],
    ids=range(9),
)
def test_file_over_a_limit_is_refused(task, build_file, expected_limit):
    assert expected_limit in get_error_message(upload_file(task, build_file()), 413)
    assert task.list_items("examples") == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.slow
def test_file_that_exhausts_the_reader_memory_is_refused(task):
    # One character outside the BMP makes Python store the whole text at four bytes per character.
    workbook = build_workbook([format_row("\N{GRINNING FACE}" + "a" * 200 * MIB, "b")])
    assert "640 MiB of memory" in get_error_message(upload_file(task, workbook), 413)
