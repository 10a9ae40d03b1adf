#!/usr/bin/env bash
# The main job's demo beside its baselines, with three seeds. It takes about an hour and a half. Run it again to resume.
#   benchmark/grpo_multiturn_sql_demo.sh
set -euo pipefail
python="${PYTHON:-.venv/bin/python}"

# The demo itself, and a control that spends RL's time on more supervised steps.
"$python" -m benchmark.controls --scripts grpo_multiturn_sql --output benchmark/results/controls.json

for seed in 1 2 3; do
    run="runs/controls/grpo_multiturn_sql-$seed"
    # What the tool is worth: the trained model without it.
    "$python" grpo_multiturn_sql.py --run-dir "$run-no-tool" --model "$run/model" --eval-only --max-turns 0 \
        --precision fp32
    # The same with a tool that shows nothing, since a model that insists on a call never answers without one.
    "$python" grpo_multiturn_sql.py --run-dir "$run-blind" --model "$run/model" --eval-only --max-chars 1 \
        --precision fp32
    # A warm start that is told to look wherever there is a value to look up, and no RL.
    "$python" grpo_multiturn_sql.py --run-dir "$run-always-looks" --seed "$seed" --total-steps 0 \
        --precision fp32 --sft-lessons look look look answer
    # From the same warm start, a new database that has results and no gold queries.
    "$python" grpo_multiturn_sql.py --run-dir "$run-answers" --seed "$seed" --data common/samples/answers \
        --model "$run/sft" --sft-steps 0 --total-steps 12 --learning-rate 3e-5 \
        --precision fp32 --no-eval-base --val-size 30 --eval-every 6
done
