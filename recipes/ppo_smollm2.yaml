# After sft_smollm2.yaml: pair ppo --config recipes/ppo_smollm2.yaml --logs runs/flights.jsonl -o runs/ppo
# PAIR is trained on the logs, and PPO trains the warm start's adapter further. Meant for a GPU, with --bf16. It has not been run.
model: runs/sft
env: flights
episodes: 1024
learning_rate: 1.0e-4
reply_tokens: 48
check_every: 4
refresh_every: 8
