# pair train NEW_LOGS --from MODEL --replay OLD_LOGS -o NEW_MODEL --config recipes/train_update.yaml
# EWC is always on in an update. Half a batch of the old logs goes with each new one.
replay_ratio: 0.5
