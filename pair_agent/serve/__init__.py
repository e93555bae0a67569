"""The HTTP API and the Gradio pages."""
