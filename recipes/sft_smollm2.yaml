# pair simulate -o runs/flights.jsonl --domain flights --dialogues 1500
# pair sft runs/flights.jsonl --config recipes/sft_smollm2.yaml -o runs/sft
# A LoRA warm start on the successful dialogues, sized for a CPU. On a GPU, pass --bf16 --epochs 2.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
epochs: 0.35
step_dialogues: 4
learning_rate: 1.5e-3
validation_share: 0.007
