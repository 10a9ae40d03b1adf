#!/usr/bin/env bash
# flan-t5-small on Spider, on a CPU. Run it again to resume. Arguments go to the PPO run.
#   CLEANTUNE_DATA=path/to/data benchmark/ppo_text2sql.sh && python -m benchmark.controls --runs runs/spider-t5
#   CLEANTUNE_DATA=path/to/data RUN_DIR=runs/spider-t5-binary benchmark/ppo_text2sql.sh --reward-type binary
set -euo pipefail
spider="${CLEANTUNE_DATA:?set it to the folder that holds spider/}/spider"
python="${PYTHON:-.venv/bin/python}"
start="${START_DIR:-runs/spider-t5-start}"
shared=(--data "$spider" --template words --val-size 400 --max-input-tokens 512 --sql-timeout 5)

"$python" ppo_text2sql.py "${shared[@]}" --run-dir "$start" --no-report \
    --sft-steps 720 --sft-batch-size 16 --sft-learning-rate 8e-4 --sft-eval-every 120 --micro-batch-tokens 900 \
    --total-steps 0

# PPO. Only its control reads --sft-learning-rate.
"$python" ppo_text2sql.py "${shared[@]}" --run-dir "${RUN_DIR:-runs/spider-t5}" --model "$start/sft" --sft-steps 0 \
    --total-steps 48 --decay-steps 48 --eval-every 16 --questions-per-step 24 --group-size 6 --update-epochs 1 \
    --temperature 1.4 --learning-rate 1e-4 --gae-lambda 1 --kl-target 3 --micro-batch-tokens 2400 \
    --sft-learning-rate 4e-4 "$@"
