# pair train LOGS -o MODEL --config recipes/train_flat.yaml
# A dual encoder that reads the newest 256 tokens of the history as one text. For a GPU.
architecture: flat
encoder_layers: 0
