# pair train LOGS -o MODEL --config recipes/train_attention.yaml
# The advantage's head also attends to the prefix's messages, and large errors weigh by their square.
fusion: cross-attention
loss: mse
