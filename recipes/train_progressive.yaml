# pair train PRODUCTION_LOGS --expert-logs EXPERT_LOGS -o MODEL --config recipes/train_progressive.yaml
# Demonstrations alone for the first tenth of training. Production logs then join, and all are in by half-way.
expert_logs: [expert.jsonl]
