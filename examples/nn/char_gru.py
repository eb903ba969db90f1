"""A GRU learns to write a text, one character at a time. Stop it with Ctrl-C; the same command goes on.

python examples/nn/char_gru.py            the language reference that ships with Python
python examples/nn/char_gru.py book.txt
"""

import argparse
import sys
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from symgraph import config, nn

ROWS, LENGTH = 32, 64


def batches_of(tokens):
    """Each row reads on through its own stretch of the text, so the state of one batch suits the next."""
    rows = int(np.clip(len(tokens) // (4 * LENGTH), 1, ROWS))
    width = (len(tokens) - 1) // rows
    x, y = (tokens[shift : shift + rows * width].reshape(rows, width) for shift in (0, 1))
    return [(x[:, at : at + LENGTH], y[:, at : at + LENGTH]) for at in range(0, width, LENGTH)]


def sample(net, alphabet, first, length, temperature, seed):
    rng, tokens = np.random.default_rng(seed), [first]
    with net.fresh_state():  # training then goes on with the state that it had
        for _ in range(length):
            logits = net.predict([[tokens[-1]]])[0, 0]
            tokens.append(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
    return "".join(alphabet[token] for token in tokens)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text; by default UTF-8")
    parser.add_argument("--epochs", type=int, default=10, help="in all, counting those of earlier runs")
    parser.add_argument("--size", type=int, default=256, help="of the GRU's state")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--sample-every", type=int, default=250, metavar="STEPS")
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--run-dir", type=Path, help="by default a folder in runs/ for this text and net")
    parser.add_argument("--mode", default=config.mode, help="cuda runs on an NVIDIA GPU")
    options = parser.parse_args()
    config.mode = options.mode
    sys.stdout.reconfigure(errors="replace")  # a sample that the terminal cannot show must not end the run

    try:
        text = options.text.read_text(options.encoding) if options.text else "\n".join(topics.values())
    except UnicodeError as error:
        raise ValueError(f"{options.text}: {error}; name its encoding with --encoding") from None
    alphabet = sorted(set(text))
    if len(alphabet) < 2:
        raise ValueError(f"{options.text} has too little text to learn from")
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = np.array([numbers[character] for character in text])

    gru = nn.GRU(32, options.size, options.layers, stateful=True)
    net = nn.Sequential([nn.Embedding(len(alphabet), 32), gru, nn.Dense(options.size, len(alphabet))], seed=0)
    name = f"char-gru-{options.layers}x{options.size}-{zlib.crc32(text.encode()):08x}"
    run_dir = options.run_dir or Path("runs", name)
    optimizer = nn.Adam(3e-3, schedule=nn.inverse_time_decay(1e-3), clip_norm=1)
    trainer = nn.Trainer(net, "cross_entropy", optimizer, run_dir, checkpoint_every=200)

    def write(trainer):
        written = sample(net, alphabet, tokens[0], 300, options.temperature, trainer.step)
        (run_dir / f"sample-{trainer.step:06d}.txt").write_text(written, "utf-8")
        # A control character in the text must not steer the terminal.
        shown = "".join(x if x.isprintable() or x in "\n\t" else "?" for x in written)
        print(f"\n--- step {trainer.step} ---\n{shown}\n", flush=True)

    every = nn.Callback(write, steps=options.sample_every)
    trainer.fit(batches_of(tokens), epochs=options.epochs, resume=True, callbacks=[every])
    write(trainer)
    print(f"{trainer.smoothed_loss / np.log(2):.2f} bits a character; the run is in {run_dir}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, LookupError, ValueError, nn.DivergedError) as error:
        sys.exit(f"error: {error}")
