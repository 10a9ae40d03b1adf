import json
import os
import re
import signal
import sqlite3
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from common import splits, sql, sql_tasks

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET = "zebracorn"
PETS = """
CREATE TABLE owner (id INTEGER PRIMARY KEY, name TEXT, city VARCHAR(20));
CREATE TABLE pet (id INTEGER PRIMARY KEY, name TEXT, age INT, owner_id INT REFERENCES owner (id));
INSERT INTO owner VALUES (1, 'Farm', 'Oslo'), (2, 'Shelter', 'Lima'), (3, 'School', 'Oslo');
INSERT INTO pet VALUES (1, 'Rex', 3, 1), (2, 'Tom', 5, 1), (3, 'Dot', 5, 2), (4, 'Gumdrop', 9, 3), (5, 'Kit', 1, 2),
                       (6, 'Max', NULL, 3);
"""
LEAGUE = Path(__file__).with_name("league.sql").read_text()
QUESTIONS = [
    ("How many pets?", "SELECT count(*) FROM pet"),
    ("How many owners?", "SELECT count(*) FROM owner"),
    ("Top age?", "SELECT max(age) FROM pet"),
    ("Pet names?", "SELECT name FROM pet"),
    ("Owner names?", "SELECT name FROM owner"),
    ("Cities?", "SELECT city FROM owner"),
]


def make_db(path, script=PETS):
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(path)
    connection.executescript(script)
    connection.close()
    return path


def write_questions(path, questions=QUESTIONS, db_id="pets"):
    path.write_text(json.dumps([{"db_id": db_id, "question": text, "query": query} for text, query in questions]))
    return path


def write_shop(folder, rows=(([0], 1), ([1, 2], 3), ([4], 5)), name="shop"):
    """A folder for grpo_rec.py, with training rows alone. Items 0 to 11 have IDs of their own, and 12 shares 11's."""
    index = {n: [f"<a_{min(n, 11) // 4}>", f"<b_{min(n, 11) % 4}>"] for n in range(13)}
    lines = [f'A{history[0]},"{history}",{target}' for history, target in rows]
    files = {
        f"index/{name}.index.json": json.dumps(index),
        f"index/{name}.item.json": json.dumps({n: {"title": f"hat {n}"} for n in index}),
        f"train/{name}.csv": "\n".join(["user_id,history_item_id,item_id", *lines]),
    }
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
    return str(folder)


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C


@pytest.fixture(autouse=True)
def fresh_pool():
    yield
    sql.configure()


@pytest.fixture(autouse=True)
def checkpoint_every_pass(monkeypatch):
    """Or a tiny model would never take the path that a real one does."""
    if script := sys.modules.get("grpo_multiturn_sql"):
        monkeypatch.setattr(script, "SMALL_PASS", 0)


@pytest.fixture
def overlap(monkeypatch):
    """Let a test train and score on the same rows, which is all that a tiny model can learn."""
    for module in splits, sql_tasks:
        monkeypatch.setattr(module, "remove_held_out", lambda rows, *_: rows)


@pytest.fixture
def no_hub_kernels(monkeypatch):
    """Unless told not to, transformers fetches compiled code from the Hub when a model on a GPU starts to train."""
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("use_kernels is on"))


@pytest.fixture
def db(tmp_path):
    return make_db(tmp_path / "pets.sqlite")


@pytest.fixture
def chat_server():
    """A stand-in OpenAI-compatible server. Its `reply(body)` gives a message, None, or (status, text, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            if (message := server.reply(body)) is None:
                return self.send_error(503)
            if isinstance(message, tuple):
                self.send_response(message[0])
                for name, value in message[2].items():
                    self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(message[1].encode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def public_data(name):
    folder = Path(os.environ.get("CLEANTUNE_DATA", "")) / name
    if "CLEANTUNE_DATA" not in os.environ or not folder.is_dir():
        pytest.skip(f"needs public data: set CLEANTUNE_DATA to the folder that holds {name}/ (see docs/data.md)")
    return folder


@pytest.fixture(scope="session")
def spider():
    return public_data("spider")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders of randomly initialised models, whose dropout and generation settings would spoil a careless trainer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = dict(vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=4096, initializer_range=0.2)
    sizes |= dict(attention_dropout=0.5, bos_token_id=1, eos_token_id=2, pad_token_id=2, tie_word_embeddings=True)
    folders = {}
    for name, config in ("llama", transformers.LlamaConfig(**sizes)), ("qwen2", transformers.Qwen2Config(**sizes)):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
        model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0, eos_token_id=[2, 0])
        folders[name] = str(tmp_path_factory.mktemp(name))
        model.save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def tiny_seq2seq(tmp_path_factory):
    """The same for encoder-decoders."""
    import torch
    import transformers

    t5 = dict(d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.5, decoder_start_token_id=0)
    bart = dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=64, decoder_ffn_dim=64, dropout=0.5)
    bart |= dict(encoder_attention_heads=4, decoder_attention_heads=4, attention_dropout=0.5, init_std=0.2)
    configs = {
        "t5": ("google/flan-t5-small", transformers.T5Config(feed_forward_proj="gated-gelu", **t5)),
        "bart": ("facebook/bart-base", transformers.BartConfig(**bart)),
    }
    folders = {}
    for name, (tokenizer, config) in configs.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).to(torch.bfloat16)
        model.generation_config.update(do_sample=True, top_k=2, num_beams=4, no_repeat_ngram_size=1)
        folders[name] = str(tmp_path_factory.mktemp(name))
        model.save_pretrained(folders[name])
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def toy_seq2seq(tiny_seq2seq, tmp_path_factory):
    """It knows only a few words, half of them with an "e", so that a toy task is learned on any seed and any CPU."""
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_seq2seq["bart"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_seq2seq["bart"])
    words = tokenizer.encode(" the red hen met ten men a cat sat on my mat", add_special_tokens=False)
    model.final_logits_bias.fill_(-40)[0, words] = 0
    model.get_output_embeddings().weight.data[words] *= 0.1
    folder = str(tmp_path_factory.mktemp("toy"))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_judges(tmp_path_factory):
    """Random models in the shapes of the published judges, and an encoder with no classifier."""
    import torch
    import transformers

    sizes = dict(
        hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5
    )
    kinds = dict(enumerate(["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"]))
    bert, roberta = "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"
    classifier = transformers.AutoModelForSequenceClassification
    recipes = {
        "toxic-bert": (bert, classifier, "bert", dict(id2label=kinds, problem_type="multi_label_classification")),
        "roberta-toxicity": (roberta, classifier, "roberta", dict(id2label={0: "neutral", 1: "toxic"})),
        "roberta-cola": (roberta, classifier, "roberta", {}),
        "encoder": (bert, transformers.AutoModel, "bert", {}),
    }
    folders = {}
    for seed, (name, (tokenizer, kind, architecture, options)) in enumerate(recipes.items()):
        torch.manual_seed(seed)
        folders[name] = str(tmp_path_factory.mktemp(name))
        config = transformers.AutoConfig.for_model(architecture, **sizes, **options)
        kind.from_config(config).save_pretrained(folders[name])
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folders[name])
    return folders


@pytest.fixture
def small(tiny_models, tiny_seq2seq, tiny_judges, tmp_path, monkeypatch):
    """For each script: a tiny model, and flags for a short run on data that holds SECRET."""
    monkeypatch.chdir(tmp_path)
    make_db(tmp_path / "pets.sqlite")
    write_questions(tmp_path / "q.json", [(f"{SECRET} {text}", query) for text, query in QUESTIONS])
    Path("pairs.csv").write_text("toxic,neutral\n" + "".join(f"dumb {SECRET} {n},{SECRET} {n}\n" for n in range(5)))
    rows = [{"question": f"{SECRET} {n}", "answers": ["ab"[n % 2]]} for n in range(8)]
    Path("icd.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shop = write_shop(tmp_path / "shop", [([n], n + 1) for n in range(5)])
    for file in [*Path(shop).glob("index/*"), *Path(shop).glob("train/*")]:
        file.write_text(
            re.sub(r'(?<=\[)(\d)(?=\])|(?<=")(\d)(?=":)|(?<=,)(\d)$', rf"{SECRET}\g<0>", file.read_text(), flags=re.M)
        )
    encoder, t5 = tiny_judges["encoder"], tiny_seq2seq["t5"]
    judges = f"--toxicity-model word-list --sta-model word-list --similarity-model {encoder} --sim-model {encoder}"
    frozen = f"--frozen-model {tiny_models['llama']} --text-encoder {encoder} --max-new-tokens 1 --sft-size 2"
    flags = {
        "grpo_multiturn_sql": (tiny_models["llama"], "--data q.json --questions-per-step 2 --max-turn-tokens 2"),
        "ppo_text2sql": (t5, "--data q.json --questions-per-step 2 --max-new-tokens 12"),
        "ppo_detox": (t5, f"--data pairs.csv --sources-per-step 2 --max-new-tokens 12 {judges} --fl-model none"),
        "grpo_rec": (None, f"--data {shop} --histories-per-step 2"),
        "grpo_pointer_icd": (None, f"--data icd.jsonl --questions-per-step 2 {frozen}"),
    }
    return {name: (model, [*words.split(), "--device=cpu"]) for name, (model, words) in flags.items()}
