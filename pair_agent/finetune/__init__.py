"""Fine-tuning a language model on TRL: a supervised warm start, and multi-turn PPO with PAIR as a reward."""
