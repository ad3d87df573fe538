"""Prints `reference/minilm.json`: transformers' vectors in float32, pooled in two ways."""

import json

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A router sends each request where its cache is.", "Où est la gare, s'il vous plaît ?", "Paris"]

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModel.from_pretrained(MODEL)


def normalised(vector):
    return [round(number, 5) for number in (vector / vector.norm()).tolist()]


cases = []
for text in TEXTS:
    ids = tokenizer(text).input_ids
    with torch.no_grad():
        (states,) = model(torch.tensor([ids])).last_hidden_state
    cases.append({"text": text, "token_ids": ids, "mean": normalised(states.mean(0)), "cls": normalised(states[0])})
print(json.dumps(cases, separators=(",", ":")))
