# pair simulate -o runs/flights.jsonl --domain flights --dialogues 2000
# pair sft runs/flights.jsonl --config recipes/sft_smollm2.yaml -o runs/sft
# A LoRA warm start on the successful dialogues. It wants a GPU: add --bf16 there.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
epochs: 2
learning_rate: 1.0e-3
