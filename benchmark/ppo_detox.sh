#!/usr/bin/env bash
# bart-base on ParaDetox, with stand-in judges, on a CPU. Run it again to resume. Arguments go to the PPO run.
#   CLEANTUNE_DATA=path/to/data benchmark/ppo_detox.sh
set -euo pipefail
source "$(dirname "$0")/detox_judges.sh"
start=runs/paradetox-start
shared=("${judged[@]}" --micro-batch-tokens 768)

test -f "$start/checkpoint.pt" || "$python" ppo_detox.py "${shared[@]}" --run-dir "$start" --no-report \
    --sft-steps 300 --sft-batch-size 32 --sft-eval-every 75 --total-steps 0

# The base channel is the cosine alone and has most of the weight: J by itself trades meaning for fluency.
"$python" ppo_detox.py "${shared[@]}" --run-dir "${RUN_DIR:-runs/paradetox}" --model "$start/sft" --sft-steps 0 \
    --total-steps 20 --eval-every 0 --update-epochs 1 --learning-rate 2e-5 --temperature 0.8 \
    --j-weight 0.3 --alpha 0 --beta 1 --bleu-weight 0.05 "$@"
