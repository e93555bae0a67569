# pair serve MODEL --config recipes/serve_proxy.yaml
# The best of 8 from a local OpenAI-compatible server, as an A/B test. Requests need an X-Conversation-Id header.
upstream: http://localhost:11434/v1
n: 8
temperature: 0.9
holdout: 0.1
record: runs/served.sqlite
