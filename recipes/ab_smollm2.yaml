# After sft_smollm2.yaml: PAIR learns from the model's own logs, and chooses among its samples beside two rivals.
#   pair simulate -o runs/logs.jsonl --domain flights --tools --llm runs/sft --dialogues 600 --seed 1
#   pair train runs/logs.jsonl -o runs/pair
#   pair ab runs/pair --llm runs/sft --config recipes/ab_smollm2.yaml -o runs/ab
env: flights-tools-unseen
n: 8
curve: [8]
reference: [vote, likelihood]
episodes: 100
