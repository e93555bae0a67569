import numpy as np

from benchmarks.eval_signal import with_outcomes
from pair_agent import load_logs
from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.intervals import correlation
from pair_agent.evaluate.outcomes import MARGIN, beyond_prefix, open_turns
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import Scored


def test_a_reply_gets_no_credit_for_repeating_what_the_prefix_told(reranker):
    logs = load_logs(with_outcomes("domain", list(simulate(SimulateConfig(dialogues=120))), seed=0))
    sample = Sample.draw(logs, np.ones(len(logs), bool), reranker, EvalConfig())
    scored = Scored.of(reranker, sample, sample.chosen, seed=0, width=2)
    echoes = (
        np.array([any(word in reply.text for word in ("night", "guest", "stay")) for reply in sample.replies]) * 1.0
    )
    assert correlation(echoes, sample.targets, sample.clusters).low > 0.3
    assert beyond_prefix(scored, echoes, open_turns(scored)).low < MARGIN
