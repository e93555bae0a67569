"""What can be known of other devices on a CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from pair_agent import Reranker, train
from pair_agent.processes import default_device


@pytest.mark.parametrize(
    ("cuda", "mps", "processes", "chosen"),
    [(True, True, 1, "cuda"), (False, True, 1, "mps"), (False, True, 2, "cpu"), (False, False, 1, "cpu")],
)
def test_the_default_device_is_the_best_that_can_do_the_job(cuda, mps, processes, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert default_device() == chosen
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert default_device() == "cpu"


class NoFloat64(TorchFunctionMode):
    """Apple's GPU has no float64. A tensor would be on it if it came of a device or a weight, until `.cpu()`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            return result.clone()
        if isinstance(result, torch.Tensor) and any(map(is_on_device, [*args, *(kwargs or {}).values()])):
            assert result.dtype != torch.float64, function
            result.on_device = True
        return result


def is_on_device(value):
    if isinstance(value, list | tuple):
        return bool(value) and is_on_device(value[0])
    return isinstance(value, torch.device | torch.nn.Parameter) or hasattr(value, "on_device")


@pytest.mark.parametrize(
    "settings", [{}, {"tuning": "lora", "fusion": "cross-attention"}, {"architecture": "cross"}], ids=str
)
def test_training_updating_and_scoring_keep_float64_off_the_device(settings, desk, quick, tmp_path):
    logs = desk(40)
    with NoFloat64():
        train(logs, tmp_path / "first", quick(epochs=1, **settings))
        train(logs, tmp_path / "second", quick(epochs=1, start_from=str(tmp_path / "first"), **settings))
        assert len(Reranker.load(tmp_path / "second").score(logs[0]["messages"][:1], ["Where to?", "Bye."])) == 2
