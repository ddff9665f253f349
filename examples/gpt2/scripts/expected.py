#!/usr/bin/env python3
"""Writes tests/expected.json: what transformers gives for distilgpt2, and for the tests' tiny model.

It needs torch and transformers, and downloads distilgpt2.
"""

import json
import zlib
from pathlib import Path

import torch
import transformers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PROMPTS = [
    "The capital of France is",
    "In a hole in the ground there lived",
    "こんにちは、世界。こんにちは、",
    "def fibonacci(n):\n    if n < 2:",
]

# No size is a multiple of a tile's, and attention needs a second turn of its loop.
TINY = dict(vocab_size=257, n_positions=160, n_embd=24, n_head=2, n_inner=36, n_layer=2, eos_token_id=None)
TINY_VARIANTS = [
    ({}, 3),
    ({}, 130),
    ({"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True}, 3),
    ({"scale_attn_weights": False, "n_inner": 24, "layer_norm_epsilon": 0.5}, 3),
    ({"n_embd": 136, "n_inner": 516, "n_layer": 1}, 3),
]


def numbers(name, count):
    """The same as `numbers` in tests/tiny.rs."""
    state = zlib.adler32(name.encode())
    for _ in range(count):
        state = (state * 1664525 + 1013904223) % 2**32
        yield ((state >> 25) - 64) / 128


def generate(model, prompt, count):
    ids = torch.tensor([prompt])
    options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    result = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    # A few of the last step's logits, which depend on all the steps before.
    logits = [round(logit, 5) for logit in result.logits[-1][0, :8].tolist()]
    return {"prompt": prompt, "tokens": result.sequences[0, len(prompt) :].tolist(), "logits": logits}


def tiny(changes, length):
    config = TINY | changes
    model = GPT2LMHeadModel(GPT2Config(**config, bos_token_id=None)).eval()
    for name, parameter in model.named_parameters():
        values = numbers(name.removeprefix("transformer."), parameter.numel())
        parameter.copy_(torch.tensor(list(values)).view_as(parameter))
        if "ln_" in name and name.endswith("weight"):
            parameter += 1
    return {"config": config} | generate(model, [(7 * i + 1) % 257 for i in range(length)], 8)


def distilgpt2():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", dtype=torch.float32).eval()
    for text in PROMPTS:
        case = generate(model, tokenizer.encode(text), 16)
        yield case | {"text": text, "continuation": tokenizer.decode(case["tokens"], skip_special_tokens=True)}


def lines(cases):
    return "[\n" + ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases) + "\n]"


torch.set_grad_enabled(False)
(Path(__file__).parent.parent / "tests/expected.json").write_text(
    f'{{"made with": "transformers {transformers.__version__}, torch {torch.__version__}",\n'
    f'"tiny": {lines(tiny(*variant) for variant in TINY_VARIANTS)},\n'
    f'"distilgpt2": {lines(distilgpt2())}}}\n',
    encoding="utf-8",
)
