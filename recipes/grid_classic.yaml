# pair grid train --config recipes/grid_classic.yaml -o runs/classic
# Textbook learning rates, with every aid switched on. Expect 0.98 success after about a minute.
steps: 1000000
num_envs: 128
rollout_steps: 32
epochs: 4
batch_size: 512
width: 64
policy_lr: 0.0003
value_lr: 0.001
anneal_lr: false
barrier_weight: 0
count_weight: 0.2
rnd_weight: 0.2
epsilon_greedy: true
noise_kl: 0.01
replay: true
replay_priorities: true
ewc: true
