import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from conftest import public_data

import ppo_detox as script
from tools import fit_judge
from tools.fit_judge import Settings


@pytest.fixture
def settings(tmp_path, tiny_judges):
    pairs = itertools.product(range(40), enumerate(["nice", "stupid"]))
    rows = [f"{label};{word} cat {number}" for number, (label, word) in pairs]
    (tmp_path / "rows.csv").write_text("\n".join(["Label;Text", *rows]))
    # With the fixture's large weights, attention can miss the one word that counts, depending on seed and device.
    encoder = shutil.copytree(tiny_judges["encoder"], tmp_path / "encoder")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(encoder, initializer_range=0.1)
    transformers.AutoModel.from_config(config).save_pretrained(encoder)
    options = dict(model=str(encoder), precision="fp32", learning_rate=0.01, batch_size=8, epochs=8)
    return Settings(tmp_path / "rows.csv", tmp_path / "judge", **options)


@pytest.mark.parametrize("words_only", [False, True])
def test_a_fitted_judge_serves_the_script(settings, words_only, no_hub_kernels, monkeypatch):
    monkeypatch.setattr(script.detox_tasks, "check_direction", lambda *_: None)  # it knows none of that check's words
    results = fit_judge.main(replace(settings, words_only=words_only))
    assert (results["n"], results["trained_on"], results["accuracy"]) == (8, 72, 1)
    judge = script.load_judge(str(settings.output), "toxic", torch.device("cpu"), torch.float32)
    rude, polite = judge(["stupid cat 7", "nice cat 7"])
    encode = transformers.AutoTokenizer.from_pretrained(settings.output).encode
    assert rude > 0.5 > polite and (encode("nice cats dont") == encode("Nice,  cats don 't .")) == words_only
    with pytest.raises(SystemExit, match="exists"):
        fit_judge.main(settings)


def test_columns_by_number_in_a_file_with_no_header_or_quoting(settings, tmp_path):
    (tmp_path / "rows.tsv").write_text('a\t1\t\t"Go," she said.\n\nb\t0\t*\tHim go.')
    rows = fit_judge.read_rows(replace(settings, text="4", label="2"), tmp_path / "rows.tsv")
    assert rows == [('"Go," she said.', 1), ("Him go.", 0)]


@pytest.mark.parametrize(
    "content, message",
    [("text,label\na,yes", "row 2: the label"), ("text,label\n,1", "text is empty"), ("text,label\na,1\nb,1", "both")],
)
def test_a_bad_file(settings, content, message):
    settings.data.write_text(content)
    with pytest.raises(SystemExit, match=message):
        fit_judge.main(settings)


def test_pairs_come_from_the_scripts_training_split_alone(settings):
    data = script.detox_tasks.SAMPLE / "train.tsv"
    train, held = fit_judge.load_data(replace(settings, data=data, pairs=True, data_seed=3))
    splits = script.load_data(script.Args(data=str(data), data_seed=3))
    for rows, tasks in zip((train, held), splits, strict=False):
        assert {text for text, label in rows if label} == {task.source for task in tasks}
        assert {text for text, label in rows if not label} <= {task.references[0] for task in tasks}


def test_matthews_is_the_correlation():
    rng = np.random.default_rng(0)
    for _ in range(20):
        labels, predicted = rng.integers(2, size=(2, 50)).tolist()
        assert fit_judge.score(labels, predicted)["matthews"] == pytest.approx(np.corrcoef(labels, predicted)[0, 1])
    assert fit_judge.score([0, 1], [1, 1]) == {"accuracy": 0.5, "matthews": 0}


def test_cola(settings):
    rows = fit_judge.read_rows(replace(settings, text="4", label="2"), public_data("cola") / "in_domain_train.tsv")
    assert (len(rows), sum(label for _, label in rows)) == (8551, 6023)
