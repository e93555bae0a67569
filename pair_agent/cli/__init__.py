"""The `pair` command. Commands parse, call the library and print; they import torch only once they run."""
