import pytest
import torch
from transformers import AutoModelForCausalLM

from pair_agent.agent.decoder import Transcript, add_replies


@pytest.fixture(scope="module")
def model(tiny_llm):
    return AutoModelForCausalLM.from_pretrained(tiny_llm).eval()


def three_tokens(logits, _):
    return logits.masked_fill(torch.arange(logits.shape[-1]) >= 3, -torch.inf)


def sample(model, limit, copies, is_finished=lambda _: False):
    prompts = [Transcript([5, 6, 7]), Transcript([8, 9, 10, 11, 12])]
    return add_replies(model, prompts, limit, three_tokens, is_finished, torch.Generator().manual_seed(0), copies)


def test_samples_that_part_ways_each_see_their_own_tokens(model):
    samples = sample(model, 80, 9, lambda each: each.ids[-3:] == [0, 1, 2])
    assert len({len(each.reply) for each in samples}) > 4
    for each in samples:
        logits = three_tokens(model(torch.tensor([each.ids[:-1]])).logits[0, -len(each.reply) :], None)
        expected = logits.log_softmax(-1)[range(len(each.reply)), each.reply]
        assert each.turns[-1].log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_equal_samples_share_a_row_and_are_still_drawn_independently(model):
    read = []
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(len(given[0]))):
        samples = sample(model, 2, 2000)[:2000]
    assert read == [2, 6]
    for reply in {tuple(each.reply) for each in samples}:
        equals = [each for each in samples if tuple(each.reply) == reply]
        chance = torch.tensor(equals[0].turns[-1].log_probs).sum().exp().item()
        assert len(equals) / 2000 == pytest.approx(chance, abs=0.03)


def test_the_head_gets_contiguous_states_as_a_slice_would_have_its_weights_copied_for_each_row(model):
    given = []
    with model.get_output_embeddings().register_forward_hook(lambda _, inputs, __: given.append(inputs[0])):
        sample(model, 2, 1)
    assert [states.is_contiguous() for states in given] == [True, True]
