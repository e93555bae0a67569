# After sft_smollm2.yaml: pair ppo --config recipes/ppo_smollm2.yaml --logs runs/flights.jsonl -o runs/ppo
# PAIR is trained on the logs, and PPO trains the warm start's adapter further. It is sized for a CPU.
# On a GPU, pass --bf16 --episodes 4096.
model: runs/sft
env: flights
pair_encoder_layers: 2
pair_epochs: 8
pair_weight: 0.5
episodes: 144
iteration_episodes: 16
step_episodes: 4
accumulation: 2
epochs: 1
learning_rate: 2.0e-4
reply_tokens: 48
check_every: 9
check_episodes: 32
test_episodes: 96
