"""Writes tiny seeded random models under fixtures/, each with the logits that transformers computes for it.

Usage: python record_fixtures.py        (needs: pip install torch transformers)
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

TOKENS = 70
# Sizes that fill no vector, panel or block exactly.
SHAPE: dict[str, Any] = {
    "vocab_size": 75,
    "hidden_size": 48,
    "intermediate_size": 58,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# name: (model type, stored dtype, sharded, settings)
MODELS: dict[str, tuple[str, torch.dtype, bool, dict[str, Any]]] = {
    "llama-llama3-rope": ("llama", torch.bfloat16, False, {"rope_scaling": LLAMA3, "head_dim": 16}),
    "llama-biases-linear-rope": (
        "llama",
        torch.float32,
        True,
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral-window": ("mistral", torch.float16, True, {"sliding_window": 21, "num_key_value_heads": 6}),
    "qwen2-yarn-window": (
        "qwen2",
        torch.bfloat16,
        False,
        {
            "rope_scaling": YARN,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3": (
        "qwen3",
        torch.bfloat16,
        False,
        {"head_dim": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 1e6},
    ),
}


def record(folder: Path, model_type: str, dtype: torch.dtype, sharded: bool, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SHAPE | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default initialisation is so small, and its norms and biases so plain, that mistakes would not show.
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        else:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5 if parameter.dim() == 2 else 0.3)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB" if sharded else "1GB")
    (folder / "generation_config.json").unlink()

    stored = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    with torch.no_grad():
        logits = stored(tokens).logits[0]
    save_file({"tokens": tokens[0].int(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    for model_name, recipe in MODELS.items():
        record(Path(__file__).parent / "fixtures" / model_name, *recipe)
