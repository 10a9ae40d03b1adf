# Train the warm start that the trials share, then start the sweep. Add your --data to both.
#   python grpo_rec.py --total-steps 0 --no-report --run-dir runs/start/grpo_rec
#   wandb sweep sweeps/grpo_rec.yaml
program: grpo_rec.py
method: bayes
metric:
  name: val/score
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --model=runs/start/grpo_rec/sft
  - --sft-steps=0
  - --track
  - --no-report
  - --no-save
  - ${args}
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 3.0e-05
    max: 1.0e-03
  kl_coef:
    values: [0.0, 0.01, 0.1]
  search:
    values: [beam, sample]
  reward_type:
    values: [rule, ranking]
