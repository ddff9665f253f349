#!/usr/bin/env python3
"""Compares the gpt2 example with transformers on a seeded random model, then benchmarks it.

    compare.py PROGRAM [--device cpu] [--layers 2 --width 128 --vocabulary 1000]

The model has the shape of GPT-2 124M by default. Nothing is downloaded.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

# Only PyTorch is wanted, and importing the others is slow.
os.environ.update(USE_TF="0", USE_JAX="0", HF_HUB_DISABLE_PROGRESS_BARS="1")
STARTED = time.perf_counter()

import numpy
import torch
from transformers import GPT2Config, GPT2LMHeadModel

# Logits reach about 6, and f32 sums in another order differ by about 1e-5.
TOLERANCE = 5e-4
PROMPT_LENGTHS = [1, 7, 600]
TOKENS = 48


def say(text):
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {text}", flush=True)


def random_model(args):
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=args.layers,
        n_embd=args.width,
        n_head=args.width // 64,
        vocab_size=args.vocabulary,
        initializer_range=1.4 / args.width**0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = GPT2LMHeadModel(config).eval()
    # Biases of 0 and gains of 1 would hide mistakes.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.05 * torch.randn_like(parameter)
    # Otherwise the model soon repeats one token, whatever the position.
    model.transformer.wpe.weight *= 20
    return model


def run(args, folder, *options):
    command = [args.program, "--model", folder, "--device", args.device, *map(str, options)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=args.timeout)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nFAILED: the program ended with status {done.returncode}")
    return done.stdout


def reference(model, prompt):
    """transformers' greedy tokens, and the logits that it chose them from."""
    ids = torch.tensor([prompt], device=model.device)
    start = time.perf_counter()
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens, logits = result.sequences[0].tolist(), torch.cat(result.logits).cpu()
    rate = TOKENS / (time.perf_counter() - start)
    best = logits.topk(2).values
    different = len(set(tokens[len(prompt) :]))
    say(
        f"transformers, prompt of {len(prompt)}: {different} different tokens in {TOKENS}, "
        f"closest choice by {(best[:, 0] - best[:, 1]).min():.1e}, {rate:.0f} tokens a second"
    )
    if different < TOKENS // 2:
        sys.exit("FAILED: the random model repeats itself, so its tokens would prove little")
    return tokens, logits.numpy()


def agrees(args, folder, prompts, expected, *options):
    path = os.path.join(folder, "logits")
    texts = [f"--prompt={' '.join(map(str, prompt))}" for prompt in prompts]
    lines = run(args, folder, "--ids", "--tokens", TOKENS, "--logits", path, *texts, *options)
    all_logits = numpy.fromfile(path, numpy.float32).reshape(len(prompts), TOKENS, -1)
    good = True
    for line, logits, (wanted, wanted_logits) in zip(lines.splitlines(), all_logits, expected, strict=True):
        tokens = [int(word) for word in line.split()]
        errors = numpy.abs(logits - wanted_logits).max(axis=1)
        passed = tokens == wanted and bool(errors.max() <= TOLERANCE)
        say(
            f"{'ok' if passed else 'FAILED'}: {' '.join(options)}, prompt of {len(wanted) - TOKENS}: "
            f"tokens {'equal' if tokens == wanted else 'differ'}, logits within {errors.max():.1e}"
        )
        if not passed:
            print(f"ours {tokens[-TOKENS:]}\ntheirs {wanted[-TOKENS:]}\nerror at each step {errors}")
        good &= passed
    return good


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", help="the built example")
    parser.add_argument("--device", default="cuda", help="streamfence's device")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64")
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--bench-tokens", type=int, default=128, help="0 for no benchmark")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for each run of the program")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    say(f"imported torch {torch.__version__}")

    with tempfile.TemporaryDirectory() as folder:
        model = random_model(args)
        model.save_pretrained(folder)
        prompts = [torch.randint(args.vocabulary, [length]).tolist() for length in PROMPT_LENGTHS]
        model.to("cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu")
        say(f"made a model of {model.num_parameters():,} parameters, on {model.device}")
        expected = [reference(model, prompt) for prompt in prompts]

        good = agrees(args, folder, prompts, expected, f"--parallel={len(prompts)}")
        good &= agrees(args, folder, prompts, expected, "--unfused")
        if args.bench_tokens:
            print(run(args, folder, "--bench", "--tokens", args.bench_tokens))
    say("passed" if good else "FAILED")
    sys.exit(not good)


if __name__ == "__main__":
    main()
