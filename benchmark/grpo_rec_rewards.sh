#!/usr/bin/env bash
# The five reward types from a warm start on the real rows; then SmolLM2, briefly.
# All are scored on validation rows alone.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_rec_rewards.sh
set -euo pipefail
amazon="${CLEANTUNE_DATA:?set it to the folder that holds amazon/}/amazon"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/amazon-rewards}"
rows=(--data "$amazon" --max-history 3 --recency 4 --rl-share 0 --no-report --eval-beams 20 --eval-every 0)

"$python" grpo_rec.py "${rows[@]}" --run-dir "$run-start" --total-steps 0 --layers 2 --width 192 --dropout 0.12 \
    --crop 0.6 --sft-steps 2400 --sft-batch-size 256 --sft-eval-every 400 --micro-batch-tokens 1024
test -d "$run-sasrec-model" || "$python" -m tools.train_sasrec "$run-sasrec-model" --data "$amazon" --max-history 3

for reward in rule ranking_only ranking semantic sasrec; do
    "$python" grpo_rec.py "${rows[@]}" --run-dir "$run-$reward" --model "$run-start/sft" --sft-steps 0 --crop 0.3 \
        --reward-type "$reward" --sasrec "$run-sasrec-model" \
        --total-steps 80 --histories-per-step 96
done

"$python" grpo_rec.py "${rows[@]}" --run-dir "$run-smollm2" --model HuggingFaceTB/SmolLM2-135M-Instruct --val-size 100 \
    --sft-steps 40 --sft-batch-size 16 --sft-learning-rate 3e-4 --sft-eval-every 0 \
    --total-steps 4 --histories-per-step 8 --learning-rate 1e-5
