# pair train LOGS -o MODEL --config recipes/train_cross.yaml
# A cross-encoder, which reads the history again for each candidate. For a GPU, in training and in use.
architecture: cross
encoder_layers: 0
