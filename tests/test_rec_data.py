"""How grpo_rec.py reads its folder, and how tools/prepare_rec.py makes one."""

import csv
import gzip
import json
import random
from dataclasses import replace

import pytest
import torch
from conftest import public_data, write_shop

import grpo_rec as script
from common import rec_tasks
from grpo_rec import Args
from tools import prepare_rec

CLEAN = 'user_id,history_item_id,item_id\nA,"[0, 1]",2\nB,[3],4\n'
INDEX = {str(n): [f"<a_{n}>"] for n in range(5)}


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", CLEAN.encode()),
        ("a.CSV.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.csv", CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.csv", b"My shop\n Item_ID ;HISTORY_ITEM_ID\n2;['0', '1']\n4;[3]\n"),
    ],
)
def test_rows_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row[:2] for row in rec_tasks.read_rows(tmp_path / name, INDEX)] == [(["0", "1"], "2"), (["3"], "4")]


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("train/shop.csv", b"history_item_id,item_id\n[0],1\n[99],1\n", "row 3: item '99' is not in the index"),
        ("train/shop.csv", b"history_item_id,item_id\n[],1\n", "row 2: an item is missing"),
        ("train/shop.csv", b"history_item_id,item_id,item_sid\n[0],1,<a_7>\n", "row 2: item_sid"),
        ("train/shop.csv", b"history_item_id,item_id\n", "no rows"),
        ("train/shop.csv", b"history_item_id,item_id\n[0],1\n", "too few histories"),
        ("test/shop.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("train/other.csv", CLEAN.encode(), "choose with --category"),
        ("index/shop.index.json", b'{"0": "<a_1>"}', "item 0 needs a list"),
        ("index/shop.index.json", b'{"0": ["<a_1>"], "1": ["<a_1>"]}', "two different IDs"),
        ("index/shop.index.json", b"[" * 100_000, "nested deeper"),
        ("index/shop.item.json", b"[]", "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(tmp_path, file, content, message):
    folder = write_shop(tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        script.load_data(Args(data=folder))


def test_a_category_or_a_training_file_chooses_among_several(tmp_path):
    write_shop(tmp_path, name="Toys"), write_shop(tmp_path, [([n], 0) for n in range(10)], name="Toys_and_Games")
    (tmp_path / "train/Toys.csv").rename(tmp_path / "train/Toys_5_2016-10-2018-11.csv")
    for data, category, rows in (tmp_path, "Toys", 3), (tmp_path / "train/Toys_and_Games.csv", "Toys_and_Games", 10):
        assert sum(map(len, script.load_data(Args(data=str(data), category=category))[1:])) == rows


def test_a_random_split_shares_no_prompt_and_follows_the_data_seed(tmp_path):
    rng = random.Random(0)
    rows = [(rng.choices(range(13), k=rng.randint(1, 3)), rng.randrange(13)) for _ in range(300)]
    args = Args(data=write_shop(tmp_path, rows), max_history=2)
    catalogue, *splits = script.load_data(args)
    train, val, test = ({script.make_prompt(args, catalogue, row) for row in split} for split in splits)
    assert sum(map(len, splits)) == 300 and val and test and not (train & val or train & test or val & test)
    assert script.load_data(replace(args, seed=9))[3] == splits[2] != script.load_data(replace(args, data_seed=9))[3]


def test_baselines_on_amazon_have_the_known_values():
    args = Args(data=str(public_data("amazon")))
    catalogue, train, val, test = script.load_data(args)
    assert (len(catalogue.sids), len(train), len(val), len(test)) == (3670, 36259, 4532, 4533)
    for counted, expected in ([], [0.0441, 0.0609, 0.0501]), (train, [0.0829, 0.1277, 0.1031]):
        rankings = rec_tasks.rank_by_counts(catalogue, counted, test, 20)
        summary = rec_tasks.measure(catalogue, test, rankings, args.ks)["summary"]
        assert [round(summary[name], 4) for name in ("hr@1", "hr@10", "score")] == expected
    assert [round(summary[name], 4) for name in ("item_hr@1", "item_hr@10", "item_ndcg@10")] == [0.0695, 0.1249, 0.0967]


@pytest.fixture
def settings(tmp_path, tiny_judges):
    (tmp_path / "items.csv").write_text("Item;Title\n" + "".join(f"sku-{n};=hat {n // 2}\n" for n in range(8)))
    lines = [f"@u{day % 3},sku-{day % 8},2024-01-{day:02}" for day in range(1, 24)]
    (tmp_path / "events.csv").write_text("\n".join(["user_id,item_id,date", *random.Random(0).sample(lines, 23)]))
    files = (tmp_path / name for name in ("events.csv", "items.csv", "out"))
    return prepare_rec.Settings(*files, max_history=2, embedding_model=tiny_judges["encoder"])


def test_a_prepared_folder_is_split_by_time_with_no_shared_id(settings):
    prepare_rec.main(settings)
    args = Args(data=str(settings.output), embeddings=str(settings.output / "index/data.embeddings.npy"))
    catalogue, train, val, test = script.load_data(args)
    assert len(catalogue.sids) == 8 and len(catalogue.sids[0]) == 4  # pairs of items have the same text
    assert [row[:2] for row in test] == [(["0", "3"], "6"), (["1", "4"], "7")]  # the 22nd and the 23rd
    assert [row.target for row in val] == ["4", "5"] and len(train) == 16 and train[0][:2] == (["1"], "4")
    assert json.loads((settings.output / "index/data.item.json").read_text())["7"]["original_id"] == "sku-7"
    cells = [cell for row in csv.reader((settings.output / "train/data.csv").read_text().splitlines()) for cell in row]
    assert "'=hat 2" in cells and not any(cell.startswith(("=", "@")) for cell in cells)
    twin = torch.tensor([[catalogue.number["7"]]])
    assert script.load_semantic(args, catalogue)(test[:1], twin) == [pytest.approx(1.0)]


@pytest.mark.parametrize(
    "rows, message",
    [
        ("u,sku-1,01/02/2024", "row 2: write the time '01/02/2024'"),
        ("u,sku-1,nan", "row 2: write the time"),
        ("u,sku-1,2024-01-01\nu,sku-2,5", "row 3: the times mix"),
        ("u,lost,1", "row 2: item 'lost' is not in"),
        (",sku-1,1", "row 2: the user is empty"),
        ("u,sku-1,1\n" * 9, "too few different times"),
        ("", "too few different times"),
    ],
)
def test_bad_interactions_are_named_and_nothing_is_written(settings, rows, message):
    settings.interactions.write_text("user,item,time\n" + rows)
    with pytest.raises(SystemExit, match=message):
        prepare_rec.main(settings)
    assert not settings.output.exists()


def test_two_columns_for_one_role_need_a_choice_and_a_repeated_line_counts_once(settings):
    lines = ["Al,1,sku-1,2,10", "Al,1,sku-2,1,20", "Al,1,sku-2,1,20", "Al,2,sku-3,0,30"]
    settings.interactions.write_text("\n".join(["user,user_id,item,time,timestamp", *lines]))
    items = prepare_rec.read_items(settings.items, ())
    for columns, message in ((), "the user, user or user_id"), (("user_id",), "the time, time or timestamp"):
        with pytest.raises(ValueError, match=f"which column is {message}.*--columns"):
            prepare_rec.read_events(replace(settings, columns=columns), items)
    assert prepare_rec.read_events(replace(settings, columns=("user_id", "Timestamp")), items) == [(20, "1", [1], 2)]


def test_times_compare_across_zones():
    times = ["2024-01-01T12:00+05:00", "2024-01-01 07:00", "2024-01-01T07:00:00Z"]
    assert {prepare_rec.read_time("", text) for text in times} == {("date", 1704092400.0)}


@pytest.mark.parametrize("seed", range(5))
def test_residual_k_means_finds_the_coarse_split_then_the_fine_one(settings, seed):
    coarse, fine = torch.arange(40) % 2, torch.arange(40) // 2 % 2
    points = (10.0 * coarse + fine + torch.rand(40, generator=torch.Generator().manual_seed(seed)) / 100)[:, None]
    ids = prepare_rec.make_ids(replace(settings, levels=2, codes=2, seed=seed), points)
    for level, truth in enumerate([coarse, fine]):
        codes = [sid[level] for sid in ids]
        assert len(set(codes)) == len(set(zip(codes, truth.tolist(), strict=True))) == 2
    assert len(set(map(tuple, ids))) == 40
