"""The Gradio pages of `pair chat`."""
