"""Run by main.rs: lm-eval scores a small task through Baton, and transformers scores it again."""

import json
import sys
from pathlib import Path

import lm_eval
import torch
import transformers

url, folder = sys.argv[1:]
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a small bird", "Rome"], "answer": 0},
    {"text": "One, two, three, " * 40 + "one, two,", "choices": ["seven", "three", "déjà vu 🙂"], "answer": 1},
]
Path("questions.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
task = {
    "task": "questions",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}
arguments = {"model": "m", "base_url": f"{url}/v1/completions", "tokenizer": folder}
results = lm_eval.simple_evaluate("local-completions", arguments, tasks=[task])
assert results["results"]["questions"]["acc,none"] == 1

tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
compared = 0
for sample in results["samples"]["questions"]:
    for (context, choice), (likelihood, is_greedy) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
        ids = torch.tensor(tokenizer(context + choice).input_ids)
        start = len(tokenizer(context).input_ids)
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        expected = logprobs.gather(1, ids[start:, None]).sum().item()
        print(f"{choice!r}: {likelihood:.3f} {expected:.3f}")
        # Baton's keys and values are rounded to 16 bits.
        assert abs(likelihood - expected) < 0.05 * len(ids[start:]), (choice, likelihood, expected)
        assert is_greedy == logprobs.argmax(-1).equal(ids[start:]), choice
        compared += 1
assert compared == 6
