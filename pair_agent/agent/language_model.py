"""Open a chat model or its peft adapter, for sampling or for training."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file, has_file

from pair_agent.errors import PairError


def load_language_model(
    model: str | Path, adapter: str | Path | None, dtype: Any, keep_adapter: bool = False
) -> tuple[Any, Any]:
    """Load a model and its tokenizer, by Hub name or folder. `model` may itself be an adapter, which names its base.

    An adapter is merged in, unless `keep_adapter` leaves it apart and trainable. It also stays apart from weights in
    half precision, whose rounding would swallow its small changes.
    """
    name, adapter = _resolved(model), adapter and _resolved(adapter)
    transformers.logging.disable_progress_bar()
    try:
        if adapter or find_adapter_config_file(name):
            from peft import PeftConfig, PeftModel  # seconds to import

            if not adapter:
                name, adapter = str(PeftConfig.from_pretrained(name).base_model_name_or_path), name
        has_own = adapter and has_file(adapter, "tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(adapter if has_own else name, trust_remote_code=False)
        # By default transformers fetches compiled kernels from the Hub, and runs them.
        network: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, use_kernels=False
        )
        if adapter:
            if has_file(adapter, "generation_config.json"):
                network.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
            merge = not keep_adapter and network.dtype == torch.float32
            network = PeftModel.from_pretrained(
                network, adapter, is_trainable=keep_adapter, autocast_adapter_dtype=keep_adapter, torch_device="cpu"
            )
            network = network.merge_and_unload().requires_grad_(True) if merge else network
    except Exception as error:  # transformers, peft, the Hub client and safetensors each raise their own kinds
        raise PairError(f"Cannot load the language model {model}: {' '.join(str(error).split())[:300]}") from None
    if not tokenizer.chat_template:
        raise PairError(f"{model} has no chat template. Use an instruction-tuned model, or one that `pair sft` wrote.")
    return network, tokenizer


def _resolved(name: str | Path) -> str:
    """An adapter must find its base from any working directory."""
    return str(folder.resolve() if (folder := Path(name).expanduser()).exists() else name)
