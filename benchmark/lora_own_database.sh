#!/usr/bin/env bash
# Qwen2.5-Coder-1.5B with LoRA on your own database, for one 24 GB GPU. NOT RUN: only its flags are tested, on a tiny
# model, so choose the learning rates on val/score. docs/scale.md has the memory estimate.
#   benchmark/lora_own_database.sh questions.csv my.sqlite [arguments for the script]
set -euo pipefail

"${PYTHON:-.venv/bin/python}" -m tools.train_distributed grpo_multiturn_sql.py --engine vllm \
    --run-dir "${RUN_DIR:-runs/lora}" \
    --data "${1:?name the file of questions}" --db "${2:?name the database}" --schema-values 3 \
    --model Qwen/Qwen2.5-Coder-1.5B-Instruct --lora-rank 16 \
    --sft-steps 60 --sft-learning-rate 2e-4 --total-steps 100 --questions-per-step 16 --group-size 8 \
    --learning-rate 2e-5 \
    --max-turn-tokens 512 --max-episode-tokens 8192 --micro-batch-tokens 2048 "${@:3}"
