# pair train LOGS -o MODEL --config recipes/train_templates.yaml
# For logs full of stock replies: a template that occurs 100 times weighs as 10 replies that occur once.
template_damping: 0.5
