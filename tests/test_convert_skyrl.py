import pyarrow
import pyarrow.parquet
import pytest
from conftest import make_db

from common import sql_tasks
from tools import convert_skyrl

OWN = "{db_details}:CREATE TABLE pet (id);;\n {external_knowledge}: Old means over 5;\n {question}: How many are old?"
BARE = "{db_details}:CREATE TABLE pet (id); {question}: How many?"
OMNI = "Database Schema:\npet(id)\n\nQuestion:\nOld means over 5\nHow many are old?\n\nInstructions:\n- Think."


def convert(folder, rows, key="reward_spec"):
    records = []
    for data, text in rows:
        prompt = [
            {"role": "system", "content": "Question:\nan example\nInstructions:"},
            {"role": "user", "content": text},
        ]
        records.append({"prompt": prompt, "db_id": "pets", "data": data, key: {"ground_truth": "SELECT 1"}})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "train.parquet")
    convert_skyrl.main(folder / "train.parquet", folder, folder / "train.jsonl")
    return sql_tasks.load(folder / "train.jsonl", folder)


@pytest.mark.parametrize("key", ["reward_spec", "reward_model"])
def test_each_wording_and_each_folder_of_databases(tmp_path, key):
    folders = ["SynSQL-2.5M/databases", "spider/database", "bird/train/train_databases"]
    databases = [make_db(tmp_path / folder / "pets/pets.sqlite") for folder in folders]
    tasks = convert(tmp_path, [("synsql", OWN), ("spider", BARE), ("bird", OMNI)], key)
    old = ("How many are old?", "Old means over 5")
    assert [(task.question, task.evidence) for task in tasks] == [old, ("How many?", ""), old]
    assert [task.db for task in tasks] == databases and {task.gold for task in tasks} == {"SELECT 1"}


@pytest.mark.parametrize(
    "data, text, key, message",
    [
        ("spider", OWN, "reward_spec", "no database at"),
        ("other", OWN, "reward_spec", "`data` is 'other'"),
        ("spider", "Hello", "reward_spec", "its prompt has neither"),
        ("spider", OWN, "extra", "needs a question, and `ground_truth`"),
    ],
)
def test_a_bad_row_is_named(tmp_path, data, text, key, message):
    with pytest.raises(SystemExit, match=f"row 1: {message}"):
        convert(tmp_path, [(data, text)], key)
    assert not (tmp_path / "train.jsonl").exists()
