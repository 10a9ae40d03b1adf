"""GRPO for in-context demonstrations: a small pointer network learns which examples help a frozen model.

    python grpo_pointer_icd.py                        # the bundled sample, on a laptop
    python grpo_pointer_icd.py --data path/to/trec

1. A question's pool is its nearest training examples. The pointer picks some of them, one after another.
2. A group of such candidates comes from beam search, sampling and random picks.
3. The frozen model answers after each candidate's first 1, 2, 3 and 4 demonstrations. Its accuracy is the reward.
4. Warm start, on one stored set of groups: imitate the best candidate, then all, weighted by their rewards (RCE).
5. GRPO: score new groups, normalise the rewards within each, and update on the clipped ratio with an adaptive KL term.

Sources: Lever-Plus (github.com/yunsoft2019/Lever-Plus) for the method, GRPO (arXiv:2402.03300), VQA (arXiv:1505.00468).
Departures: GRPO scores fresh candidates, unless --candidates names a file; the KL is exact, not estimated; the pointer
is a small GRU that starts at the nearest neighbours, and may learn to trust a linear guess at the answer; the learning
rates are higher.
"""

import copy
import hashlib
import itertools
import json
import math
import os
import platform
import random
import re
import shutil
import sqlite3
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers
import tyro
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

from common import rewards, tables

FORMAT_VERSION = 1  # of the run folder and the cache
PRINTED = ("score", "shots_")  # the columns of the closing table
SAMPLE = Path(rewards.__file__).parent / "samples" / "icd"
PACKABLE = ("llama", "qwen2", "idefics3")  # architectures tested on packed rows; others use a plain `generate`

# The official VQA evaluator's tables. It restores one missing apostrophe in these words.
MARKS = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
CONTRACTED = """ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't
    he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've
    needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've"""
SPELLING = {word[:at] + word[at + 1 :]: word for word in CONTRACTED.split() for at, c in enumerate(word) if c == "'"}
SPELLING |= {word: str(number) for number, word in enumerate(NUMBERS)} | {"none": "0", "somebody'd": "somebodyd"}


@dataclass
class Args:
    data: str | None = None
    """a JSONL file, or a folder with train.jsonl and optionally val.jsonl and test.jsonl; by default the sample"""
    eval_data: str | None = None
    """the reported split; by default the folder's test.jsonl, else a tenth of --data"""
    val_data: str | None = None
    """the validation split; by default the folder's val.jsonl, else up to a tenth of --data"""
    metric: Literal["auto", "vqa", "exact"] = "auto"
    """auto takes VQA accuracy when every question has four or more answers, and exact match when none has"""
    candidates: str | None = None
    """train on this file of scored candidates, such as a run's candidates.json, and score no new ones"""
    cache_dir: str = "runs/cache"
    """keeps embeddings and the frozen model's answers; parallel runs may share it"""

    model: str | None = None
    """a saved pointer network; by default a new one"""
    width: int = 128
    """of a new pointer"""
    frozen_model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """the causal or vision-language model that answers; with None and --candidates, nothing is evaluated"""
    instruction: str = ""
    """opens the frozen model's prompt"""
    max_new_tokens: int = 6
    """of an answer, which also ends at a line break"""
    max_prompt_tokens: int = 2048
    """a longer prompt is not run, and scores 0"""
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """embeds questions and answers; a CLIP model works"""
    image_encoder: str = "facebook/dinov2-small"
    """embeds images, if there are any; a CLIP model works"""
    run_dir: str | None = None
    """where the run is saved, by default a new folder in runs/; the same command and folder resumes"""
    seed: int = 1
    """seeds the new weights, the order of questions and the sampling"""
    data_seed: int = 0
    """seeds the splits, their samples and the random baseline"""
    device: str | None = None
    """by default CUDA, then MPS, then CPU"""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """of the frozen model (the pointer is always fp32); auto takes bf16 where the hardware has it"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project: str = "cleantune"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    log_samples: bool = False
    """with --track, also send tables of inputs and outputs; without it no text of your data is sent"""
    save: bool = True
    """turn it off in a sweep: no checkpoint is written, and the models are deleted when the run ends"""

    eval_only: bool = False
    """score --model on the reported split, without training"""
    report: bool = True
    """score the reported split at the end; turn it off while you tune, and on again for the run that you keep"""
    eval_size: int = 0
    """questions to draw from the reported split (0: all)"""
    val_size: int = 100
    """questions to validate on (0: no validation)"""
    eval_every: int = 20
    """RL steps between validations (0: only at the end of a stage)"""
    save_every: int = 10
    """RL steps between checkpoints (0: only at the end)"""

    pool_size: int = 64
    """nearest training examples to pick from"""
    shots: int = 4
    """demonstrations to pick"""
    group: list[int] = field(default_factory=lambda: [1, 2, 1])
    """candidates in a group from beam search, from sampling, and at random"""
    source_weights: list[float] = field(default_factory=lambda: [1.0, 0.7, 0.4, 0.5])
    """of the advantages of beam, sampled, random and any other candidates; 0 leaves a source out"""
    temperature: float = 1.0
    """of sampling, and of the policy in GRPO"""
    hard_weight: float = 1.0
    """of the reward's part that is 1 when the accuracy is above 0"""
    soft_weight: float = 1.0
    """of the accuracy itself"""
    shot_weights: list[float] = field(default_factory=lambda: [0.2, 0.3, 0.2, 0.3])
    """of the reward after 1, 2, 3... demonstrations; with fewer --shots the first ones are scaled to the same sum"""

    sft_size: int = 64
    """questions whose groups are scored for the warm start (0: all)"""
    sft_steps: int = 30
    """supervised steps on each group's best candidate"""
    sft_batch_size: int = 16
    """groups in a supervised or RCE step"""
    sft_learning_rate: float = 1e-3
    """of AdamW, in the supervised steps"""
    rce_epochs: int = 5
    """passes of reward-weighted cross-entropy, while tau falls from 2 to 0.5"""
    rce_learning_rate: float = 1e-3
    """of AdamW, in RCE"""
    total_steps: int = 20
    """GRPO steps, each one rollout and its updates"""
    questions_per_step: int = 8
    """groups in a rollout"""
    learning_rate: float = 1e-4
    """of AdamW, in GRPO"""
    warmup_steps: int = 3
    """RL steps over which the learning rate rises"""
    decay_steps: int | None = None
    """RL steps over which the learning rate falls to 0; by default it stays constant"""
    update_epochs: int = 2
    """updates on each rollout"""
    clip_coef: float = 0.2
    """the ratio is clipped this far from 1"""
    scale_rewards: Literal["group", "none"] = "group"
    """advantages are a z-score clipped at 5, or only centred and clipped at 2"""
    kl_coef: float = 0.1
    """the first weight of the KL term against the pointer after RCE"""
    kl_band: list[float] = field(default_factory=lambda: [0.01, 0.05])
    """that weight is divided by 1.5 when the KL of a pick is below this band, and multiplied when above"""
    max_grad_norm: float = 1.0
    """gradients are clipped to this norm"""
    rollout_tokens: int = 1024
    """prompt tokens in one pass of the frozen model"""


def check_args(args: Args) -> None:
    positive = {"width", "max_new_tokens", "max_prompt_tokens", "pool_size", "shots", "temperature", "sft_batch_size"}
    positive |= {"questions_per_step", "decay_steps", "update_epochs", "max_grad_norm", "rollout_tokens"}
    for name, given in asdict(args).items():
        for value in given if isinstance(given, list) else [given]:
            if type(value) in (int, float) and (not 0 <= value < float("inf") or (value == 0 and name in positive)):
                raise ValueError(f"{flag(name)} must be {'above 0' if name in positive else '0 or more'}, not {value}")
    for name, length in ("group", 3), ("source_weights", 4), ("kl_band", 2):
        if len(getattr(args, name)) != length:
            raise ValueError(f"{flag(name)} needs {length} numbers")
    if not args.candidates and sum(n for n, weight in zip(args.group, args.source_weights, strict=False) if weight) < 2:
        raise ValueError("--group must give at least 2 candidates from sources whose --source-weights are above 0")
    if args.shots > min(args.pool_size, len(args.shot_weights)) or not any(args.shot_weights[: args.shots]):
        raise ValueError("--shots needs as many --shot-weights, not all 0, and a --pool-size at least as large")
    if not args.frozen_model and (args.eval_only or not args.candidates):
        raise ValueError("--frozen-model None can only train, and needs --candidates")
    if args.eval_only and not args.model:
        raise ValueError("--eval-only needs a saved pointer as --model")


# ------------------------------------------------------------------------------------------------------ Data and prompt


class Example(NamedTuple):
    id: str
    question: str
    answers: tuple[str, ...]
    image: Path | None = None
    image_hash: str = ""

    @property
    def answer(self) -> str:
        """What it shows as a demonstration."""
        return Counter(self.answers).most_common(1)[0][0]


class Data(NamedTuple):
    train: list[Example]  # also the demonstrations
    val: list[Example]
    test: list[Example]
    ids: set[str]  # of the training file, with the rows that were held out of it
    metric: str


def words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())) or text


def open_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def read_examples(path: Path) -> list[Example]:
    examples: dict[str, Example] = {}
    digest = cache(lambda file: hashlib.sha256(file.read_bytes()).hexdigest())
    for where, record in tables.read_jsonl(path):
        row = {key.strip().lower(): value for key, value in record.items()}
        question, answers, image = row.get("question"), row.get("answers"), row.get("image")
        answers = answers if isinstance(answers, list) else [answers]
        if not (isinstance(question, str) and question.strip()):
            raise ValueError(f"{where}: needs a `question`")
        if not answers or not all(isinstance(answer, str | int | float) and str(answer).strip() for answer in answers):
            raise ValueError(f"{where}: needs `answers`, a list of texts")
        file = path.parent / str(image) if image else None
        if file and not file.is_file():
            raise ValueError(f"{where}: no image at {file}")
        key = str(row.get("id", len(examples)))
        if key in examples:
            raise ValueError(f"{where}: the id {key} is used twice")
        texts = tuple(str(answer).strip() for answer in answers)
        examples[key] = Example(key, question.strip(), texts, file, digest(file) if file else "")
    if not examples:
        raise ValueError(f"{path}: no questions")
    return list(examples.values())


def load_data(args: Args) -> Data:
    path, rng = Path(args.data or SAMPLE), random.Random(args.data_seed)
    train = everything = read_examples(path / "train.jsonl" if path.is_dir() else path)
    held = []
    for given, name, size in (
        (args.eval_data, "test", args.eval_size or sys.maxsize),
        (args.val_data, "val", args.val_size),
    ):
        if given or (path / f"{name}.jsonl").is_file():
            rows = read_examples(Path(given or path / f"{name}.jsonl"))
        else:  # an image's questions, or the copies of a question with no image, stay on one side
            keys = [row.image_hash or words(row.question) for row in train]
            count = min(math.ceil(len(set(keys)) / 10), size if name == "val" else sys.maxsize)
            chosen = set(rng.sample(sorted(set(keys)), count))
            rows = [row for row, key in zip(train, keys, strict=True) if key in chosen]
            train = [row for row, key in zip(train, keys, strict=True) if key not in chosen]
        held.append(rows if size >= len(rows) else random.Random(args.data_seed).sample(rows, size))
    if not train:
        raise ValueError(f"{path}: too few questions to hold some out; add more, or pass --eval-data and --val-data")
    test, val = held
    voted = {len(row.answers) >= 4 for row in train + val + test}
    metric = args.metric if args.metric != "auto" else "vqa" if True in voted else "exact"
    if metric == "vqa" and False in voted:
        raise ValueError(f"{path}: VQA accuracy needs four or more answers for every question; or use --metric exact")
    return Data(train, val, test, {row.id for row in everything}, metric)


class Index(NamedTuple):
    """The training, validation and reported examples in that order, and what the pointer reads of each."""

    examples: list[Example]
    queries: Tensor  # [examples, size]: the unit vectors of the question and any image, side by side
    answers: Tensor  # [training examples, size]
    guesses: Tensor  # [examples, size]: what `guess_answers` expects of each one's answer
    bank: int  # how many of them are for training, and so can be demonstrations


@torch.no_grad()
def embed(args: Args, name: str, keys: list[str], read_image: Callable[[str], Image.Image] | None = None) -> Tensor:
    """A unit vector for each text, or for each image that `read_image` finds by its hash."""

    @cache
    def load() -> tuple[Any, Any]:
        reader: Any = transformers.AutoImageProcessor if read_image else transformers.AutoTokenizer
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        return model.to(choose_hardware(args)[0]).eval(), reader.from_pretrained(name)

    def compute(batch: list[str]) -> list[bytes]:
        model, reader = load()
        if read_image:
            inputs = reader(list(map(read_image, batch)), return_tensors="pt").to(model.device)
            vectors = getattr(model, "get_image_features", model)(**inputs).pooler_output.flatten(1)
        else:
            options = {"padding": True, "truncation": True, "split_special_tokens": True, "return_tensors": "pt"}
            inputs = reader(batch, max_length=min(256, reader.model_max_length), **options).to(model.device)
            if hasattr(model, "get_text_features"):  # CLIP
                vectors = model.get_text_features(**inputs).pooler_output
            else:
                vectors = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(dim=1)
        return [vector.tobytes() for vector in nn.functional.normalize(vectors).cpu().numpy()]

    found = remember(args, ["embedding", identify(name), bool(read_image)], keys, compute)
    return torch.from_numpy(np.stack([np.frombuffer(value, np.float32) for value in found]))


def guess_answers(queries: Tensor, answers: Tensor) -> Tensor:
    """Ridge regression from question to answer, on the training examples. Each of those is left out of its own fit."""
    inputs = nn.functional.pad(queries, (0, 1), value=1.0).double()
    known, targets = inputs[: len(answers)], answers.double()
    solved = torch.linalg.solve(known.T @ known + torch.eye(known.shape[1]), known.T)
    guesses, leverage = inputs @ (solved @ targets), (known * solved.T).sum(dim=1, keepdim=True)
    guesses[: len(answers)] = (guesses[: len(answers)] - leverage * targets) / (1 - leverage)
    return guesses.float()


def build_index(args: Args, data: Data) -> Index:
    examples = data.train + data.val + data.test
    texts = [row.question for row in examples] + [row.answer for row in data.train]
    queries, answers = embed(args, args.text_encoder, texts).split([len(examples), len(data.train)])
    if files := {row.image_hash: row.image for row in examples if row.image}:
        found = embed(args, args.image_encoder, list(files), lambda key: open_image(files[key]))
        vectors = dict(zip(files, found, strict=True)) | {"": torch.zeros(found.shape[1])}
        queries = torch.cat([queries, torch.stack([vectors[row.image_hash] for row in examples])], dim=1)
    device, _ = choose_hardware(args)
    guesses = guess_answers(queries, answers)
    return Index(examples, queries.to(device), answers.to(device), guesses.to(device), len(data.train))


def gives_away(question: Example, demonstration: Example) -> bool:
    same_image = bool(question.image_hash) and question.image_hash == demonstration.image_hash
    return same_image or words(question.question) == words(demonstration.question)


def first_allowed(index: Index, question: int, order: Iterable[int], count: int) -> list[int]:
    """The first `count` demonstrations that do not give the question away. Where they run out, -1 stands for none."""
    allowed = (other for other in order if not gives_away(index.examples[question], index.examples[other]))
    return list(itertools.islice(itertools.chain(allowed, itertools.repeat(-1)), count))


def find_pool(args: Args, index: Index, question: int) -> list[int]:
    order = (index.queries[: index.bank] @ index.queries[question]).argsort(descending=True, stable=True)
    return first_allowed(index, question, order.tolist(), args.pool_size)


def make_prompt(args: Args, reader: Any, demonstrations: list[Example], question: Example) -> str:
    """`reader` is the frozen model's tokenizer or processor. A vision-language model gets a chat, and others text."""
    tokenizer = getattr(reader, "tokenizer", reader)

    def plain(text: str) -> str:  # a space spoils a control token, and a line break would end an answer
        return " ".join(control_tokens(tokenizer).sub(lambda token: " ".join(token[0]), text).split())

    opening = f"{args.instruction}\n\n" if args.instruction else ""
    if reader is tokenizer:
        shown = "".join(f"Question: {plain(row.question)}\nAnswer: {plain(row.answer)}\n\n" for row in demonstrations)
        return f"{opening}{shown}Question: {plain(question.question)}\nAnswer:"
    messages = []
    for row in *demonstrations, question:
        content = [{"type": "image"}] * bool(row.image) + [{"type": "text", "text": opening + plain(row.question)}]
        messages += [{"role": "user", "content": content}]
        messages += [{"role": "assistant", "content": [{"type": "text", "text": plain(row.answer)}]}]
    return reader.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)


@cache
def control_tokens(tokenizer: Any) -> re.Pattern:
    controls = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(controls) or "(?!)")


# --------------------------------------------------------------------------------------------------------------- Reward


def clean_answer(text: str) -> str:
    """A model's `Yes.` is `yes`, which the official metric does not always grant."""
    return text.split("\n")[0].strip().removesuffix(".").lower()


def vqa_normalise(text: str) -> str:
    original, in_number = text, re.search(r"\d,\d", text)
    for mark in MARKS:
        text = text.replace(mark, "" if in_number or f"{mark} " in original or f" {mark}" in original else " ")
    text = re.sub(r"\.(?!\d)", "", text, count=32)
    return " ".join(SPELLING.get(word, word) for word in text.lower().split() if word not in ("a", "an", "the"))


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """The official metric: leaving out each annotator in turn, three others who agree give full marks."""
    texts = [re.sub(r"[\n\t]", " ", text).strip() for text in (prediction, *answers)]
    prediction, *answers = map(vqa_normalise, texts) if len(set(texts[1:])) > 1 else texts
    return sum(min(1, (answers.count(prediction) - (answer == prediction)) / 3) for answer in answers) / len(answers)


def accuracy(metric: str, output: str | None, answers: Sequence[str]) -> float:
    if output is None:  # the prompt was too long
        return 0.0
    if metric == "vqa":
        return vqa_accuracy(clean_answer(output), [answer.lower() for answer in answers])
    return float(clean_answer(output) in [clean_answer(" ".join(answer.split())) for answer in answers])


def compute_reward(args: Args, accuracies: list[float]) -> tuple[float, list[float]]:
    """From the accuracy after 1, 2, 3... demonstrations: the raw reward, and its value at each."""
    parts = [args.hard_weight * (soft > 0) + args.soft_weight * soft for soft in accuracies]
    return float(np.average(parts, weights=args.shot_weights[: len(parts)])) * sum(args.shot_weights), parts


class Frozen:
    """The model that answers. It is loaded when an answer is first missing from the cache."""

    def __init__(self, args: Args, name: str) -> None:
        self.args, self.name, self.config = args, name, transformers.AutoConfig.from_pretrained(name)
        self.sees, self.packs = hasattr(self.config, "vision_config"), self.config.model_type in PACKABLE
        reader: Any = transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
        self.reader = reader.from_pretrained(name)
        self.tokenizer = getattr(self.reader, "tokenizer", self.reader)
        if self.sees:  # one tile an image; with five images in a prompt, more would fill the context
            self.reader.image_processor.do_image_splitting = False
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", sys.maxsize)
        self.limit = min(args.max_prompt_tokens, limit - args.max_new_tokens)
        device, dtype = choose_hardware(args)
        self.context = ["answer", identify(name), device.type, str(dtype), args.max_new_tokens, self.limit]
        self.model: Any = None
        self.image_inputs = lru_cache(maxsize=2048)(self.encode_image)

    def answer(self, prompts: list[list[Example]]) -> list[str | None]:
        """The output after each list of demonstrations and a last, open question. None if that is too long."""
        texts = [make_prompt(self.args, self.reader, rows[:-1], rows[-1]) for rows in prompts]
        jobs = {}
        keys = [json.dumps([text, [row.image_hash for row in rows]]) for text, rows in zip(texts, prompts, strict=True)]
        for key, text, rows in zip(keys, texts, prompts, strict=True):
            jobs[key] = text, [row.image for row in rows if row.image]

        def compute(batch: list[str]) -> list[bytes]:
            self.load()
            generate = self.generate_packed if self.packs else self.generate_plain
            return [json.dumps(output).encode() for output in generate([jobs[key] for key in batch])]

        return list(map(json.loads, remember(self.args, self.context, keys, compute)))

    def load(self) -> None:
        if self.model is None:
            kind: Any = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
            device, dtype = choose_hardware(self.args)
            self.model = kind.from_pretrained(self.name, dtype=dtype).to(device).eval()
            pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
            ends = [self.tokenizer.eos_token_id, *np.ravel(self.model.generation_config.eos_token_id).tolist()]
            self.stops = {token for token, piece in enumerate(pieces) if "\n" in piece} | set(ends) - {None}
            greedy = {"max_new_tokens": self.args.max_new_tokens, "eos_token_id": sorted(self.stops), "pad_token_id": 0}
            self.model.generation_config = transformers.GenerationConfig(**greedy)

    def generate_plain(self, jobs: list[tuple[str, list[Path]]]) -> list[str | None]:
        outputs: list[str | None] = []
        for text, files in jobs:
            images = {"images": list(map(open_image, files))} if files else {}
            inputs = self.reader(text=text, **images, add_special_tokens=not self.sees, return_tensors="pt")
            length = inputs["input_ids"].shape[1]
            if length > self.limit:
                outputs.append(None)
                continue
            output = self.model.generate(**inputs.to(self.model.device))
            outputs.append(self.tokenizer.decode(output[0, length:], skip_special_tokens=True))
        return outputs

    def encode_image(self, file: Path) -> Tensor:
        """The input embeddings that take the place of the image token."""
        inputs = self.reader(text=self.reader.image_token, images=[open_image(file)], add_special_tokens=False)
        ids = torch.tensor(np.array(inputs["input_ids"])).to(self.model.device)
        pixels = torch.tensor(np.array(inputs["pixel_values"])).to(self.model.device)
        embeddings = self.model.get_input_embeddings()(ids[0])
        embeddings[ids[0] == self.reader.image_token_id] = self.model.get_image_features(pixels).pooler_output[0]
        return embeddings

    @torch.no_grad()
    def generate_packed(self, jobs: list[tuple[str, list[Path]]]) -> list[str | None]:
        """Prompts are packed as a prefix tree. A token is a number, or a row of an image's embeddings."""
        outputs: list[str | None] = [None] * len(jobs)
        trees: list[dict[tuple, int]] = [{}]  # from (parent's slot, token) to slot
        paths: list[dict[int, list[int]]] = [{}]
        for number, (text, files) in enumerate(jobs):
            tokens, images = [], iter(files)
            for token in self.tokenizer.encode(text, add_special_tokens=not self.sees):
                if self.sees and token == self.reader.image_token_id:
                    file = next(images)
                    tokens += [(file, row) for row in range(len(self.image_inputs(file)))]
                else:
                    tokens.append(token)
            if len(tokens) > self.limit:
                continue
            if len(trees[-1]) >= self.args.rollout_tokens:
                trees.append({})
                paths.append({})
            path = [-1]
            for token in tokens:
                path.append(trees[-1].setdefault((path[-1], token), len(trees[-1])))
            paths[-1][number] = path[1:]
        for tree, batch in zip(trees, paths, strict=True):
            written = self.decode([token for _, token in tree], list(batch.values())) if batch else []
            for number, ids in zip(batch, written, strict=True):
                outputs[number] = self.tokenizer.decode(ids, skip_special_tokens=True)
        return outputs

    def decode(self, tokens: list[Any], paths: list[list[int]]) -> list[list[int]]:
        """Greedy tokens after each path through the slots of one packed row."""
        table, device = self.model.get_input_embeddings().weight, self.model.device
        inputs = torch.stack([table[t] if isinstance(t, int) else self.image_inputs(t[0])[t[1]] for t in tokens])
        seen = torch.zeros(len(paths), len(tokens), dtype=torch.bool, device=device)
        for number, path in enumerate(paths):
            seen[number, path] = True
        visible = seen[seen.int().argmax(dim=0)].tril()  # a slot sees the earlier ones of any path through it
        written: list[list[int]] = [[] for _ in paths]
        running, last, past = list(range(len(paths))), [path[-1] for path in paths], transformers.DynamicCache()
        for _ in range(self.args.max_new_tokens):
            mask = torch.where(visible, 0.0, -torch.inf).to(inputs.dtype)[None, None]
            layout = {"attention_mask": mask, "position_ids": visible.sum(dim=1)[None] - 1}
            hidden = self.model.base_model(inputs_embeds=inputs[None], **layout, cache=past, use_cache=True)[0]
            chosen = self.model.get_output_embeddings()(hidden[0, last]).argmax(dim=1).tolist()
            for number, token in zip(running, chosen, strict=True):
                written[number].append(token)
            going = [row for row, token in enumerate(chosen) if token not in self.stops]
            if not going:
                break
            running, last = [running[row] for row in going], list(range(len(going)))
            inputs = table[[chosen[row] for row in going]]
            visible = seen = torch.cat([seen[going], torch.eye(len(going), dtype=torch.bool, device=device)], dim=1)
        return written


def ask(frozen: Frozen, index: Index, questions: list[int], lists: list[list[int]], metric: str) -> list[list[dict]]:
    """For each question and its demonstrations: the output and its accuracy after the first 1, 2, 3... of them."""
    prompts = []
    for question, picked in zip(questions, lists, strict=True):
        prefixes = [picked[:count] for count in range(1, len(picked) + 1)] or [[]]
        prompts.append([[index.examples[n] for n in [*prefix, question] if n >= 0] for prefix in prefixes])
    outputs, answered = iter(frozen.answer(list(itertools.chain(*prompts)))), []
    for question, asked in zip(questions, prompts, strict=True):
        texts, answers = itertools.islice(outputs, len(asked)), index.examples[question].answers
        answered.append([{"output": text, "accuracy": accuracy(metric, text, answers)} for text in texts])
    return answered


# -------------------------------------------------------------------------------------------------------------- Rollout


class Pointer(nn.Module):
    """A GRU reads the question, a summary of its pool and the picks so far. Its state points at the next pick."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, width = config, config["width"]
        self.query = nn.Linear(config["query_size"], width)
        self.key = nn.Linear(config["query_size"], width)
        self.answer = nn.Linear(config["answer_size"], width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, 2 * width)
        self.sharpness = nn.Parameter(torch.tensor(1.0))
        self.trust = nn.Parameter(torch.tensor(0.0))
        nn.init.zeros_(self.output.weight)  # so a new pointer follows the similarity alone
        nn.init.zeros_(self.output.bias)

    def forward(self, index: Index, questions: list[int], pools: Tensor, picks: Tensor, shots: int) -> Tensor:
        """Logits over the pool before each pick and after the last: [questions, candidates, picks + 1, pool]."""
        real, (count, size, _) = pools >= 0, picks.shape
        members, shown = pools.clamp(min=0).unique(return_inverse=True)  # each demonstration is projected once
        query, scale = index.queries[questions], math.sqrt(index.answers.shape[1])
        similarity = (query @ index.queries[members].T).gather(1, shown).masked_fill(~real, -1.0) * 10 * self.sharpness
        keys = self.key(index.queries[members] * scale)[shown] * real[..., None]
        answers = self.answer(index.answers[members] * scale)[shown] * real[..., None]
        attention = similarity.masked_fill(~real, -1e9).softmax(dim=1)
        start = self.query(query * scale) + (attention[..., None] * answers).sum(dim=1)
        picked = (keys + answers)[torch.arange(count, device=pools.device)[:, None, None], picks]
        inputs = torch.cat([start[:, None, None].expand(-1, size, 1, -1), picked], dim=2)
        states = self.gru(inputs.flatten(0, 1))[0].view(inputs.shape) + start[:, None, None]
        logits = torch.einsum("qcsw,qpw->qcsp", self.output(states), torch.cat([keys, answers], dim=2))
        # The factor lets this one weight move the logits as fast as a whole layer does.
        agreement = (index.guesses[questions] @ index.answers[members].T).gather(1, shown) * 500 * self.trust
        logits = logits / keys.shape[2] + (similarity + agreement)[:, None, None]

        allowed = real | ((~real).cumsum(dim=1) <= shots - real.sum(dim=1, keepdim=True))  # "none" fills a short pool
        taken = nn.functional.pad(nn.functional.one_hot(picks, pools.shape[1]).cumsum(dim=2), (0, 0, 1, 0)) > 0
        return logits.masked_fill(taken | ~allowed[:, None, None], -1e9)


@torch.no_grad()
def rollout(
    args: Args,
    pointer: Pointer,
    index: Index,
    questions: list[int],
    pools: Tensor,
    source: str,
    size: int,
    seed: int = 0,
) -> Tensor:
    """Positions in the pools, [questions, size, shots], by "beam", "sample" or "random"."""
    generator, rows = torch.Generator().manual_seed(seed), torch.arange(len(pools), device=pools.device)[:, None]
    picks = pools.new_zeros(len(pools), 1 if source == "beam" else size, 0)
    totals = torch.zeros(len(pools), 1, device=pools.device)
    for _ in range(args.shots):
        logprobs = (pointer(index, questions, pools, picks, args.shots)[:, :, -1] / args.temperature).log_softmax(dim=2)
        if source == "beam":
            scores = (totals[..., None] + logprobs).flatten(1)
            totals, best = scores.topk(min(size, scores.shape[1]))
            best = torch.where(totals > -1e6, best, best[:, :1])  # a small pool has fewer lists than beams
            picks, chosen = picks[rows, best // pools.shape[1]], best % pools.shape[1]
        else:
            chances = logprobs.exp() if source == "sample" else (logprobs > -1e6).float()
            chosen = chances.flatten(0, 1).cpu().multinomial(1, generator=generator).view(-1, size).to(pools.device)
        picks = torch.cat([picks, chosen[..., None]], dim=2)
    return picks


def collect(
    args: Args, pointer: Pointer, frozen: Frozen, index: Index, questions: list[int], metric: str, seed: str
) -> dict[str, Any]:
    """A scored group for each question, in the form of a candidates file."""
    lists = [find_pool(args, index, question) for question in questions]
    pools, rng = torch.tensor(lists, device=index.queries.device), random.Random(seed)
    sources, parts = [], []
    for source, size, weight in zip(["beam", "sample", "random"], args.group, args.source_weights, strict=False):
        if size and weight:
            parts.append(rollout(args, pointer, index, questions, pools, source, size, rng.getrandbits(63)))
            sources += [source] * parts[-1].shape[1]
    picks = torch.cat(parts, dim=1)
    chosen = pools.gather(1, picks.flatten(1)).view(-1, args.shots).tolist()
    answered = iter(ask(frozen, index, [question for question in questions for _ in sources], chosen, metric))

    stored = {}
    for question, pool, group in zip(questions, lists, picks.tolist(), strict=True):
        ids, candidates = [index.examples[number].id if number >= 0 else None for number in pool], []
        for source, positions, answers in zip(sources, group, answered, strict=False):
            reward, by_shots = compute_reward(args, [answer["accuracy"] for answer in answers])
            candidate = {"pointer": positions, "pointer_global": [ids[at] for at in positions], "gen_method": source}
            candidate |= {"vqa_correct": int(answers[-1]["accuracy"] > 0), "vqa_acc_score": answers[-1]["accuracy"]}
            candidate |= {"vqa_R_list": by_shots, "vqa_R_total": rewards.mix({"compute_reward": [reward]}, 1).item()}
            candidates.append(candidate | {"eval_failed": answers[-1]["output"] is None})
        stored[index.examples[question].id] = {"candidate_pool_ids": ids, "pointer_candidates": candidates}
    return stored


class Group(NamedTuple):
    question: int
    pool: list[int]
    picks: list[list[int]]  # for each candidate, like the next two
    rewards: list[float]  # raw
    weights: list[float]  # of its source

    @property
    def has_signal(self) -> bool:
        return len(set(self.rewards)) > 1 and max(self.rewards) >= 0.1


def read_groups(args: Args, data: Data, stored: dict[str, Any]) -> tuple[list[Group], int]:
    """Groups from the form of a candidates file, and how many candidates were left out of them."""
    numbers = dict.fromkeys(data.ids, -1) | {row.id: number for number, row in enumerate(data.train)}
    weights = dict(zip(["beam", "sample", "random"], args.source_weights, strict=False))
    groups, left_out = [], 0
    for query, entry in stored.items():
        if query == "_meta":
            continue
        try:
            ids = [None if key is None else str(key) for key in entry["candidate_pool_ids"]]
            if unknown := {query, *ids} - numbers.keys() - {None}:
                raise ValueError(f"the id {min(map(str, unknown))} is not in the training file")
            question, pool = numbers[query], [-1 if key is None else numbers[key] for key in ids]
            pool = [-1 if n < 0 or gives_away(data.train[question], data.train[n]) else n for n in pool]
            group = Group(question, pool, [], [], [])
            for candidate in entry["pointer_candidates"]:
                picks, weight = candidate["pointer"], weights.get(candidate.get("gen_method"), args.source_weights[3])
                if len(picks) != args.shots:
                    raise ValueError(f"the pointer {picks} has {len(picks)} picks, but --shots is {args.shots}")
                if not all(type(at) is int and 0 <= at < len(pool) for at in picks) or len(set(picks)) < len(picks):
                    raise ValueError(f"the pointer {picks} needs different positions in a pool of {len(pool)}")
                picked = [str(ids[at]) for at in picks]
                if [str(key) for key in candidate.get("pointer_global", picked)] != picked:
                    raise ValueError(f"pointer_global is not what the pointer {picks} picks from the pool")
                barred = question < 0 or any(pool[at] < 0 and ids[at] is not None for at in picks)
                if candidate.get("eval_failed") or not weight or barred:
                    left_out += 1
                    continue
                if (reward := candidate.get("vqa_R_total")) is None:
                    reward = args.hard_weight * candidate["vqa_correct"] + args.soft_weight * candidate["vqa_acc_score"]
                if not math.isfinite(reward):
                    raise ValueError("a reward is NaN or infinity")
                group.picks.append(picks)
                group.rewards.append(float(reward))
                group.weights.append(weight)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{args.candidates or 'candidates'}, query {query}: {problem}") from None
        groups += [group] if group.picks else []
    return groups, left_out


# ----------------------------------------------------------------------------------------------------------------- Loss


def grpo_loss(
    args: Args,
    logprobs: Tensor,  # [candidates, picks], like the next three
    old_logprobs: Tensor,
    kl: Tensor,
    mask: Tensor,
    advantages: Tensor,  # [candidates, 1]
    kl_coef: float,
    total_picks: int,  # the whole rollout's, before any group was dropped
) -> tuple[Tensor, dict[str, Tensor]]:
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    loss = ((torch.max(unclipped, clipped) + kl_coef * kl) * mask).sum() / total_picks
    return loss, {"kl": kl, "clip_fraction": (clipped > unclipped).float()}


def adapt_kl_coef(args: Args, kl_coef: float, kl: float) -> float:
    """It stays within a thousand times its first value, either way."""
    low, high = args.kl_band
    kl_coef *= 1.5 if kl > high else 1 / 1.5 if kl < low else 1.0
    return min(max(kl_coef, args.kl_coef / 1000), args.kl_coef * 1000)


def compute_advantages(args: Args, group: Group) -> list[float]:
    clip = 5.0 if args.scale_rewards == "group" else 2.0
    normalised = rewards.group_advantages(torch.tensor([group.rewards]), scale=args.scale_rewards, clip=clip)
    return (normalised[0] * torch.tensor(group.weights)).tolist()


def pad(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def action_logprobs(
    args: Args, pointer: Pointer, index: Index, groups: list[Group], temperature: float
) -> tuple[Tensor, Tensor]:
    """Of each pick, [candidates, picks], and of the whole pool at each. A small group repeats its first candidate."""
    size, longest = max(len(group.picks) for group in groups), max(len(group.pool) for group in groups)
    tensor = partial(torch.tensor, device=index.queries.device)
    picks = tensor([group.picks + group.picks[:1] * (size - len(group.picks)) for group in groups])
    pools = tensor([group.pool + [-1] * (longest - len(group.pool)) for group in groups])
    logits = pointer(index, [group.question for group in groups], pools, picks[..., :-1], args.shots)
    everything = (logits / temperature).log_softmax(dim=3).flatten(0, 1)
    return everything.gather(2, picks.flatten(0, 1)[..., None])[..., 0], everything


def optimizer_step(args: Args, optimizer: torch.optim.Optimizer) -> float:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def sft_update(
    args: Args, pointer: Pointer, optimizer: Any, index: Index, groups: list[Group], tau: float | None
) -> dict[str, float]:
    """Cross-entropy on each group's best candidate, or with a `tau` (RCE) on all, weighted by their raw rewards."""
    raw = [torch.tensor(group.rewards) for group in groups]
    shares = [(each / tau).softmax(dim=0) if tau else torch.eye(len(each))[each.argmax()] for each in raw]
    logprobs, _ = action_logprobs(args, pointer, index, groups, 1.0)
    weights = pad([each.tolist() for each in shares], logprobs.device).flatten()
    loss = -(logprobs.mean(dim=1) * weights).sum() / len(groups)
    loss.backward()
    return {"losses/rce" if tau else "losses/sft": loss.item(), "losses/grad_norm": optimizer_step(args, optimizer)}


def grpo_update(
    args: Args, pointers: dict[str, Pointer], optimizer: Any, index: Index, groups: list[Group], kl_coef: float
) -> dict[str, float]:
    """All the updates on one rollout. Returns the mean of their statistics, or nothing if no group has signal."""
    total_picks = args.shots * sum(len(group.picks) for group in groups)
    groups = [group for group in groups if group.has_signal]
    if not groups:
        return {}
    with torch.no_grad():
        old, _ = action_logprobs(args, pointers["old"], index, groups, args.temperature)
        _, reference = action_logprobs(args, pointers["reference"], index, groups, args.temperature)
    advantages = pad([compute_advantages(args, group) for group in groups], old.device).view(-1, 1)
    mask = pad([[1.0] * len(group.picks) for group in groups], old.device).view(-1, 1).expand_as(old)
    stats = dict.fromkeys(["loss", "kl", "clip_fraction", "grad_norm"], 0.0)
    for _ in range(args.update_epochs):
        logprobs, everything = action_logprobs(args, pointers["policy"], index, groups, args.temperature)
        kl = (everything.exp() * (everything - reference)).sum(dim=2)  # over the whole pool, so exact
        loss, per_pick = grpo_loss(args, logprobs, old, kl, mask, advantages, kl_coef, total_picks)
        loss.backward()
        stats["loss"] += loss.item()
        for name, values in per_pick.items():
            stats[name] += ((values * mask).sum() / mask.sum()).item()
        stats["grad_norm"] += optimizer_step(args, optimizer)
    return {f"losses/{name}": total / args.update_epochs for name, total in stats.items()}


# ----------------------------------------------------------------------------------------------------------- Evaluation


def select(args: Args, index: Index, questions: Sequence[int], how: Pointer | str) -> list[list[int]]:
    """Each question's demonstrations: a pointer's greedy picks, or those of "zero_shot", "random" or "nearest"."""
    lists: list[list[int]] = []
    rng = random.Random(args.data_seed)
    for question in questions:
        if how == "zero_shot":
            lists.append([])
        elif how == "random":
            order = rng.sample(range(index.bank), min(index.bank, args.pool_size))
            lists.append(first_allowed(index, question, order, args.shots))
        else:
            pool = torch.tensor([find_pool(args, index, question)], device=index.queries.device)
            picks = rollout(args, how, index, [question], pool, "beam", 1) if isinstance(how, Pointer) else None
            lists.append(pool[0, slice(args.shots) if picks is None else picks[0, 0]].tolist())
    return lists


def evaluate(
    args: Args, how: Pointer | str, frozen: Frozen, index: Index, questions: Sequence[int], metric: str
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """A summary, and a record of each question."""
    lists, records = select(args, index, questions, how), []
    answered = ask(frozen, index, list(questions), lists, metric)
    for question, picked, answers in zip(questions, lists, answered, strict=True):
        row, shown = index.examples[question], [index.examples[number] for number in picked if number >= 0]
        scores = {f"shots_{k + 1}": answers[min(k, len(answers) - 1)]["accuracy"] for k in range(args.shots)}
        scores = {"score": answers[-1]["accuracy"], **scores, "too_long": float(answers[-1]["output"] is None)}
        record: dict[str, Any] = {"id": row.id, "input": row.question, "image": row.image and str(row.image)}
        record["demonstrations"] = [{"id": each.id, "question": each.question, "answer": each.answer} for each in shown]
        record |= {"output": [each["output"] for each in answers], "reference": row.answers, "scores": scores}
        records.append(record)
    return {name: float(np.mean([record["scores"][name] for record in records])) for name in scores}, records


def classifier_score(index: Index, data: Data) -> float:
    """Logistic regression on the same embeddings, with all training labels. Its penalty is chosen on validation."""
    labels = sorted({row.answer for row in data.train})
    inputs, targets = index.queries.cpu(), torch.tensor([labels.index(row.answer) for row in data.train])

    def fit(penalty: float) -> tuple[float, float]:
        weight = torch.zeros(inputs.shape[1], len(labels), requires_grad=True)
        bias = torch.zeros(len(labels), requires_grad=True)
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            logits = inputs[: index.bank] @ weight + bias
            loss = nn.functional.cross_entropy(logits, targets) + penalty * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        guesses = zip((inputs[index.bank :] @ weight + bias).argmax(dim=1), data.val + data.test, strict=True)
        right = [accuracy("exact", labels[guess], row.answers) for guess, row in guesses]
        return sum(right[: len(data.val)]), float(np.mean(right[len(data.val) :]))

    return max(map(fit, [3e-5, 3e-4, 3e-6]), key=lambda scores: scores[0])[1]


def paired_gain(before: list[float], after: list[float]) -> dict[str, float]:
    """The mean difference, with a 95% bootstrap interval over examples."""
    differences = np.array(after) - np.array(before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(10_000)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"mean": float(differences.mean()), "low": float(low), "high": float(high)}


def report(
    args: Args, frozen: Frozen, index: Index, data: Data, run_dir: Path, history: list, tracker: Any
) -> dict[str, Any]:
    """Score each stage on the reported split, once all training is over, and write the results."""
    stages = {"model": str(args.model)} if args.eval_only else {"sft": f"{run_dir}/sft", "rl": f"{run_dir}/model"}
    questions, scored = range(len(index.examples) - len(data.test), len(index.examples)), {}
    for stage in "zero_shot", "random", "nearest", *stages:
        name = {"sft": "step_0", "rl": f"step_{args.total_steps}"}.get(stage, stage)
        file = run_dir / "scored" / f"{name}.json"
        if not file.exists():  # so each set of weights meets the reported split once, also when a run is extended
            print(f"scoring {stage} on {len(questions)} held-out questions")
            start = time.perf_counter()
            how = load_pointer(args, index, stages[stage]) if stage in stages else stage
            summary, records = evaluate(args, how, frozen, index, questions, data.metric)
            write_json(file, {"summary": summary, "records": records, "seconds": time.perf_counter() - start})
        scored[stage] = read_json(file)

    write_lines(run_dir / "predictions.jsonl", map(json.dumps, scored[stage]["records"]))
    results: dict[str, Any] = {"metric": f"{data.metric}_accuracy", "shots": args.shots, "n": len(questions)}
    results["scores"] = {stage: scored[stage]["summary"]["score"] for stage in scored}
    if not args.eval_only:
        before, after = ([record["scores"]["score"] for record in scored[stage]["records"]] for stage in ("sft", "rl"))
        results["gain"] = paired_gain(before, after)
    results["seconds"] = {part: sum(row.get(f"time/{part}", 0) for row in history) for part in ("sft", "rl", "val")}
    results["seconds"]["eval"] = sum(scored[stage]["seconds"] for stage in scored)
    results["details"] = {stage: scored[stage]["summary"] for stage in scored}
    if data.metric == "exact" and len({row.answer for row in data.train}) <= 200:
        score = results["scores"]["classifier"] = classifier_score(index, data)
        results["details"]["classifier"] = {name: score for name in results["details"][stage] if name != "too_long"}
    write_json(run_dir / "results.json", results | {"total_steps": args.total_steps})
    if tracker:
        tracker.summary.update({f"results/{stage}": score for stage, score in results["scores"].items()})
    log_samples(args, tracker, "results/samples", args.total_steps, scored[stage]["records"])
    return print_results(run_dir)


def print_results(run_dir: Path) -> dict[str, Any]:
    results = read_json(run_dir / "results.json")
    names = [name for name in next(iter(results["details"].values())) if name.startswith(PRINTED)]
    print(f"\n{results['metric']} on {results['n']} held-out examples, in {run_dir}")
    print(" " * 10 + "".join(f"{name:>13}" for name in names))
    for stage, summary in results["details"].items():
        print(f"{stage:<10}" + "".join(f"{summary[name]:>13.4f}" for name in names))
    if "gain" in results:
        print("gain{mean:>+19.4f}  (95% interval {low:+.4f} to {high:+.4f})".format(**results["gain"]))
    return results


# ------------------------------------------------------------------------------------------------------------- Plumbing


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_args(argv: list[str] | None = None) -> Args:
    """Also reads flags as a W&B agent writes them: --track=True, --sql_rate=None, --tables=['a', 'b']."""
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        for part in word.split("=", 1) if word.startswith("--") else [word]:
            default = vars(Args()).get(words[-1][2:].replace("-", "_")) if words and words[-1][:2] == "--" else None
            if isinstance(default, bool) and part.lower() in ("true", "false"):
                words[-1] = words[-1] if part.lower() == "true" else "--no-" + words[-1][2:]
            elif isinstance(default, list) and part.startswith("["):
                words += [item.strip(" '\"") for item in part[1:-1].split(",") if item]
            else:
                words.append(part)
    return tyro.cli(Args, args=words, description=__doc__)


def choose_hardware(args: Args) -> tuple[torch.device, torch.dtype]:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=args.device or best).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {args.device} is not available here; try {best}") from None
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without its own instructions, bf16 is slower than fp32
        fast = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return device, torch.bfloat16 if args.precision == "bf16" or (args.precision == "auto" and fast) else torch.float32


def identify(name: str) -> list:
    """What tells a model from any other: its commit on the Hub, or its folder's files."""
    if not Path(name).is_dir():
        return [name, Path(str(transformers.utils.cached_file(name, "config.json"))).parent.name]
    files = sorted(Path(name).iterdir())
    return [[str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in files]


def remember(args: Args, context: list, keys: list[str], compute: Callable[[list[str]], list[bytes]]) -> list[bytes]:
    """Each key's value from the disk cache, after computing those that it lacks. The first value stored stays."""
    opening = json.dumps([FORMAT_VERSION, version("transformers"), context])
    hashes = {key: hashlib.sha256((opening + json.dumps(key)).encode()).digest() for key in keys}
    Path(args.cache_dir).mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(Path(args.cache_dir, "cache.sqlite"), timeout=600)) as db:

        def look_up(key: str) -> Any:
            return db.execute("SELECT value FROM cache WHERE key = ?", [hashes[key]]).fetchone()

        db.execute("CREATE TABLE IF NOT EXISTS cache (key BLOB PRIMARY KEY, value BLOB)")
        missing, size = [key for key in hashes if not look_up(key)], 256 if context[0] == "answer" else 32
        for start in tqdm(range(0, len(missing), size), f"{context[0]}s", delay=10, leave=False):
            batch = missing[start : start + size]
            rows = [(hashes[key], value) for key, value in zip(batch, compute(batch), strict=True)]
            with db:
                db.executemany("INSERT OR IGNORE INTO cache VALUES (?, ?)", rows)
        return [look_up(key)[0] for key in keys]


def load_pointer(args: Args, index: Index, folder: str | None) -> Pointer:
    """A saved pointer, in the shape that its own config gives, or with no folder a new one."""
    reads: dict[str, Any] = {"query_size": index.queries.shape[1], "answer_size": index.answers.shape[1]}
    reads |= {"text_encoder": args.text_encoder}
    reads |= {"image_encoder": args.image_encoder if reads["query_size"] > reads["answer_size"] else None}
    config = tables.read_object(Path(folder, "config.json")) if folder else reads | {"width": args.width}
    wrong = [f"{key} {config.get(key)!r}, not {value!r}" for key, value in reads.items() if config.get(key) != value]
    if wrong:
        raise ValueError(f"--model {folder} is no pointer for these embeddings: it has {'; '.join(wrong)}")
    torch.manual_seed(args.seed)
    try:
        pointer = Pointer(config)
        if folder:
            pointer.load_state_dict(safetensors.torch.load_file(Path(folder, "model.safetensors")), strict=True)
    except (KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"--model {folder} does not fit its config.json: {error}") from None
    return pointer.to(index.queries.device)


def save_pointer(path: Path, pointer: Pointer) -> None:
    def write(new: Path) -> None:
        write_json(new / "config.json", pointer.config)
        weights = {name: weight.cpu().clone() for name, weight in pointer.state_dict().items()}
        safetensors.torch.save_file(weights, new / "model.safetensors")

    write_file(path, write)


def write_file(path: Path, write: Callable[[Path], Any]) -> None:
    """Write a file or folder under another name and swap it in, so that a failed write spoils nothing."""
    new = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    write(new)
    if path.is_dir():
        shutil.rmtree(path)
    os.replace(new, path)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    text = "".join(line + "\n" for line in lines)
    write_file(path, lambda new: new.write_text(text, encoding="utf-8", errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [json.dumps(value, indent=2)])


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def open_run(args: Args, run_dir: Path) -> dict[str, Any]:
    """Start a run folder, or check that this command may continue the run in it."""
    source = Path(__file__).read_text(encoding="utf-8")
    device, dtype = choose_hardware(args)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    saved = read_json(run_dir / "config.json") if (run_dir / "config.json").exists() else {}
    has_results = any((run_dir / name).exists() for name in ("checkpoint.pt", "scored", "model", "results.json"))
    if (saved or has_results) and saved.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"--run-dir {run_dir} holds files that this release did not write; choose another")
    if has_results:
        free = {"run_dir", "device", "track", "wandb_project", "wandb_entity", "log_samples", "report"}
        free |= {name for name in asdict(args) if name.endswith("_every")}
        before = asdict(Args()) | saved["args"]
        before["total_steps"] = max(before["total_steps"], args.total_steps)  # a run can be extended
        if changed := [f"{flag(k)} {before[k]!r}" for k, v in asdict(args).items() if k not in free and v != before[k]]:
            raise ValueError(f"{run_dir} was started with {', '.join(changed)}; keep that, or use a new --run-dir")
        if (run_dir / "script.py").read_text(encoding="utf-8") != source:
            print(f"warning: the script has changed since {run_dir / 'script.py'} was saved", file=sys.stderr)
    config = {
        "format_version": FORMAT_VERSION,
        "id": saved.get("id", uuid.uuid4().hex),
        "args": asdict(args),
        "versions": {package: version(package) for package in ("torch", "transformers", "numpy", "sqlglot")},
        "hardware": {"device": str(device), "name": name, "threads": torch.get_num_threads(), "dtype": str(dtype)},
    }
    write_json(run_dir / "config.json", config)
    if not has_results:
        write_lines(run_dir / "script.py", source.splitlines())
    print(json.dumps(config))
    return config


def start_tracking(args: Args, run_dir: Path, run_id: str) -> Any:
    import wandb

    run: dict[str, Any] = {"dir": run_dir, "id": run_id, "name": run_dir.name, "config": asdict(args)}
    settings = wandb.Settings(console="off")  # what is printed can quote the data
    tracker = wandb.init(args.wandb_entity, args.wandb_project, **run, resume="allow", settings=settings)
    tracker.define_metric("*", step_metric="step")
    return tracker


def log_samples(args: Args, tracker: Any, name: str, step: int, records: list[dict[str, Any]]) -> None:
    if tracker and args.log_samples:
        import wandb

        columns: list[Any] = ["input", "output", "reference", "scores"]
        rows = [[json.dumps(record[column], ensure_ascii=False) for column in columns] for record in records[:50]]
        tracker.log({"step": step, name: wandb.Table(columns, rows)})


def close_run(args: Args, run_dir: Path, tracker: Any) -> None:
    if tracker:
        tracker.finish()
    if not args.save:
        shutil.rmtree(run_dir / "sft", ignore_errors=True)
        shutil.rmtree(run_dir / "model", ignore_errors=True)


# ------------------------------------------------------------------------------------------------------------- Training


def draw_batch(items: Sequence[Any], step: int, size: int, seed: str) -> list[Any]:
    """The items of a step, counted from 1. Each pass has its own order, and no step spans two passes."""
    number, place = divmod(step - 1, math.ceil(len(items) / size))
    return random.Random(f"{seed} {number}").sample(items, len(items))[place * size : (place + 1) * size]


def main(args: Args) -> dict[str, Any]:
    run_dir = Path(args.run_dir or f"runs/{Path(__file__).stem}__{args.seed}__{time.time_ns()}")
    transformers.logging.disable_progress_bar()
    try:  # Set up, with the data first, so that a mistake in it shows before any model loads.
        check_args(args)
        choose_hardware(args)
        data, stored = load_data(args), list[Group]()
        if args.candidates:
            stored, left_out = read_groups(args, data, tables.read_object(Path(args.candidates)))
            print(f"{args.candidates}: {len(stored)} groups; {left_out} failed, barred or unwanted candidates left out")
            if not any(group.has_signal for group in stored):
                raise ValueError(f"{args.candidates}: no group has rewards that differ and reach 0.1")
        frozen: Any = Frozen(args, args.frozen_model) if args.frozen_model else None
        if frozen and not frozen.sees and any(row.image for row in data.train + data.val + data.test):
            raise ValueError(f"the data has images, but --frozen-model {args.frozen_model} reads text alone")
        index = build_index(args, data)
        policy = load_pointer(args, index, args.model)
        config = open_run(args, run_dir)
        results_file = run_dir / "results.json"
        if results_file.exists() and read_json(results_file)["total_steps"] == args.total_steps:
            return print_results(run_dir)
    except (ValueError, OSError, sqlite3.Error) as error:
        where = f"--cache-dir {args.cache_dir}: " if isinstance(error, sqlite3.Error) else ""
        sys.exit("error: " + where + " ".join(str(error).split()))
    size = sum(weight.numel() for weight in policy.parameters())
    print(f"{index.bank} training questions, {len(data.val)} for validation; {data.metric} accuracy; {size:,} weights")
    tracker = start_tracking(args, run_dir, config["id"]) if args.track else None
    if args.eval_only:
        results = report(args, frozen, index, data, run_dir, [], tracker)
        close_run(args, run_dir, tracker)
        return results

    pointers = {"policy": policy, "old": copy.deepcopy(policy)}
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.0, fused=True)
    val = range(index.bank, index.bank + len(data.val)) if frozen else range(0)
    history: list[dict[str, float]] = []
    kl_coef = args.kl_coef

    def log(step: int, metrics: dict[str, float]) -> None:
        history.append({"step": step} | metrics)
        with open(run_dir / "metrics.jsonl", "a") as file:
            print(json.dumps(history[-1]), file=file)
        if tracker:
            tracker.log(history[-1])

    def validate(step: int) -> dict[str, float]:
        start = time.perf_counter()
        summary, records = evaluate(args, policy, frozen, index, val, data.metric)
        log_samples(args, tracker, "val/samples", step, records)
        tqdm.write(f"step {step}: validation score {summary['score']:.3f}")
        return {f"val/{name}": value for name, value in summary.items()} | {"time/val": time.perf_counter() - start}

    def save() -> None:
        state: dict[str, Any] = {name: pointers[name].state_dict() for name in ("policy", "old")}
        state |= {"history": history, "optimizer": optimizer.state_dict(), "kl_coef": kl_coef}
        if args.save:
            write_file(run_dir / "checkpoint.pt", lambda new: torch.save(state, new))

    if (run_dir / "checkpoint.pt").exists():
        state = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
        history, kl_coef = state["history"], state["kl_coef"]
        optimizer.load_state_dict(state["optimizer"])
        for name, pointer in pointers.items():
            pointer.load_state_dict(state[name])
    write_lines(run_dir / "metrics.jsonl", map(json.dumps, history))

    if not history:  # Warm start. Its steps are logged counting up to 0, so that RL's are 1, 2, 3 and so on.
        start, groups = time.perf_counter(), stored
        if not stored and (args.sft_steps or args.rce_epochs):
            questions = draw_batch(range(index.bank), 1, args.sft_size or index.bank, f"{args.seed} candidates")
            print(f"scoring a group for each of {len(questions)} questions")
            found = collect(args, policy, frozen, index, questions, data.metric, f"{args.seed} candidates")
            write_json(run_dir / "candidates.json", found)
            groups, _ = read_groups(args, data, found)
        useful = [group for group in groups if group.has_signal]
        rce_steps = args.rce_epochs * math.ceil(len(useful) / args.sft_batch_size)
        print(f"{len(groups) - len(useful)} of {len(groups)} groups dropped: their rewards are equal, or all below 0.1")
        print(f"stage 1, supervised: {args.sft_steps if useful else 0} steps at {args.sft_learning_rate}")
        print(f"stage 2, RCE: {args.rce_epochs} epochs ({rce_steps} steps) at {args.rce_learning_rate}, tau 2 to 0.5")
        plan: list[tuple[int, float | None]] = [(step, None) for step in range(args.sft_steps if useful else 0)]
        plan += enumerate(np.linspace(2, 0.5, rce_steps).tolist())
        metrics: dict[str, float] = {}
        for done, (step, tau) in enumerate(tqdm(plan, "warm start"), 1):
            batch = draw_batch(useful, step + 1, args.sft_batch_size, f"{args.seed} {'rce' if tau else 'sft'}")
            optimizer.param_groups[0]["lr"] = args.rce_learning_rate if tau else args.sft_learning_rate
            metrics = sft_update(args, policy, optimizer, index, batch, tau) | {"time/sft": time.perf_counter() - start}
            start = time.perf_counter()
            if done < len(plan):
                log(done - len(plan), metrics)
        save_pointer(run_dir / "sft", policy)
        log(0, metrics | (validate(0) if val else {}))
        optimizer.state.clear()
        save()

    pointers["reference"], done = load_pointer(args, index, f"{run_dir}/sft"), int(history[-1]["step"])
    print(f"stage 3, GRPO: {args.total_steps} steps at {args.learning_rate}, KL weight {kl_coef}, band {args.kl_band}")
    for step in (bar := tqdm(range(done + 1, args.total_steps + 1), "GRPO", initial=done, total=args.total_steps)):
        # Sample and score, or take stored groups. A fresh rollout is a pass of its own.
        start, seed, left_out = time.perf_counter(), f"{args.seed} rl", 0
        if not stored or (step - 1) % math.ceil(len(stored) / args.questions_per_step) == 0:
            pointers["old"].load_state_dict(policy.state_dict())
        if stored:
            groups = draw_batch(stored, step, args.questions_per_step, seed)
        else:
            questions = draw_batch(range(index.bank), step, args.questions_per_step, seed)
            found = collect(args, policy, frozen, index, questions, data.metric, f"{seed} {step}")
            groups, left_out = read_groups(args, data, found)
        scored = time.perf_counter()

        # Update.
        learning_rate = args.learning_rate * min(1.0, step / max(1, args.warmup_steps))
        if args.decay_steps:
            learning_rate *= max(0.0, 1 - (step - 1) / args.decay_steps)
        optimizer.param_groups[0]["lr"] = learning_rate
        metrics = grpo_update(args, pointers, optimizer, index, groups, kl_coef) | {"charts/kl_coef": kl_coef}
        if "losses/kl" in metrics:
            kl_coef = adapt_kl_coef(args, kl_coef, metrics["losses/kl"])
        updated = time.perf_counter()

        # Log.
        raw = [reward for group in groups for reward in group.rewards]
        metrics |= {
            "charts/reward": sum(raw) / max(1, len(raw)),
            "charts/no_signal": sum(not group.has_signal for group in groups) / max(1, len(groups)),
            "charts/too_long": left_out,
            "charts/learning_rate": learning_rate,
            "time/sampling": scored - start,
            "time/update": updated - scored,
            "time/rl": updated - start,
        }
        bar.set_postfix(reward=metrics["charts/reward"], refresh=False)
        last = step == args.total_steps
        if val and (last or (args.eval_every and step % args.eval_every == 0)):
            metrics |= validate(step)
        log(step, metrics)
        if last or (args.save_every and step % args.save_every == 0):
            save()

    save_pointer(run_dir / "model", policy)
    results = report(args, frozen, index, data, run_dir, history, tracker) if args.report and frozen else {}
    close_run(args, run_dir, tracker)
    return results


def cli() -> None:
    main(parse_args())


if __name__ == "__main__":
    cli()
