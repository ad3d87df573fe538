"""Prints the ids that transformers and PEFT generate greedily, as a JSON list for each adapter.

usage: peft_ids.py MODEL REQUEST_JSON ADAPTER...     where an empty ADAPTER is the model alone
"""

import json
import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def generate(model_folder: str, adapter: str, prompt: list[int], count: int) -> list[int]:
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


if __name__ == "__main__":
    folder, request_json, *adapters = sys.argv[1:]
    request = json.loads(request_json)
    print(json.dumps([generate(folder, adapter, request["prompt"], request["max_tokens"]) for adapter in adapters]))
