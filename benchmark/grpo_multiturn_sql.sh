#!/usr/bin/env bash
# SmolLM2-135M on Spider, on 2 CPU cores. Run it again to resume. Arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_multiturn_sql.sh
set -euo pipefail
spider="${CLEANTUNE_DATA:?set it to the folder that holds spider/}/spider"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/spider}"

# On Linux, keep freed memory instead of faulting it in again: faster, for a larger footprint (about 9 GB).
export THP_MEM_ALLOC_ENABLE=1 MALLOC_TRIM_THRESHOLD_=8000000000 MALLOC_MMAP_MAX_=0

episode=(--data "$spider" --max-rows 3 --max-chars 200 --sql-timeout 5)

"$python" grpo_multiturn_sql.py "${episode[@]}" --run-dir "$run" --max-turns 2 \
    --val-size 200 --eval-every 0 --save-every 4 --no-eval-base \
    --sft-steps 360 --sft-learning-rate 3e-4 --warmup-steps 3 --micro-batch-tokens 2048 --no-activation-checkpointing \
    --total-steps 45 --decay-steps 45 --group-size 6 --temperature 1.2 --learning-rate 6e-5 "$@"

# What the tool is worth: the same model with one turn and no tool.
"$python" grpo_multiturn_sql.py "${episode[@]}" --run-dir "$run-no-tool" --max-turns 0 --model "$run/model" --eval-only
