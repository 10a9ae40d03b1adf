#!/usr/bin/env bash
# SmolVLM-256M on a slice of VQA v2, small enough for 2 CPU cores. Run it again to resume. Arguments go to the script.
#   CLEANTUNE_DATA=path/to/data benchmark/grpo_pointer_icd_vqa.sh
set -euo pipefail
vqa="${CLEANTUNE_DATA:?set it to the folder that holds vqa/}/vqa"
python="${PYTHON:-.venv/bin/python}"
run="${RUN_DIR:-runs/vqa}"

for split in train val; do
    test -f "$run-data/$split.jsonl" || "$python" -m tools.convert_vqa \
        "$vqa/${split}_questions.json" "$vqa/${split}_annotations.json" "$vqa/images" "$run-data/$split.jsonl"
done

# Nearest neighbours mislead this model, so GRPO samples widely, and no warm start imitates them.
"$python" grpo_pointer_icd.py --run-dir "$run" --data "$run-data/train.jsonl" --eval-data "$run-data/val.jsonl" \
    --frozen-model HuggingFaceTB/SmolVLM-256M-Instruct --instruction "Answer in one word." \
    --last-shot-only True --baselines random nearest --pool-size 256 --sharpness 0.01 --group 0 4 0 \
    --sft-steps 0 --rce-epochs 0 --total-steps 18 --eval-every 6 --learning-rate 1e-3 "$@"
