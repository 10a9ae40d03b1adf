"""Any common model: its own logits, its own template's tokens, its own form of call, and settings that suit it."""

import json
from dataclasses import replace

import families
import pytest
import torch
import transformers
from conftest import write_questions, write_shop
from run_helpers import metrics

import grpo_multiturn_sql as script
import grpo_rec
from common import cpu_attention, model_fit
from common.rec_trie import build_trie
from common.sql_tasks import Task
from common.sql_turns import Call, read_turn
from grpo_multiturn_sql import Args, Outcome

QUERY = {"sql_query": "SELECT 'a\"b' AS x"}
CALL = f"<tool_call>{json.dumps({'name': 'execute_sql', 'arguments': QUERY})}</tool_call>"
OWN_CALLS = {"llama3": '{"name": "execute_sql", "parameters"', "mistral": "[TOOL_CALLS] [{"}
OWN_CALLS |= {"qwen2.5": "<tool_call>\n{", "qwen3": "<tool_call>\n{"}
LLAMA_7B = dict(hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32)


@pytest.fixture(scope="module", params=families.TEMPLATES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def args(family, tmp_path_factory):
    folder = families.save(family, tmp_path_factory.mktemp("model"))
    return Args(model=folder, system_prompt="Be brief.", device="cpu", precision="fp32", max_turn_tokens=6)


def test_sampler_and_trainer_give_the_model_s_own_logprobs_past_its_window(args, monkeypatch):
    monkeypatch.setattr(
        script, "env_step", lambda *given: Outcome("rows" if given[-1] < 3 - len(given[2]) % 2 else None)
    )
    chat, model = script.load_chat(replace(args, template_tools=False)), script.load_sampler(args, args.model)
    episodes = [script.start_episode(args, chat, Task(text, None, "")) for text in ["A?"] * 3 + ["Bb b?"] * 3]
    torch.manual_seed(0)
    script.rollout(args, model, chat, episodes, 0.8)
    policy, _ = script.load_policy(args, args.model, {})  # in fp32 it has the model's own attention
    for episode, trained in zip(episodes, script.action_logprobs(args, policy, episodes, 0.8), strict=True):
        logprobs = (policy(torch.tensor([episode.ids])).logits[0] / 0.8).log_softmax(dim=1)
        expected = [logprobs[at - 1, episode.ids[at]].item() for at in episode.actions]
        assert episode.logprobs == pytest.approx(expected, abs=1e-4)
        assert trained[: len(expected)].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_cpu_s_own_attention_gives_the_same_logprobs_and_gradients(family, args, monkeypatch):
    monkeypatch.setattr(cpu_attention, "BLOCK", 5)
    monkeypatch.setattr(script, "env_step", lambda *given: Outcome("rows" if given[-1] < 2 else None))
    plain, model = script.load_policy(args, args.model, {})[0], script.load_sampler(args, args.model)
    assert plain.config._attn_implementation != cpu_attention.NAME
    assert model.config._attn_implementation == ("eager" if family == "gemma2" else cpu_attention.NAME)
    chat = script.load_chat(replace(args, template_tools=False))
    episodes = [script.start_episode(args, chat, Task(text, None, "")) for text in ["A?", "A?", "Bb b?"]]
    script.rollout(args, model, chat, episodes, 1.0)
    expected, got = (script.action_logprobs(args, each, episodes, 1.0) for each in (plain, model))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert episodes[2].logprobs == pytest.approx(expected[2, : len(episodes[2].actions)].tolist(), abs=1e-4)
    (expected.sum() + got.sum()).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)

    padded = {"input_ids": torch.tensor([[0, 0, 7, 8, 9, 7, 9], [9, 8, 7, 8, 9, 7, 8]])}
    padded["attention_mask"] = padded["input_ids"] > 0
    torch.testing.assert_close(model(**padded).logits[:, -1], plain(**padded).logits[:, -1], atol=1e-4, rtol=0)


def test_it_trains_from_end_to_end(args, db, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "episode_reward", lambda args, episode: episode.ids[episode.actions[0]])
    args = replace(args, data=str(write_questions(db.parent / "q.json")), run_dir=str(tmp_path / "run"))
    args = replace(args, sft_steps=1, sft_batch_size=2, total_steps=2, questions_per_step=1, learning_rate=1e-2)
    assert script.main(replace(args, val_size=0, eval_base=False))["n"] == 1
    assert metrics(args)[-1]["losses/grad_norm"] > 0 and metrics(args)[-1]["losses/sampler_gap"] < 1e-4


def test_an_episode_has_the_tokens_of_its_template(family, args, db):
    chat = script.load_chat(args)
    turns = [(CALL, ""), ("<answer>SELECT 1</answer>", "")]
    episode = script.demonstrate(args, chat, "look", Task("Who?", db, "", schema="t(a)"), turns)
    assert (episode.outcomes[0].query, episode.answer) == (QUERY["sql_query"], "SELECT 1")

    def template(*messages):
        options = {"tools": script.TOOLS, "add_generation_prompt": True}
        options["chat_template"] = chat.tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'01 Jan 2025'")
        return chat.tokenizer.apply_chat_template(list(messages), **options)["input_ids"]

    system, prompt, _, reply, _ = episode.messages
    opening = [system, prompt] if family != "gemma2" else [prompt | {"content": f"Be brief.\n\n{prompt['content']}"}]
    call = {"role": "assistant", "content": CALL}
    if family in OWN_CALLS:
        call |= {"content": "", "tool_calls": [{"function": {"name": "execute_sql", "arguments": QUERY}}]}
    first, last_turn = episode.actions[0], episode.turn_start
    assert episode.ids[:first] == template(*opening)
    if family == "mistral":  # its template moves the system prompt and the tools to the last message
        whole = chat.tokenizer.apply_chat_template([prompt, call, reply])["input_ids"]
        assert episode.ids[first:last_turn] == whole[whole.index(episode.ids[first]) :]
    else:
        assert episode.ids[:last_turn] == template(*opening, call, reply)


def test_the_tool_is_presented_and_taught_as_the_template_knows_it(family, args):
    chat = script.load_chat(replace(args, system_prompt=script.SYSTEM_PROMPT))
    assert ("Run a query" in chat.opening) == (family in {*OWN_CALLS, "granite"})
    assert OWN_CALLS.get(family, "<tool_call>{") in chat.system_prompt
    opening, whole = chat.encode_turn("<tool_call>"), chat.encode_turn(CALL)
    assert whole[: len(opening)] == opening and "execute" not in chat.tokenizer.decode(opening) and opening
    assert "Run a query" not in script.load_chat(replace(args, template_tools=False)).opening


def test_a_control_token_in_a_gold_query_stays_text(args):
    chat = script.load_chat(args)
    for text in CALL.replace("AS x", f"AS [{chat.end_text}]"), f"<answer>SELECT '{chat.end_text}'</answer>":
        assert chat.end_of_turn not in chat.encode_turn(text)


@pytest.mark.parametrize("family", ["llama3"], indirect=True)
def test_a_template_s_date_is_fixed(args):
    assert "Today: 01 Jan 2025" in script.load_chat(args).opening


@pytest.mark.parametrize(
    "text",
    [
        f"[TOOL_CALLS]execute_sql[ARGS]{json.dumps(QUERY)}",
        f"[TOOL_CALLS]execute_sql[CALL_ID]a1[ARGS]{json.dumps(QUERY)}",
        f"<|tool_call|>{json.dumps([{'name': 'execute_sql', 'arguments': QUERY}])}",
        f"<tool_call>\n<function=execute_sql>\n<parameter=sql_query>\n{QUERY['sql_query']}\n</parameter>\n</function>",
    ],
)
def test_other_forms_of_call_are_read(text):
    assert read_turn(text) == (None, Call("execute_sql", QUERY))


def test_recommendation_has_the_model_s_own_logits(family, args, tmp_path):
    shop = grpo_rec.Args(
        write_shop(tmp_path / "shop", [([n], n + 1) for n in range(5)]), device="cpu", precision="fp32"
    )
    data = grpo_rec.load_data(shop)
    model, tokenizer = grpo_rec.load_model(shop, data.catalogue, args.model)
    trie, prompt = build_trie(data.catalogue, tokenizer, model.device), [5, 6, 7]
    first = trie.tokens[:, 0].unique()
    expected = model(torch.tensor([prompt])).logits[0, -1, first].log_softmax(dim=0)
    actual = grpo_rec.action_logprobs(shop, model, trie, [prompt], torch.tensor([[0, 4, 8]]), 1.0)[:, 0]
    assert sorted(actual.tolist()) == pytest.approx(sorted(expected.tolist()), abs=1e-4)
    if getattr(model.config.get_text_config(), "sliding_window", None):
        with pytest.raises(ValueError, match="sliding window"):
            grpo_rec.check_model(shop, model, tokenizer, data)


def test_new_id_tokens_do_not_inherit_spare_rows(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(families.make_config("qwen2.5", vocab_size=160))
    model.get_input_embeddings().weight.data[123:] = 0.5
    model.save_pretrained(tmp_path / "spare")
    families.make_tokenizer("qwen2.5").save_pretrained(tmp_path / "spare")
    shop = grpo_rec.Args(write_shop(tmp_path / "shop", [([n], n + 1) for n in range(5)]), device="cpu")
    catalogue = grpo_rec.load_data(shop).catalogue
    loaded, tokenizer = grpo_rec.load_model(shop, catalogue, str(tmp_path / "spare"))
    table = loaded.get_input_embeddings().weight
    assert len(table[build_trie(catalogue, tokenizer, loaded.device).vocabulary].unique(dim=0)) == 7
    assert torch.equal(table[:123], model.get_input_embeddings().weight[:123])


# ------------------------------------------------------------------------------------------ Before any weight is loaded


def config_alone(folder, family="llama3", **changes):
    families.make_config(family, **changes).save_pretrained(folder)
    families.make_tokenizer(family).save_pretrained(folder)
    return str(folder)


def settings(*flags):
    return [getattr(script.parse_args(list(flags)), name) for name in model_fit.FOLLOWING]


def test_unset_flags_follow_the_model(tmp_path):
    large = config_alone(tmp_path / "7b", **LLAMA_7B, head_dim=128, num_key_value_heads=32, vocab_size=150_000)
    assert settings("--model", large) == [0, 1.2e-5, 1.1e-6, 3000, 8192]
    assert settings("--model", large, "--lora-rank=8", "--sft-steps=24") == [24, 1.2e-4, 1.1e-5, 3000, 8192]
    assert settings("--model", large, "--learning-rate=6e-5")[2] == 6e-5
    assert settings("--model", config_alone(tmp_path / "small")) == settings()
    assert settings("--model", config_alone(tmp_path / "thinks", "qwen3")) == [0, 2.5e-4, 6e-5, 3000, 8192]
    assert settings("--model", config_alone(tmp_path / "short", max_position_embeddings=512))[-1] == 512


def refusal(model, db, *flags):
    flags = [f"--data={write_questions(db.parent / 'q.json')}", f"--run-dir={db.parent / 'run'}", *flags]
    with pytest.raises(SystemExit) as error:
        script.main(script.parse_args(["--model", model, "--device=cpu", "--precision=bf16", *flags]))
    assert "\n" not in str(error.value)
    return str(error.value)


def test_a_model_that_will_not_fit_is_pointed_to_lora(tmp_path, db, monkeypatch):
    monkeypatch.setattr(model_fit, "total_memory", lambda device: 80e9)
    large = config_alone(tmp_path / "7b", **LLAMA_7B, head_dim=128, num_key_value_heads=32)
    assert "needs over 117 GB, and the cpu has 80: try --lora-rank" in refusal(large, db)
    assert "model.safetensors" in refusal(large, db, "--lora-rank=16")  # it fits, and so comes to its missing weights


def test_what_cannot_be_right_is_refused_with_its_reason(tmp_path, db):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096, **factors}
    phi = config_alone(tmp_path / "phi", "phi3", rope_parameters=rope)
    assert "4096 at most, as past them its LongRoPE" in refusal(phi, db, "--max-episode-tokens=4097")
    hybrid = config_alone(tmp_path / "hybrid", "qwen3", layer_types=["linear_attention", "full_attention"])
    assert "it has linear_attention layers" in refusal(hybrid, db)
