# pair train LOGS -o MODEL --config recipes/train_lora.yaml
# The head learns from cached vectors, and then the encoder joins it through adapters. Best on a GPU.
tuning: lora
encoder_layers: 0
