#!/usr/bin/env bash
# SQL-RL-Gen's setting: a flan-t5-base that already writes SQL, and 1,000 training questions. Not run with that model.
#   CLEANTUNE_DATA=path/to/data benchmark/ppo_text2sql_juierror.sh
set -euo pipefail
spider="${CLEANTUNE_DATA:?set it to the folder that holds spider/}/spider"

"${PYTHON:-.venv/bin/python}" ppo_text2sql.py --data "$spider" --run-dir "${RUN_DIR:-runs/juierror}" \
    --model juierror/flan-t5-text2sql-with-schema-v2 --template juierror --sft-steps 0 --train-size 1000 \
    --temperature 0.8 --top-k 100 --top-p 0.85 --learning-rate 1e-5 --val-size 200 --eval-every 10 \
    --total-steps 125 --questions-per-step 8 --update-epochs 2 --gae-lambda 0.95 "$@"
