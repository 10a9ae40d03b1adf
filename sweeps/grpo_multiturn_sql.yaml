# Train the warm start that the trials share, then start the sweep. Add your --data to both.
#   python grpo_multiturn_sql.py --total-steps 0 --no-report --run-dir runs/start/grpo_multiturn_sql
#   wandb sweep sweeps/grpo_multiturn_sql.yaml
program: grpo_multiturn_sql.py
method: bayes
metric:
  name: val/score
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --model=runs/start/grpo_multiturn_sql/sft
  - --sft-steps=0
  - --val-size=100
  - --track
  - --no-report
  - --no-save
  - ${args}
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-05
    max: 1.0e-04
  temperature:
    values: [0.8, 1.0, 1.2]
  group_size:
    values: [4, 8]
  loss_type:
    values: [dapo, grpo]
  update_epochs:
    values: [1, 2]
