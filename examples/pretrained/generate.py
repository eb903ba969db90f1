"""Continue a text with DistilGPT-2.

python examples/pretrained/generate.py "The compiler turns"
"""

import argparse
import json
import sys
import time

import gpt2
import hub
import numpy as np

from symgraph import nn

SHORT = 24  # tokens. Reading so few one by one takes less time than compiling code for a whole prompt.


def generated(net, prompt, count, temperature=0.0, top=40, seed=0):
    """Up to `count` tokens, each drawn from the `top` likeliest. The cache spares reading the rest again."""
    room = net.positions.length
    if len(prompt) > room:
        raise ValueError(f"the prompt has {len(prompt)} tokens, but the model reads at most {room}")
    cache, rng, new = nn.KeyValueCache(room), np.random.default_rng(seed), prompt
    if len(prompt) <= SHORT:
        for token in prompt[:-1]:
            net.predict([[token]], cache=cache)
        new = prompt[-1:]
    for _ in range(min(count, room + 1 - len(prompt))):
        (logits,) = net.predict([new], cache=cache)
        likeliest = np.argpartition(-logits, min(top, len(logits)) - 1)[:top]
        noise = temperature * rng.gumbel(size=len(likeliest))
        new = [int(likeliest[np.argmax(logits[likeliest] + noise)])]
        yield new[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=50, help="how many to add, at most")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")

    folder = hub.folder_of(options.model, "tokenizer.json")
    start, times = time.perf_counter(), []
    net, tokenizer = gpt2.load(folder), hub.tokenizer_in(folder)
    end = json.loads((folder / "config.json").read_bytes())["eos_token_id"]
    prompt = tokenizer.encode(options.prompt).ids or [end]
    tokens, shown = list(prompt), 0
    for token in generated(net, prompt, options.tokens, options.temperature, seed=options.seed):
        times.append(time.perf_counter() - start)
        if token == end:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
        print(hub.printable(text[shown:]), end="", flush=True)
        shown = len(text)
    print(hub.printable(tokenizer.decode(tokens)[shown:]))
    if times:
        rest = f", and a later one {1000 * np.median(np.diff(times)):.0f} ms" if len(times) > 1 else ""
        print(f"\nWith loading and compiling, the first token took {times[0]:.1f} s{rest}.", file=sys.stderr)


if __name__ == "__main__":
    hub.run(main)
