"""grpo_pointer_icd.py's data, metric, embeddings, frozen model and cache."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from conftest import make_db, public_data
from PIL import Image

import grpo_pointer_icd as script
from common import icd_cache, icd_tasks
from grpo_pointer_icd import Args, Example
from tools import convert_vqa

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)


@pytest.fixture
def args(tmp_path, tiny_judges):
    cache, encoder = str(tmp_path / "cache"), tiny_judges["encoder"]
    return Args(device="cpu", precision="fp32", cache_dir=cache, text_encoder=encoder, max_new_tokens=6)


@pytest.fixture
def pictured(tmp_path):
    """Six questions about three images, of which one is grey. Each image is there under two names."""
    for n in range(6):
        image = Image.frombytes("RGB", (24, 20), random.Random(n % 3).randbytes(24 * 20 * 3))
        image.convert("RGB" if n % 3 else "L").save(tmp_path / f"{n}.png")
    rows = [{"question": f"What is {n}?", "answers": ["a cat"] * 10, "image": f"{n}.png"} for n in range(6)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return icd_tasks.read_examples(tmp_path / "train.jsonl")


@pytest.fixture(scope="module")
def tiny_vlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.AutoProcessor.from_pretrained(VLM, image_seq_len=4, **sizes)
    text = TINY | dict(model_type="llama", vocab_size=len(processor.tokenizer), initializer_range=0.3)
    vision = TINY | dict(image_size=32, patch_size=8, initializer_range=0.3)
    config = transformers.Idefics3Config(text_config=text, vision_config=vision, image_token_id=49190, pad_token_id=2)
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def test_the_metric_has_the_official_value_in_every_case():
    folder = public_data("vqa")
    cases = [json.loads(line) for line in (folder / "accuracy_cases.jsonl").read_text().splitlines()]
    assert len(cases) == 383
    assert [icd_tasks.vqa_accuracy(c["prediction"], c["answers"]) for c in cases] == pytest.approx(
        [c["accuracy"] for c in cases]
    )
    official = json.loads((folder / "normalization_tables.json").read_text())
    changes = {k: v for k, v in (official["contractions"] | official["number_words"]).items() if k.islower() and k != v}
    assert changes == icd_tasks.VQA["spelling"] and list(icd_tasks.VQA["marks"]) == official["punctuation"]


def test_accuracy_and_reward_by_hand():
    by_votes = [icd_tasks.accuracy("vqa", " Two.\nQuestion", ["2"] * n + ["x"] * (10 - n)) for n in range(6)]
    assert by_votes == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    assert icd_tasks.vqa_accuracy("Yes.", ["yes"] * 10) == 0 and icd_tasks.accuracy("vqa", "Yes.", ["yes"] * 10) == 1
    assert [icd_tasks.accuracy("exact", text, ["Cat"]) for text in (" cat.", "a cat", "cats", "", None)] == [
        1,
        0,
        0,
        0,
        0,
    ]
    total, parts = script.compute_reward(Args(), [0.0, 0.3, 1.0, 0.6])
    assert parts == [0, 1.3, 2, 1.6] and total == pytest.approx(0.39 + 0.4 + 0.48)
    assert script.compute_reward(Args(hard_weight=0, soft_weight=3), [1.0, 0.0])[0] == pytest.approx(3 * 0.4)
    assert script.compute_reward(Args(reward_type="logprob"), [-1.0, -6.0])[0] == pytest.approx(-4)


def prompts_from(rows):
    return [[*rows[:k], rows[-1]] for k in range(4)] + [[rows[0], rows[2], rows[4]], [rows[3], rows[1]], [rows[-1]]]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "vlm"])
def test_packed_answers_are_those_of_plain_generate(args, tiny_models, request, pictured, kind):
    name = request.getfixturevalue("tiny_vlm") if kind == "vlm" else tiny_models[kind]
    rows = [row if kind == "vlm" and row.id != "2" else row._replace(image=None, image_hash="") for row in pictured]
    rows[1] = rows[1]._replace(question="Is <image> or <|im_end|> <end_of_utterance>\ntext?")
    frozen, outputs = script.load_frozen(args, name), []
    logprobs = []
    frozen.load()
    frozen.stops |= set(range(0, 49000, 5))  # so that answers end at different lengths
    frozen.model.generation_config.eos_token_id = sorted(frozen.stops)
    assert frozen.packs
    for frozen.packs, budget in (False, 1), (True, 1), (True, 60), (True, 1024):
        frozen.row_tokens, frozen.cache_dir = budget, f"{args.cache_dir}{len(outputs)}"
        outputs.append(frozen.answer(prompts_from(rows)))
        logprobs.append(frozen.logprobs(prompts_from(rows)))
    assert all(each == pytest.approx(logprobs[0], abs=1e-3) for each in logprobs) and len(set(logprobs[0])) > 3
    assert outputs[0] == outputs[1] == outputs[2] == outputs[3] and len(set(outputs[0])) > 3
    ids = frozen.tokenizer.encode(script.make_prompt(args, frozen.reader, [], rows[1]))
    assert [ids.count(token) for token in (2, 49190, 49279)] == [0, kind == "vlm", kind == "vlm"]


def test_a_log_probability_is_of_the_answer_and_any_stop_after_it(args, tiny_models):
    frozen, row = script.load_frozen(args, tiny_models["llama"]), Example("0", "Why?", ("two  words",))
    (value,) = frozen.logprobs([[row]])
    ids, expected = frozen.tokenizer.encode("Question: Why?\nAnswer:"), 0.0
    for tokens in [*([token] for token in frozen.tokenizer.encode(" two words")), list(frozen.stops)]:
        expected += frozen.model(torch.tensor([ids])).logits[0, -1].softmax(dim=0)[tokens].sum().log().item()
        ids += tokens
    assert value == pytest.approx(expected, abs=1e-3)
    assert script.load_frozen(replace(args, max_prompt_tokens=3), frozen.name).logprobs([[row]]) == [None]


def test_prefixes_run_once_and_answers_are_cached_by_all_that_decides_them(args, tiny_models, tmp_path):
    name = str(shutil.copytree(tiny_models["llama"], tmp_path / "model"))
    long, short = Example("0", "word " * 100, ("a",)), [Example(str(n), f"Why {n}?", ("b",)) for n in range(4)]
    prompts, frozen, fed = [[long, row] for row in short], script.load_frozen(args, name), []
    frozen.load()
    frozen.model.base_model.norm.register_forward_hook(lambda _, given, __: fed.append(given[0].shape[1]))
    outputs = frozen.answer(prompts)
    assert 100 < fed[0] < 150

    def loads(given=prompts, **change):
        fresh = script.load_frozen(replace(args, **change), name)
        fresh.load = lambda: 1 / 0
        try:
            return fresh.answer(given) != outputs
        except ZeroDivisionError:
            return True

    assert not loads(seed=5)
    assert loads(instruction="Hi") and loads(max_new_tokens=2) and loads(precision="bf16")
    assert loads([[long, short[0]._replace(image_hash="other")]]) and loads([[long._replace(answers=("c",)), short[0]]])
    Path(name, "model.safetensors").touch()
    assert loads()
    limited = script.load_frozen(replace(args, max_prompt_tokens=50), name)
    assert [output is None for output in limited.answer([prompts[0], short])] == [True, False]


def test_parallel_writers_agree_on_the_first_value_stored(args):
    def trial(number):
        keys = list(map(str, range(100)))
        return icd_cache.remember(args.cache_dir, ["test"], keys, lambda batch: [bytes([number])] * len(batch))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(trial, range(8)))
    assert all(result == results[0] for result in results)


def test_a_cache_of_format_1_is_read(args, monkeypatch):
    """The row is one that commit 2d1e3a9 stored."""
    monkeypatch.setattr(icd_cache, "version", lambda package: "5.0")
    Path(args.cache_dir).mkdir()
    row = "INSERT INTO cache VALUES (x'115396d4532f199ef0773bb34a22f8806bb3e902fa7bbc31ff7e0d3384900286', x'2a')"
    make_db(Path(args.cache_dir, "cache.sqlite"), f"CREATE TABLE cache (key BLOB PRIMARY KEY, value BLOB); {row}")
    assert icd_cache.remember(args.cache_dir, ["embedding", ["name", "commit"], False], ["Why?"], None) == [b"*"]


@pytest.mark.parametrize("kind", ["dinov2", "clip"])
def test_pools_are_the_nearest_that_give_nothing_away(args, pictured, tmp_path, kind, monkeypatch):
    folder, vision = str(tmp_path / kind), TINY | dict(image_size=224, patch_size=56, initializer_range=0.5)
    config = transformers.Dinov2Config(**vision)
    if kind == "clip":
        text = TINY | dict(eos_token_id=102, bos_token_id=101)
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
        transformers.AutoTokenizer.from_pretrained(args.text_encoder).save_pretrained(folder)
        args = replace(args, text_encoder=folder)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small").save_pretrained(folder)
    args = replace(args, image_encoder=folder, pool_size=5)
    data = script.Data([*pictured, pictured[1]._replace(question="what is  0")], [], [], set(), "vqa")
    index = script.build_index(args, data)
    torch.testing.assert_close(index.queries.square().sum(dim=1), torch.full([7], 2.0))
    nearest = sorted([1, 2, 4, 5], key=lambda other: -index.queries[0] @ index.queries[other])
    assert script.find_pool(args, index, 0) == [*nearest, -1]
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: 1 / 0)
    assert torch.equal(script.build_index(args, data).queries, index.queries)


def test_a_random_split_keeps_an_image_on_one_side(pictured, tmp_path):
    data = script.load_data(Args(data=str(tmp_path)))
    assert [len({row.image_hash for row in split}) for split in data[:3]] == [1, 1, 1] and data.metric == "vqa"
    assert sorted(row.id for split in data[:3] for row in split) == list("012345")


def test_a_file_as_people_save_it(tmp_path):
    text = '\r\n{"Question": "Why\u2028?", "ANSWERS": 2, "x": 1}\r\n\r\n'
    text += '{"question": "B", "answers": [" c "], "image": null}'
    (tmp_path / "a.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert icd_tasks.read_examples(tmp_path / "a.jsonl") == [
        Example("0", "Why\u2028?", ("2",)),
        Example("1", "B", ("c",)),
    ]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"question": "a"}', "line 2: needs `answers`"),
        ('{"answers": ["a"]}', "line 2: needs a `question`"),
        ('{"question": "a", "answers": ["a"], "image": "lost.jpg"}', "line 2: no image at"),
        ('{"question": "a", "answers": ["a"], "id": 0}', "line 2: the id 0 is used twice"),
        ('{"question": "a", "answers": ["a", "a", "a", "b"]}', "--metric exact"),
        ("[1]", "line 2: not a JSON object"),
        ("{", "line 2: not valid JSON"),
    ],
)
def test_bad_data_is_named(tmp_path, line, message, overlap):
    file = str(tmp_path / "a.jsonl")
    Path(file).write_text('{"question": "b", "answers": ["b"]}\n' + line)
    with pytest.raises(ValueError, match=message):
        script.load_data(Args(file, file, file))


def test_convert_vqa_joins_questions_answers_and_images(tmp_path):
    questions = [{"question_id": 70 + n, "image_id": 7, "question": f"Q{n}?"} for n in range(2)]
    annotations = [{"question_id": 71 - n, "answers": [{"answer": f"a{1 - n}"}] * 10} for n in range(2)]
    (tmp_path / "q.json").write_text(json.dumps({"questions": questions}))
    (tmp_path / "a.json").write_text(json.dumps({"annotations": annotations}))
    settings = convert_vqa.Settings(tmp_path / "q.json", tmp_path / "a.json", tmp_path, tmp_path / "out/val.jsonl")
    with pytest.raises(SystemExit, match="no image 7, for question 70"):
        convert_vqa.main(settings)
    image = tmp_path / "COCO_val2014_000000000007.jpg"
    image.write_bytes(b"")
    convert_vqa.main(settings)
    rows = icd_tasks.read_examples(settings.output)
    assert [row[:3] for row in rows] == [("70", "Q0?", ("a0",) * 10), ("71", "Q1?", ("a1",) * 10)]
    assert rows[0].image.resolve() == image
    with pytest.raises(SystemExit, match="exists"):
        convert_vqa.main(settings)
