# Best-of-5 on the samples of a small, untuned language model, against the simulator's customers:
#   pair ab runs/desk --config recipes/ab_smollm2.yaml -o runs/ab_smollm2
# recipes/ab_simulator.yaml says how to train runs/desk.
env: flights-unseen
llm: HuggingFaceTB/SmolLM2-135M-Instruct
n: 5
curve: [5]
episodes: 24
temperature: 0.8
max_tokens: 28
prompt: >-
  You book flights. Ask one short question.
  [User]: A flight to Prague. [Agent]: Where are you flying from?
  [User]: Vienna. [Agent]: How many people are flying?
  [User]: 4. [Agent]: What date do you fly?
  [User]: May 2. [Agent]: From Vienna to Prague on May 2 for 4 people. Correct?
  [User]: Yes. Now a flight on July 1. [Agent]: Where are you flying to?
  [User]: Lima, from Cairo. [Agent]: How many people are flying?
  [User]: 2. [Agent]: From Cairo to Lima on July 1 for 2 people. Correct?
