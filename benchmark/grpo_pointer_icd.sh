#!/usr/bin/env bash
# SmolLM2-135M on TOP, on a CPU. Run it again to resume. Arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_pointer_icd.sh
set -euo pipefail

"${PYTHON:-.venv/bin/python}" grpo_pointer_icd.py --run-dir "${RUN_DIR:-runs/top}" \
    --data "${CLEANTUNE_DATA:?set it to the folder that holds top/}/top" --max-new-tokens 80 \
    --val-size 150 --eval-size 500 --eval-every 20 --baselines nearest reversed \
    --sft-size 32 --sft-steps 15 --group 1 3 0 --total-steps 40 --learning-rate 5e-4 "$@"
