"""Compare the three pretrained examples with timm and transformers. It fails if they differ by over 1e-4.

    pip install ".[pretrained]" transformers timm
    python scripts/check_pretrained.py [resnet] [bert] [gpt2]

It downloads 490 MB of weights, so the test suite does not run it.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "pretrained"))

import finetune
import gpt2
import hub
import resnet
import search

from symgraph import nn

TOLERANCE = 1e-4


def check_resnet():
    import timm

    name = "timm/resnet18.a1_in1k"
    coarse = np.random.default_rng(0).integers(256, size=(3, 14, 14, 3))
    x = finetune.as_input(coarse.repeat(16, 1).repeat(16, 2))
    theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    yield "logits", resnet.load(hub.folder_of(name)).predict(x), theirs(torch.tensor(x))


def check_bert():
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*search.SENTENCES, "", "Déjà vu. " * 200]
    batch = AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=search.LONGEST, return_tensors="pt"
    )
    encodings = AutoModel.from_pretrained(name).eval()(**batch).last_hidden_state
    theirs = torch.nn.functional.normalize((encodings * batch["attention_mask"][..., None]).sum(1))
    yield "embeddings", search.embedded(hub.folder_of(name, "tokenizer.json"), texts), theirs


def check_gpt2():
    """Its logits are near -100, where float32 has steps of 1e-5, so the reference runs in float64."""
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    folder = hub.folder_of(name, "tokenizer.json")
    net, ids = gpt2.load(folder), hub.tokenizer_in(folder).encode(" ".join(search.SENTENCES)).ids
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    theirs = model.double()(torch.tensor([ids])).logits
    yield "logits", net.predict([ids]), theirs
    cache = nn.KeyValueCache(len(ids))
    steps = [net.predict([new], cache=cache) for new in [ids[:5], *([token] for token in ids[5:])]]
    yield "logits with a cache", np.stack(steps, 1), theirs[:, 4:]


if __name__ == "__main__":
    checks, differences = {"resnet": check_resnet, "bert": check_bert, "gpt2": check_gpt2}, []
    torch.set_grad_enabled(False)
    for model in sys.argv[1:] or checks:
        for what, ours, theirs in checks[model]():
            differences.append(np.abs(ours - theirs.numpy()).max())
            print(f"{model}, {what}: the largest difference is {differences[-1]:.1e}", flush=True)
    sys.exit(not np.max(differences) <= TOLERANCE)
