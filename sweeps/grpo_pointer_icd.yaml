# Train the warm start that the trials share, then start the sweep. Add your --data to both.
#   python grpo_pointer_icd.py --total-steps 0 --no-report --run-dir runs/start/grpo_pointer_icd
#   wandb sweep sweeps/grpo_pointer_icd.yaml
program: grpo_pointer_icd.py
method: bayes
metric:
  name: val/score
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --model=runs/start/grpo_pointer_icd/sft
  - --sft-steps=0
  - --rce-epochs=0
  - --track
  - --no-report
  - --no-save
  - ${args}
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 5.0e-05
    max: 1.0e-03
  kl_band:
    values: [[0.3, 1.0], [1.0, 3.0]]
  scale_rewards:
    values: [group, none]
  temperature:
    values: [1.0, 2.0]
