# Train the warm start that the trials share, then start the sweep. Add your --data to both.
#   python ppo_detox.py --total-steps 0 --no-report --run-dir runs/start/ppo_detox
#   wandb sweep sweeps/ppo_detox.yaml
program: ppo_detox.py
method: bayes
metric:
  name: val/score
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --model=runs/start/ppo_detox/sft
  - --sft-steps=0
  - --track
  - --no-report
  - --no-save
  - ${args}
parameters:
  learning_rate:
    distribution: log_uniform_values
    min: 3.0e-06
    max: 5.0e-05
  kl_target:
    values: [0.3, 1.0, 3.0]
  j_weight:
    values: [0.4, 0.8]
  bleu_weight:
    values: [0.0, 0.4]
