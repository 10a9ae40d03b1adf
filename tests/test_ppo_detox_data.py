"""ppo_detox.py: reading and splitting pairs."""

import csv
import random
from dataclasses import replace

import pytest
from conftest import public_data

import ppo_detox as script
from common import detox_tasks
from ppo_detox import Args, Task

TASKS = [Task('a "bad", café', ["one; two", "three"]), Task("two\nlines", ["four"])]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("second", ["NEUTRAL 2", "Neutral"])
def test_a_file_as_people_save_it(tmp_path, delimiter, second):
    rows = [["Pairs, 2nd try"], [], ["id", " Toxic ", "neutral", second], [1, TASKS[0].source, "one; two", "three"]]
    rows += [["", "", "", ""], [2, "two\nlines", "", " four "], [3, "A bad café!", "three"]]
    with open(tmp_path / "PAIRS.CSV", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert detox_tasks.read_tasks(tmp_path / "PAIRS.CSV") == TASKS


@pytest.mark.parametrize(
    "content, message",
    [
        (b"source,target\na,b\n", "no header with `toxic`"),
        (b"toxic,neutral\n", "holds no sentences"),
        (b"toxic,neutral\na,b\nc,\n", "row 3: no `neutral` column holds a rewrite"),
        (b"toxic,neutral\n,b\n", "row 2: `toxic` is empty"),
        (b"toxic,neutral\na, b, c\n", "row 2: more cells"),
        (b"toxic,neutral\ncaf\xe9,b\n", "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"pairs.csv.*{message}"):
        detox_tasks.read_tasks(tmp_path / "pairs.csv")


def sources(split):
    return {detox_tasks.words(task.source) for task in split}


@pytest.mark.parametrize("seed", range(5))
def test_splits_share_no_source_and_sizes_move_nothing_across(tmp_path, seed):
    rng = random.Random(seed)
    rows = [f"{rng.choice(['Bad', 'bad'])} {rng.randrange(60)}{rng.choice(['', ' !'])},fine" for _ in range(200)]
    (tmp_path / "pairs.csv").write_text("\n".join(["toxic,neutral", *rows]))
    args = Args(data=str(tmp_path / "pairs.csv"), data_seed=seed)
    whole = script.load_data(args)
    assert (
        sum(map(len, whole))
        == len(set().union(*map(sources, whole)))
        == len({row.split()[1].split(",")[0] for row in rows})
    )
    small = script.load_data(replace(args, train_size=7, val_size=2, eval_size=3, seed=9))
    assert [len(split) for split in small] == [7, 2, 3]
    assert all(sources(part) < sources(split) for part, split in zip(small, whole, strict=True))
    assert script.load_data(replace(args, eval_only=True))[2] == whole[2]


def test_the_sample_is_split_by_source_and_its_word_list_tells_its_sides_apart():
    splits = script.load_data(Args())
    tasks = [task for split in splits for task in split]
    judge = script.load_judge("word-list", "toxic", None, None)
    assert len(sources(tasks)) == len(tasks) and all(splits)
    assert judge([task.source for task in tasks]).all()
    assert not judge([text for task in tasks for text in task.references]).any()


def test_paradetox():
    train, val, test = script.load_data(Args(data=str(public_data("paradetox")), val_size=9999))
    assert 11_800 < len(train + val + test) <= 11_927 and len(val) == len(test) > 1000 and len(train) > 9000
    assert not sources(train) & sources(val + test)
