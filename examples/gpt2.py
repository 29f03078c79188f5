"""GPT-2 built from tinygrad_de's layers, writing text with a key-value cache.

Downloads distilbert/distilgpt2 (353 MB, Apache 2.0; Hugging Face, distilled from OpenAI's GPT-2). If PyTorch is
installed, it writes the same text there, and compares the tokens and the speeds.
"""

import argparse
import importlib.util
import json
import time
from pathlib import Path

import numpy as np
from options import positive

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import nn

# The file's name for each part of a block, and ours. The file holds these matrices transposed.
NAMES = {
    "ln_1.": "norm1.",
    "attn.c_attn.": "self_attn.in_proj_",
    "attn.c_proj.": "self_attn.out_proj.",
    "ln_2.": "norm2.",
    "mlp.c_fc.": "linear1.",
    "mlp.c_proj.": "linear2.",
}


class GPT2(nn.Module):
    """From new tokens (batch, steps) to the logits of the one that follows them."""

    def __init__(self, config):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(config["n_positions"], width)
        block = nn.TransformerEncoderLayer(
            width, config["n_head"], 4 * width, 0.0, nn.GELU("tanh"), eps, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, config["n_layer"], nn.LayerNorm(width, eps))

    def forward(self, tokens, cache):
        positions = cache[0].length + td.arange(tokens.shape[1])
        x = self.blocks(self.wte(tokens) + self.wpe(positions), is_causal=True, cache=cache)
        return F.linear(x[:, -1], self.wte.weight)


def load(config, weights):
    state = {name: weights[name] for name in ("wte.weight", "wpe.weight")}
    for kind in ("weight", "bias"):
        state[f"blocks.norm.{kind}"] = weights[f"ln_f.{kind}"]
        for block in range(config["n_layer"]):
            for theirs, ours in NAMES.items():
                state[f"blocks.layers.{block}.{ours}{kind}"] = weights[f"h.{block}.{theirs}{kind}"].T
    model = GPT2(config)
    model.load_state_dict(state)
    return model.eval()


def writer(model, max_length, run=td.jit):
    """A function that continues a prompt with the likeliest token, again and again."""
    cache = model.blocks.make_cache(1, max_length)

    @run
    def follow(tokens):
        with td.no_grad():
            return model(tokens, cache).argmax(axis=-1, keepdims=True)

    def write(prompt, count):
        for part in cache:
            part.reset()
        tokens = td.Tensor([prompt])
        return [(tokens := follow(tokens)).item() for _ in range(count)]

    return write


def pytorch_writer(config, weights, max_length):
    """The same in PyTorch, with its fused attention and a cache that is written in place."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(td.get_num_threads())
    w = {name: torch.from_numpy(np.array(x)) for name, x in weights.items()}
    width, heads = config["n_embd"], config["n_head"]
    cache = torch.zeros(config["n_layer"], 2, 1, heads, max_length, width // heads)

    def norm(x, name):
        return functional.layer_norm(x, (width,), w[f"{name}.weight"], w[f"{name}.bias"], config["layer_norm_epsilon"])

    def dense(x, name):
        return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])

    def follow(tokens, start):
        end = start + len(tokens)
        x = w["wte.weight"][tokens] + w["wpe.weight"][start:end]
        for block, stored in enumerate(cache):
            h = f"h.{block}."
            parts = dense(norm(x, h + "ln_1"), h + "attn.c_attn").view(1, len(x), 3, heads, -1).permute(2, 0, 3, 1, 4)
            stored[..., start:end, :] = parts[1:]
            mixed = functional.scaled_dot_product_attention(parts[0], *stored[..., :end, :], is_causal=start == 0)
            x = x + dense(mixed[0].transpose(0, 1).flatten(1), h + "attn.c_proj")
            hidden = functional.gelu(dense(norm(x, h + "ln_2"), h + "mlp.c_fc"), approximate="tanh")
            x = x + dense(hidden, h + "mlp.c_proj")
        return functional.linear(norm(x[-1:], "ln_f"), w["wte.weight"]).argmax().item()

    @torch.inference_mode()
    def write(prompt, count):
        written = [follow(prompt, 0)]
        while len(written) < count:
            written.append(follow(written[-1:], len(prompt) + len(written) - 1))
        return written

    return write


def fastest(function, *arguments):
    """The result, and the least time of three calls. The first may also compile."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return result, min(times)


def main(arguments=None):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", default="The history of computing began when")
    parser.add_argument("--tokens", type=positive, default=100, help="how many to write (default: 100)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face, or a folder")
    options = parser.parse_args(arguments)

    def fetch(name):
        return Path(options.model, name) if Path(options.model).is_dir() else Path(hf_hub_download(options.model, name))

    config = json.loads(fetch("config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(fetch("tokenizer.json"))).compile()
    prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    length = len(prompt) + options.tokens
    if length > config["n_positions"]:
        parser.error(f"the prompt and --tokens make {length} tokens, but the model sees only {config['n_positions']}")
    stored = td.read_weights(fetch("model.safetensors"))
    weights = {name.removeprefix("transformer."): np.asarray(x) for name, x in stored.items()}

    model = load(config, weights)
    written, seconds = fastest(writer(model, length), prompt, options.tokens)
    print(tokenizer.decode(prompt + written).rstrip(), end="\n\n")
    gigabytes = sum(4 * p.size for p in model.parameters() if p is not model.wpe.weight) / 1e9
    rate = options.tokens / seconds
    print(f"tinygrad_de: {rate:.1f} tokens a second. Each reads every weight, which makes {rate * gigabytes:.1f} GB/s.")
    if importlib.util.find_spec("torch"):
        expected, seconds = fastest(pytorch_writer(config, weights, length), prompt, options.tokens)
        verdict = "the same" if expected == written else "different"
        print(f"PyTorch:     {options.tokens / seconds:.1f} tokens a second, and {verdict} tokens.")


if __name__ == "__main__":
    main()
