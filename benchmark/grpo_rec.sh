#!/usr/bin/env bash
# A small decoder on Amazon's Industrial_and_Scientific, on a CPU. Run it again to resume. Arguments go to the RL run.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_rec.sh
set -euo pipefail
amazon="${CLEANTUNE_DATA:?set it to the folder that holds amazon/}/amazon"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/amazon}"
shared=(--data "$amazon" --max-history 3 --recency 4 --crop 0.3 --ranker "$run-ranker.json" --eval-beams 20)

mkdir -p "$(dirname "$run")"
test -f "$run-ranker.json" || "$python" -m tools.fit_ranker "$run-ranker.json" --data "$amazon"

# The ranker teaches the warm start, on histories that it invents. So no real row is memorised.
"$python" grpo_rec.py "${shared[@]}" --run-dir "$run-start" --total-steps 0 --no-report \
    --layers 2 --width 192 --dropout 0 --ranker-share 1 --rl-share 0 \
    --sft-steps 6000 --sft-batch-size 64 --sft-eval-every 2000 --micro-batch-tokens 1024

# GRPO with the default reward, on the newest half of the real rows.
"$python" grpo_rec.py "${shared[@]}" --run-dir "$run" --model "$run-start/sft" --sft-steps 0 --rl-share 0.5 \
    --histories-per-step 192 --group-size 16 --scale-rewards none --kl-coef 0.01 --micro-batch-tokens 1536 \
    --total-steps 300 --learning-rate 2e-4 --decay-steps 300 --eval-every 150 "$@"
