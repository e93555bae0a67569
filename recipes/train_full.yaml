# pair train LOGS -o MODEL --config recipes/train_full.yaml
# All of the encoder learns, once for prefixes and once for replies. For a GPU: bf16 is on where it has it.
tuning: full
separate_encoders: true
encoder_layers: 0
accumulate: 2
