#!/usr/bin/env bash
# Each reward type in a third of the RL steps of grpo_rec.sh, whose warm start it shares; then SmolLM2, briefly.
# All are scored on validation rows alone.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_rec_rewards.sh
set -euo pipefail
amazon="${CLEANTUNE_DATA:?set it to the folder that holds amazon/}/amazon"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/amazon}"

test -d "$run-sasrec-model" || "$python" -m tools.train_sasrec "$run-sasrec-model" --data "$amazon" --max-history 3

# The rewards differ in scale, so advantages are divided by their group's deviation, and the KL's weight suits that.
for reward in rule ranking_only ranking semantic sasrec ranker; do
    "$(dirname "$0")/grpo_rec.sh" --run-dir "$run-$reward" --reward-type "$reward" --sasrec "$run-sasrec-model" \
        --scale-rewards group --kl-coef 0.2 --total-steps 100 --decay-steps 100 --no-report
done

"$python" grpo_rec.py --data "$amazon" --run-dir "$run-smollm2" --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --max-history 3 --recency 4 --no-report --val-size 100 --eval-beams 20 --eval-every 0 \
    --sft-steps 40 --sft-batch-size 16 --sft-learning-rate 3e-4 --sft-eval-every 0 \
    --total-steps 4 --histories-per-step 8 --learning-rate 1e-5
