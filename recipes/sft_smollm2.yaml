# pair simulate -o runs/flights.jsonl --domain flights --dialogues 2000
# pair sft runs/flights.jsonl --config recipes/sft_smollm2.yaml -o runs/sft
# A LoRA warm start on the successful dialogues. Meant for a GPU, with --bf16. It has not been run.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
epochs: 2
learning_rate: 1.0e-3
