#!/usr/bin/env bash
# SmolLM2-135M on TOP, on a CPU. Run it again to resume. Arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_pointer_icd.sh
set -euo pipefail

"${PYTHON:-.venv/bin/python}" grpo_pointer_icd.py --run-dir "${RUN_DIR:-runs/top}" \
    --data "${CLEANTUNE_DATA:?set it to the folder that holds top/}/top" --max-new-tokens 80 \
    --val-size 200 --eval-size 500 --eval-every 40 --baselines nearest reversed --pool-size 128 \
    --sft-size 32 --sft-steps 15 --group 1 3 0 --total-steps 120 --decay-steps 120 --learning-rate 1e-3 "$@"
