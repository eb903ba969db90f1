"""GPT-2 (Radford et al., 2019), and DistilGPT-2."""

import json

from symgraph import nn

NAMES = {  # from those of transformers
    "transformer": "",
    "wte": "words",
    "wpe": "positions",
    "ln_f": "norm",
    "h": "blocks",
    "ln_1": "norm1",
    "ln_2": "norm2",
    "attn.c_attn.weight": "self_attn.in_proj_weight",
    "attn.c_attn.bias": "self_attn.in_proj_bias",
    "attn.c_proj": "self_attn.out_proj",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
    "attn.bias": None,  # the causal mask
    "attn.masked_bias": None,
}


class GPT2(nn.Layer):
    """For (batch, time) tokens: the logits of the token after each, or with a cache after the last."""

    def __init__(
        self,
        tokens=50257,
        length=1024,
        size=768,
        heads=12,
        depth=6,
        eps=1e-5,
        *,
        init="glorot_uniform",
        **options,
    ):
        super().__init__(**options)
        self.words = nn.Embedding(tokens, size, init=init)
        self.positions = nn.PositionEmbedding(length, size, init=init)
        settings = {"activation": "gelu_tanh", "causal": True, "norm_first": True, "eps": eps, "init": init}
        self.blocks = nn.Sequential([nn.TransformerBlock(size, heads, **settings) for _ in range(depth)])
        self.norm = nn.LayerNorm(size, eps)

    def forward(self, ids, context):
        x = self.blocks(self.positions(self.words(ids)))
        return self.norm(x if context.cache is None else x[:, -1]) @ self.words.W.T


def load(folder):
    config = json.loads((folder / "config.json").read_bytes())
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{folder} does not hold a GPT-2 model")
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        raise ValueError(f"the model in {folder} scales its attention in another way than GPT-2 does")
    keys = ["vocab_size", "n_positions", "n_embd", "n_head", "n_layer", "layer_norm_epsilon"]
    net = GPT2(*(config[key] for key in keys), init="zeros")  # it need not draw what is replaced
    # The matrices of its blocks are stored as (inputs, outputs), unlike those of PyTorch's Linear.
    tensors = {name: x.T if ".c_" in name else x for name, x in nn.read_tensors(folder).items()}
    net.load_weights(tensors, layout="torch", rename=NAMES)
    return net
