"""`python -m pair_agent`, which is what `accelerate launch -m pair_agent` starts."""

from pair_agent.cli.main import main

main()
