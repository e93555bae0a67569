"""Learn from a conversational agent's logs which replies work, and pick the best of N."""

import os

# These libraries call home unless told otherwise, and read the settings when they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
