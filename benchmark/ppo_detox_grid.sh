#!/usr/bin/env bash
# J against J plus BLEU, in short runs that are scored on validation sources. Run it again to resume.
#   CLEANTUNE_DATA=path/to/data benchmark/ppo_detox_grid.sh bart-base    # after ppo_detox.sh, for its warm start
#   CLEANTUNE_DATA=path/to/data benchmark/ppo_detox_grid.sh t5-small
set -euo pipefail
source "$(dirname "$0")/detox_judges.sh"
shared=("${judged[@]}" --no-report --micro-batch-tokens 768)

case "${1:-}" in
    bart-base)
        start=runs/paradetox-start
        learning_rate=2e-5
        ;;
    t5-small)
        start=runs/paradetox-t5-start
        learning_rate=1e-4
        "$python" ppo_detox.py "${shared[@]}" --run-dir "$start" --model google-t5/t5-small --total-steps 0 \
            --sft-steps 300 --sft-batch-size 32 --sft-learning-rate 1e-3 --sft-eval-every 100
        ;;
    *) echo "error: name the model: bart-base or t5-small" >&2 && exit 2 ;;
esac

shared+=(--model "$start/sft" --sft-steps 0 --learning-rate "$learning_rate")
shared+=(--total-steps 20 --eval-every 0 --update-epochs 1 --temperature 0.8)
"$python" -m tools.run_grid ppo_detox.py --grid "bleu-weight 0 0.4" --folder "runs/paradetox-grid/$1" \
    --flags="$(printf '%q ' "${shared[@]}")"
