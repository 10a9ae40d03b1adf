#!/usr/bin/env bash
# SmolLM2-135M on Spider, on a CPU with bf16. Run it again to resume. Arguments go to the GRPO run.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_multiturn_sql.sh
set -euo pipefail
spider="${CLEANTUNE_DATA:?set it to the folder that holds spider/}/spider"
python="${PYTHON:-.venv/bin/python}"
start="${START_DIR:-runs/spider-start}"
run="${RUN_DIR:-runs/spider}"

prompt=(--data "$spider" --schema-style words --system-prompt "Answer with one SQLite query." --sql-timeout 5)
sampling=(--max-turn-tokens 100 --rollout-tokens 16384)
training=(--val-size 500 --freeze-embeddings --micro-batch-tokens 600 --no-activation-checkpointing)

# The warm start, on four fifths of the training databases.
"$python" grpo_multiturn_sql.py "${prompt[@]}" "${training[@]}" --run-dir "$start" --no-report --total-steps 0 \
    --rl-share 0.2 --sft-lessons answer --sft-steps 350 --sft-batch-size 32 --sft-learning-rate 5e-4 \
    --rollout-tokens 24576

# GRPO, on all of them. Only its control reads --sft-learning-rate.
"$python" grpo_multiturn_sql.py "${prompt[@]}" "${training[@]}" "${sampling[@]}" --run-dir "$run" \
    --model "$start/sft" --sft-steps 0 --sft-learning-rate 2.5e-4 --eval-every 0 --no-eval-base \
    --total-steps 48 --decay-steps 48 --questions-per-step 24 --group-size 6 --min-groups 4 \
    --temperature 1.4 --learning-rate 5e-5 "$@"

"$python" -m benchmark.controls --runs "$run"

for model in "$run/sft" "$run-control/sft" "$run/model"; do
    "$python" grpo_multiturn_sql.py "${prompt[@]}" "${sampling[@]}" --model "$model" \
        --eval-only --eval-samples 8 --run-dir "${model%/*}-vote-${model##*/}"
done

"$python" grpo_multiturn_sql.py "${prompt[@]}" "${sampling[@]}" --model "$run/model" \
    --eval-only --max-turns 0 --run-dir "$run-no-tool"
