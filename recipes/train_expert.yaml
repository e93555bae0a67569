# pair train LOGS -o MODEL --config recipes/train_expert.yaml
# For demonstrations without outcomes, when you have a test set of your own: nearly every dialogue is trained on.
expert: true
validation_share: 0.05
test_share: 0
