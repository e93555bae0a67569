"""Settings of `pair train` on a benchmark's command line."""

import argparse
from typing import Any


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The arguments, and those after `--train` as keywords of `TrainConfig`."""
    parser.add_argument("--train", nargs="+", default=[], metavar="NAME=VALUE", help="such as encoder_layers=1")
    args = parser.parse_args()
    return args, dict(setting.split("=", 1) for setting in args.train)
