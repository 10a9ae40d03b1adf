#!/usr/bin/env bash
# A small decoder on Amazon's Industrial_and_Scientific, on a CPU. Run it again to resume. Arguments go to the RL run.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_rec.sh
set -euo pipefail
amazon="${CLEANTUNE_DATA:?set it to the folder that holds amazon/}/amazon"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/amazon}"
export REC_DATA="$amazon" EMBEDDINGS="$run-embeddings.npy"
rows=(--data "$amazon" --max-history 3 --recency 4)

"$python" grpo_rec.py "${rows[@]}" --run-dir "$run-start" --total-steps 0 --no-report --eval-beams 20 \
    --layers 2 --width 192 --dropout 0.12 --crop 0.6 \
    --sft-steps 2400 --sft-batch-size 256 --sft-eval-every 400 --micro-batch-tokens 1024
test -f "$EMBEDDINGS" || "$python" -m benchmark.rec_reward "$EMBEDDINGS" --data "$amazon"

"$python" grpo_rec.py "${rows[@]}" --run-dir "$run" --model "$run-start/sft" --sft-steps 0 --crop 0.3 \
    --reward-type rule --reward-file benchmark/rec_reward.py --reward-weights 0 1 \
    --scale-rewards none --kl-coef 0.7 --histories-per-step 64 --group-size 32 --micro-batch-tokens 1536 \
    --total-steps 160 --learning-rate 5e-4 --decay-steps 170 --eval-every 0 "$@"
