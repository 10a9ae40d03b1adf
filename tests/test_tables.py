"""common/tables.py, through which every script and tool reads text: its limits, and untidy files."""

import gzip
import json
import tracemalloc

import pytest

from common import detox_tasks, icd_tasks, rec_tasks, sql_tasks, tables


def read(path):
    if path.suffix == ".json":
        return tables.read_object(path)
    return tables.read_table(path, lambda names: names == ["a", "b"], "a and b")


@pytest.mark.parametrize("name, form", [("t.json", '{"a": ["%s"]}'), ("t.csv", "a,b\n1,%s"), ("t.tsv", "a\tb\n1\t%s")])
def test_a_field_may_reach_the_limit_and_no_more(tmp_path, name, form):
    (tmp_path / name).write_text(form % ("x" * tables.MAX_FIELD))
    assert len(str(read(tmp_path / name))) > tables.MAX_FIELD
    (tmp_path / name).write_text(form % ("x" * (tables.MAX_FIELD + 1)))
    with pytest.raises(ValueError, match=f"{name}.*limit.*1,?000,?000"):
        read(tmp_path / name)


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_past_the_limit_is_refused(depth):
    assert json.dumps(tables.parse_json("here", "[" * 100 + "1" + "]" * 100)).count("[") == 100
    with pytest.raises(ValueError, match="here: nested deeper than the limit of 100"):
        tables.parse_json("here", "[" * depth + "]" * depth)


def test_a_large_file_is_refused_also_when_zipped(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    for name, pack in ("t.csv", bytes), ("t.csv.gz", gzip.compress):
        (tmp_path / name).write_bytes(pack(b"x" * 1000))
        assert len(tables.read_text(tmp_path / name)) == 1000
        (tmp_path / name).write_bytes(pack(b"x" * 1001))
        with pytest.raises(ValueError, match=f"{name}: larger than the limit of 1,000 bytes"):
            tables.read_text(tmp_path / name)


@pytest.mark.parametrize("name, opener", [("a.txt", open), ("a.txt.gz", gzip.open)])
def test_reading_reserves_memory_for_the_file_and_not_for_the_limit(tmp_path, name, opener):
    text = "é\n" * 1_000_000  # some characters straddle two pieces
    with opener(tmp_path / name, "wb") as file:
        file.write(text.encode())
    tracemalloc.start()
    try:
        assert tables.read_text(tmp_path / name) == text
        assert tracemalloc.get_traced_memory()[1] < tables.MAX_BYTES / 20
    finally:
        tracemalloc.stop()


def test_pasted_spaces_column_order_and_whole_floats_read_like_a_clean_file(tmp_path):
    def saved(text):
        (tmp_path / "rows.csv").write_text(text.replace("~", "\N{NO-BREAK SPACE}"), encoding="utf-8")
        return tmp_path / "rows.csv"

    (task,) = sql_tasks.load(saved("question,query\nHow~many?,SELECT 'a~b'"), db=sql_tasks.SAMPLE / "zoo.sql")
    assert (task.question, task.gold) == ("How many?", "SELECT 'a\N{NO-BREAK SPACE}b'")
    assert detox_tasks.read_tasks(saved("neutral2,toxic,neutral1\nb,so~rude,a")) == [("so rude", ["a", "b"])]
    assert icd_tasks.read_examples(saved("question,answers\nHow~many?,two"))[0].question == "How many?"
    (row,) = rec_tasks.read_rows(saved("history_item_id,item_id\n[1],2.0"), {"1": ["<a_1>"], "2": ["<a_2>"]})
    assert row.target == "2"
