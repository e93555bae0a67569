# pair train LOGS -o MODEL --config recipes/train_labels.yaml
# For logs whose agent messages have fields such as "safe": false and "skill": "refund". Not all need them.
label_field: [safe, skill]
veto: [safe=false]
veto_threshold: 0.3
