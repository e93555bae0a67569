# The simulator's flawed agent with and without best-of-5, beside an oracle and a prefix-blind model:
#   pair simulate -o runs/desk.jsonl --dialogues 5000
#   pair train runs/desk.jsonl -o runs/desk --encoder-layers 1 --width 128
#   pair ab runs/desk --blind-logs runs/desk.jsonl --config recipes/ab_simulator.yaml -o runs/ab
env: booking-unseen
agent: flawed
n: 5
episodes: 500
curve: [2, 16, 64]
