#!/usr/bin/env bash
# SmolLM2-135M on Spider, on a CPU with bf16. Run it again to resume. Arguments go to the GRPO run.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_multiturn_sql.sh
set -euo pipefail
spider="${CLEANTUNE_DATA:?set it to the folder that holds spider/}/spider"
python="${PYTHON:-.venv/bin/python}"
start="${START_DIR:-runs/spider-start}"
run="${RUN_DIR:-runs/spider}"

prompt=(--data "$spider" --schema-style words --system-prompt "Answer with one SQLite query." --sql-timeout 5)
episode=(--check-answers --max-turns 3 --no-final-summary --max-turn-tokens 100 --temperature 0.8)
training=(--val-size 500 --rl-share 0.2 --freeze-embeddings)
speed=(--micro-batch-tokens 600 --rollout-tokens 24576 --no-activation-checkpointing)

# Direct answers, on four fifths of the training databases.
"$python" grpo_multiturn_sql.py "${prompt[@]}" "${training[@]}" "${speed[@]}" --run-dir "$start" --no-report \
    --sft-lessons answer --sft-steps 350 --sft-batch-size 32 --sft-learning-rate 5e-4 --total-steps 0

# Lessons in retrying on the same databases, and then GRPO on the other fifth.
"$python" grpo_multiturn_sql.py "${prompt[@]}" "${episode[@]}" "${training[@]}" "${speed[@]}" --run-dir "$run" \
    --model "$start/sft" --no-eval-base --eval-every 0 \
    --sft-lessons answer retry --sft-steps 48 --sft-batch-size 24 --sft-learning-rate 2.5e-4 \
    --total-steps 40 --decay-steps 40 --questions-per-step 16 --min-groups 4 --learning-rate 1e-4 "$@"

"$python" -m benchmark.controls --runs "$run"

for model in "$run/sft" "$run-control/sft" "$run/model"; do
    "$python" grpo_multiturn_sql.py "${prompt[@]}" "${episode[@]}" --rollout-tokens 16384 \
        --model "$model" --eval-only --eval-samples 8 --run-dir "${model%/*}-vote-${model##*/}"
done
