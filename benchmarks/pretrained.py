"""SmolLM2-135M-Instruct on the booking simulator with tools: SFT, its own logs, PAIR, best of 8, and PPO.

python -m benchmarks.pretrained FOLDER [--until ab]

Each step is one `pair` command, which is printed. A step whose result is in FOLDER is not repeated.
"""

import argparse
import json
import shlex
from pathlib import Path

from benchmarks.common import pair_timed

RECIPES = Path(__file__).parents[1] / "recipes"
SIMULATE = ["simulate", "--domain", "flights", "--tools"]


def steps(folder: Path) -> dict[str, tuple[list[object], str]]:
    """Return each output's command, and the file in that output which shows that it is finished."""
    demos, sft, logs, pair = (folder / name for name in ("demos.jsonl", "sft", "logs.jsonl", "pair"))
    before_and_after = ["--llm", folder / "ppo/policy", "--baseline-llm", sft]
    return {
        "demos.jsonl": ([*SIMULATE, "--agent", "oracle", "--dialogues", 200], ""),
        "sft": (["sft", demos, "--config", RECIPES / "sft_smollm2.yaml"], "summary.json"),
        "logs.jsonl": ([*SIMULATE, "--llm", sft, "--dialogues", 600, "--seed", 1], ""),
        "pair": (["train", logs], "pair.json"),
        "ab": (["ab", pair, "--llm", sft, "--config", RECIPES / "ab_smollm2.yaml"], "ab.json"),
        "ppo": (["ppo", "--model", sft, "--pair", pair, "--config", RECIPES / "ppo_smollm2.yaml"], "summary.json"),
        "ab_ppo": (["ab", *before_and_after, "--env", "flights-tools-unseen", "--episodes", 100], "ab.json"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--until", choices=steps(Path()), help="the last step to run")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, (command, marker) in steps(args.folder).items():
        result = args.folder / name / marker
        if not result.exists():
            arguments = list(map(str, [*command, "-o", args.folder / name]))
            print("pair", shlex.join(arguments), flush=True)
            print(json.dumps({"step": name} | pair_timed(arguments)), flush=True)
        if marker == "ab.json":
            for arm in json.loads(result.read_text())["arms"]:
                figures = {"success": arm["figures"]["success"], "gain": arm["less_a"].get("success")}
                print(json.dumps({"arm": arm["name"]} | figures))
        if name == args.until:
            break


if __name__ == "__main__":
    main()
