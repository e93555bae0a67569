# pair grid train --config recipes/grid_continual.yaml -o runs/continual
# Three tasks in turn, which differ in their controls. Expect over 0.95 success on each, after about 20 seconds.
# With `--no-replay --no-ewc --on-regression report` the first task is forgotten.
controls: [normal, reversed, clockwise]
curriculum: false
scheduler: fixed
steps: 1500000
width: 64
policy_lr: 0.005
anneal_lr: false
barrier_weight: 0.02
replay: true
ewc: true
# Firmer than the defaults, which suit a curriculum whose levels are left before they are mastered.
policy_cloning: 2.0
value_cloning: 0.5
ewc_strength: 1.0
