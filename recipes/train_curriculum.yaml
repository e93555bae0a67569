# pair train LOGS -o MODEL --config recipes/train_curriculum.yaml
# Clearly good and bad turns and off-topic negatives first; fine differences by half-way.
curriculum: true
