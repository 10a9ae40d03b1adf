#!/usr/bin/env bash
# Qwen2.5 on SkyRL-SQL's 653 questions, scored on Spider's test split. NOT RUN: only its flags are tested, on a tiny
# model. docs/scale.md has the data, the memory estimate and the published figures. Further arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/skyrl.sh skyrl_7b
# LAUNCH replaces torchrun's arguments, as for several machines.
set -euo pipefail
data="${CLEANTUNE_DATA:?set it to the folder that holds OmniSQL/ and spider/}"
name="${1:-}"

case "$name" in
    skyrl_7b) variant=(--model Qwen/Qwen2.5-7B-Instruct) ;;
    skyrl_14b) variant=(--model Qwen/Qwen2.5-14B-Instruct --engine-memory 0.6) ;;
    skyrl_7b_no_summary) variant=(--model Qwen/Qwen2.5-7B-Instruct --no-final-summary) ;;
    skyrl_7b_10_turns) variant=(--model Qwen/Qwen2.5-7B-Instruct --max-turns 10) ;;
    skyrl_coder_7b) variant=(--model Qwen/Qwen2.5-Coder-7B-Instruct) ;;
    *) echo "name one of: skyrl_7b skyrl_14b skyrl_7b_no_summary skyrl_7b_10_turns skyrl_coder_7b" >&2; exit 2 ;;
esac
read -ra launch <<< "${LAUNCH:---standalone --nproc-per-node gpu}"

"${PYTHON:-.venv/bin/python}" -m torch.distributed.run "${launch[@]}" -m tools.train_distributed grpo_multiturn_sql.py \
    --engine vllm --run-dir "${RUN_DIR:-runs/$name}" --data "$data/OmniSQL/data/skyrl.jsonl" --val-size 0 \
    --eval-data "$data/spider/test.json" --eval-size 500 --eval-samples 4 \
    --sft-steps 0 --total-steps 80 --questions-per-step 256 --group-size 5 --max-turns 6 --twins 0 \
    --learning-rate 1e-6 --warmup-steps 0 --temperature 0.6 --kl-coef 0 \
    --max-turn-tokens 3000 --max-episode-tokens 8192 --micro-batch-tokens 2048 \
    "${variant[@]}" "${@:2}"
