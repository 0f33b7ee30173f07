import csv
import io
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from proxy.uploads.column_detection import UploadOptions
from proxy.uploads.parser import parse_labels
from shotcaller.client.operations import format_csv, format_jsonl
from tests.support.server import get_error_message, make_messages
from tests.support.workbooks import build_workbook

PAIRS = [("late; 2,50 due", "007"), ('a "café"\nbill', "NA")]
CSV = 'input,output\n"late; 2,50 due",007\n"a ""café""\nbill",NA\n'


def make_workbook(*sheets):
    workbook, buffer = Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
        for (cell,) in sheet.iter_rows(min_col=2, max_col=2):
            cell.number_format = "000"
    workbook.save(buffer)
    return buffer.getvalue()


def upload_file(task, data, **options):
    data = data.encode() if isinstance(data, str) else data
    return task.api.post(f"{task.path}/examples", files={"file": ("labels", data)}, data=options)


def make_jsonl(rows):
    return "\n\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CSV, {}),
        (CSV.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (CSV.replace("\n", "\r").encode("utf-16"), {}),
        (CSV.encode("cp1252"), {}),
        (CSV.encode("cp850"), {"encoding": "cp850"}),
        ("Tickets, May\n\n" + CSV.replace("input,output\n", " Text , LABEL\n,\n") + "\n\n", {}),
        ("sep=;\n" + CSV.replace("t,o", "t;o").replace('",', '";'), {}),
        (CSV.replace("t,o", "t\to").replace('",', '"\t'), {}),
        (CSV.replace("output", "team"), {}),
        ("Description,Tickets\nExported,2026-05-01\n" + CSV, {}),
        ("Made,May\nChanged,May\n" + CSV.replace("input,output", "text,label"), {}),
        (
            CSV.replace("input,output", "Frage,Team"),
            {"input_column": "frage", "output_column": "team"},
        ),
        (CSV.removeprefix("input,output\n"), {"input_column": "1", "output_column": "2"}),
        (
            make_workbook(
                [["Notes"]], [["May"], [], ["Prompt", "Answer"], [PAIRS[0][0], 7], PAIRS[1]]
            ),
            {},
        ),
        (json.dumps({"data": [{"id": 1, "Text": a, "label": b} for a, b in PAIRS]}, indent=1), {}),
        (make_jsonl({"prompt": a, "completion": b} for a, b in PAIRS), {}),
        (
            f"# May\n```json\n{make_jsonl({'text': a, 'label': b} for a, b in PAIRS)}\n// End\n```",
            {},
        ),
        ("# May\n" + CSV, {}),
        (
            make_jsonl(
                {"messages": [*make_messages(a), {"role": "assistant", "content": b}]}
                for a, b in PAIRS
            ),
            {},
        ),
        (
            json.dumps(
                {
                    "text": dict(enumerate(dict(PAIRS))),
                    "label": dict(enumerate(dict(PAIRS).values())),
                }
            ),
            {},
        ),
    ],
    ids=range(20),
)
def test_each_file_format_gives_same_examples(task, data, options):
    assert upload_file(task, data, **options).json()["added"] == 2
    assert [
        (example["input"], example["output"]) for example in task.list_items("examples")
    ] == PAIRS


def test_quotes_in_unquoted_tsv_are_literal(task):
    upload_file(task, 'text\tlabel\n"Hi\ta\nsaid she"\tb\n')
    assert [example["input"] for example in task.list_items("examples")] == ['"Hi', 'said she"']


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (CSV + "a, b,c\n", "line 5"),
        (CSV + "only an input\n", "line 5: output"),
        (CSV + '"open,a\nb,c\n', "line 5"),
        ('{"input": "a", "output": "b"}\n{"input": "c"\n', "line 2"),
        ('{"input": "a", "output": "\\ud83d"}', "line 1"),
        ("text,label,answer\na,b,c\n", "output_column"),
        ("hello,question\nhi,question\n", "no header"),
        ("input,output\n", "no rows"),
        ("input,output,label\na,b,c\n", "output_column"),
        ("Response,Theme\nslow,speed\nlate,speed\n", "input_column"),
        ("text,label,notes\na,b,\nHi, you,c,\nd,e,\n", "line 3"),
        ("", "empty"),
        ("id,label\n1,a\n2,b\n", "input_column"),
        (make_workbook([("text", "label"), ("a", "#N/A")]), "row 2"),
        (make_workbook(*[[("text", "label"), ("a", "b")]] * 2), "`sheet`"),
        (b"PK\x03\x04 cut", "workbook"),
    ],
    ids=range(16),
)
def test_malformed_or_ambiguous_file_is_rejected_atomically(task, data, expected_message):
    assert expected_message in get_error_message(upload_file(task, data), 400)
    assert task.list_items("examples") == []


@pytest.mark.parametrize("iso_dates", [False, True])
def test_workbook_cells_are_read_as_displayed(iso_dates):
    expected_texts = {
        True: "TRUE",
        0.1 + 0.2: "0.3",
        1234567890123: "1234567890123",
        datetime(2024, 5, 1): "2024-05-01",
        datetime(2024, 5, 1, 9, 30): "2024-05-01 09:30:00",
        timedelta(hours=26): "1 day, 2:00:00",
        " a & b ": "a & b",
    }
    rich_text = CellRichText("one ", TextBlock(InlineFont(b=True), "two"))
    workbook, buffer = Workbook(iso_dates=iso_dates), io.BytesIO()
    workbook.active.append({"A": "input", "AB": "output"})
    for index, value in enumerate([*expected_texts, rich_text]):
        workbook.active.append({"A": index, "AB": value})
    workbook.save(buffer)
    labels = parse_labels(buffer.getvalue(), UploadOptions()).labels
    assert [label.output for label in labels] == [*expected_texts.values(), "one two"]


def test_workbook_shared_strings_are_read_without_phonetic_annotations():
    strings = "<si><r><t>bill</t></r><r><t>ing</t></r><rPh><t>x</t></rPh></si><si><t/></si>"
    strings += "".join(f"<si><t>ticket {index}</t></si>" for index in range(2000))
    rows = (f'<row><c t="s"><v>{n + 2}</v></c><c t="s"><v>0</v></c></row>' for n in range(2000))
    labels = parse_labels(build_workbook(rows, strings), UploadOptions()).labels
    assert [(label.input.parse_request().input, label.output) for label in labels] == [
        (f"ticket {index}", "billing") for index in range(2000)
    ]


def test_near_duplicates_produce_warnings(task):
    spelling_warning, conflict_warning = upload_file(
        task, "text,label\na,Billing\nb,billing\na,returns\n"
    ).json()["warnings"]
    assert "'Billing' and 'billing'" in spelling_warning
    assert "line 2 and line 4" in conflict_warning


cells = st.text("=+-@'\",;\t\n|1aé ", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells.map("{}x".format)), min_size=1, max_size=4))
def test_exported_csv_escapes_formulas_and_round_trips(pairs):
    text = format_csv({"input": a, "output": b} for a, b in pairs)
    for row in csv.reader(io.StringIO(text)):
        assert all(cell[0] not in "=+-@" or cell[1:].isdigit() for cell in row)
    labels = parse_labels(text.encode(), UploadOptions()).labels
    assert [(label.input.parse_request().input, label.output) for label in labels] == pairs


def test_data_row_resembling_header_is_imported(task):
    rows = "Complaint,Category\nlate,Refund\nbroken,Answer\nRequest,Answer\nlost,Refund\n"
    assert upload_file(task, rows).json()["added"] == 4


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        ("Subject,Type,Topic\na,Bug,Class\nb,Question,Class\nc,Bug,Exam\n", "Cannot tell"),
        ("input,output\nhello,there".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_undetectable_columns_or_encoding_are_rejected(task, data, expected_message):
    assert expected_message in get_error_message(upload_file(task, data), 400)


def test_unknown_encoding_is_rejected_with_valid_names(task):
    assert "utf-8, utf-16" in get_error_message(upload_file(task, CSV, encoding="ansi-9"), 400)


def test_reimported_corrected_export_updates_examples(task):
    task.send_labelled_requests([{"input": "late", "output": "billing"}], user="exported-user")
    exported = format_jsonl(task.list_items("examples")).replace('"billing"', '"shipping"')
    assert upload_file(task, exported).json() == {"added": 0, "updated": 1, "unchanged": 0}


def test_reimported_positive_feedback_example_is_removed_by_negative_feedback(task):
    completion_id = task.send_chat("late").parse().id
    task.send_feedback(completion_id=completion_id, score=1)
    assert upload_file(task, format_jsonl(task.list_items("examples"))).json()["unchanged"] == 1
    assert task.send_feedback(completion_id=completion_id, score=0).json()["example"] == "removed"
