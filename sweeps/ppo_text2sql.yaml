# Train the warm start that the trials share, then start the sweep. Add your --data to both.
#   python ppo_text2sql.py --total-steps 0 --no-report --run-dir runs/start/ppo_text2sql
#   wandb sweep sweeps/ppo_text2sql.yaml
program: ppo_text2sql.py
method: bayes
metric:
  name: val/score
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --model=runs/start/ppo_text2sql/sft
  - --sft-steps=0
  - --track
  - --no-report
  - --no-save
  - ${args}
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-05
    max: 2.0e-04
  kl_target:
    values: [0.5, 1.0, 3.0]
  temperature:
    values: [1.0, 1.4]
  reward_type:
    values: [dense, binary]
