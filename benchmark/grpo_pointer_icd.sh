#!/usr/bin/env bash
# SmolLM2-135M on TREC, on 2 CPU cores. Run it again to resume. Arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_pointer_icd.sh
set -euo pipefail

"${PYTHON:-.venv/bin/python}" grpo_pointer_icd.py --run-dir "${RUN_DIR:-runs/trec}" \
    --data "${CLEANTUNE_DATA:?set it to the folder that holds trec/}/trec" --val-size 200 \
    --sft-size 200 --total-steps 40 --questions-per-step 12 --learning-rate 5e-4 "$@"
"${PYTHON:-.venv/bin/python}" -m tools.icd_classifier "${RUN_DIR:-runs/trec}"
