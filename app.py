"""The Gradio demo. `python app.py` is `pair chat`, and takes the same arguments."""

import sys

from pair_agent.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "chat")
    main()
