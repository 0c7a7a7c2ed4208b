"""Takes distilgpt2 from the Hub into a sharded Flax NNX model, runs it, and exports it again.

    python examples/gpt2_in_nnx.py FOLDER

On the way in, the layers are stacked for `scan`, the attention kernels are split into heads, and
the vocabulary is padded so that it divides over the devices. The export undoes all three, so
transformers loads FOLDER as it does the original. Needs `flax` and `huggingface_hub`.
"""

import json
import pathlib
import sys

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download

import ckptfs

PROMPT = [464, 412, 733, 417, 8765, 318, 287, 262, 1748, 286]  # The Eiffel Tower is in the city of

# Each parameter of a block: its name in the file, and how it is split over the devices.
BLOCK = {
    ("ln_1", "scale"): ("ln_1.weight", ()),
    ("ln_1", "bias"): ("ln_1.bias", ()),
    ("qkv", "kernel"): ("attn.c_attn.weight", (None, None, "model")),
    ("qkv", "bias"): ("attn.c_attn.bias", (None, "model")),
    ("out", "kernel"): ("attn.c_proj.weight", ("model",)),
    ("out", "bias"): ("attn.c_proj.bias", ()),
    ("ln_2", "scale"): ("ln_2.weight", ()),
    ("ln_2", "bias"): ("ln_2.bias", ()),
    ("up", "kernel"): ("mlp.c_fc.weight", (None, "model")),
    ("up", "bias"): ("mlp.c_fc.bias", ("model",)),
    ("down", "kernel"): ("mlp.c_proj.weight", ("model",)),
    ("down", "bias"): ("mlp.c_proj.bias", ()),
}
OUTSIDE = {
    ("tokens", "embedding"): ("wte.weight", ("model",)),
    ("positions", "embedding"): ("wpe.weight", ()),
    ("ln_f", "scale"): ("ln_f.weight", ()),
    ("ln_f", "bias"): ("ln_f.bias", ()),
}


class Block(nnx.Module):
    def __init__(self, config: dict, rngs: nnx.Rngs) -> None:
        width, heads = config["n_embd"], config["n_head"]
        self.ln_1 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = jnp.unstack(self.qkv(self.ln_1(x)), axis=1)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += self.out(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.ln_2(x))))


class Gpt2(nnx.Module):
    def __init__(self, config: dict, rngs: nnx.Rngs) -> None:
        width, self.vocabulary = config["n_embd"], config["vocab_size"]
        self.tokens = nnx.Embed(self.vocabulary + -self.vocabulary % 128, width, rngs=rngs)
        self.positions = nnx.Embed(config["n_positions"], width, rngs=rngs)
        keys = jax.random.split(rngs.params(), config["n_layer"])
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.tokens(ids) + self.positions(jnp.arange(len(ids)))
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
        return self.tokens.attend(self.ln_f(x))[:, : self.vocabulary]


def names_of(path: tuple, config: dict) -> tuple[list[str], jax.P]:
    """The tensors that a parameter is made of, and how it is split."""
    if path[0] != "blocks":
        name, split = OUTSIDE[path]
        return [f"transformer.{name}"], jax.P(*split)
    name, split = BLOCK[path[1:]]
    return [f"transformer.h.{n}.{name}" for n in range(config["n_layer"])], jax.P(None, *split)


def take_in(tensors: dict, config: dict, mesh: jax.sharding.Mesh) -> Gpt2:
    graph, abstract = nnx.split(nnx.eval_shape(lambda: Gpt2(config, nnx.Rngs(0))))
    params, target = {}, {}
    for path, variable in nnx.to_flat_state(abstract):
        names, split = names_of(path, config)
        shape = variable.shape
        if path[0] == "blocks":
            params[path] = ckptfs.lazy.stack([tensors[name] for name in names]).reshape(shape)
        else:
            stored = tensors[names[0]]
            params[path] = ckptfs.lazy.pad(stored, {0: (0, shape[0] - len(stored))})
        target[path] = jax.ShapeDtypeStruct(shape, "f", sharding=jax.NamedSharding(mesh, split))
    loaded = ckptfs.materialize(params, target)  # Only this reads the weights.
    return nnx.merge(graph, nnx.from_flat_state(loaded))


def give_back(model: Gpt2, config: dict, tensors: dict) -> dict:
    """The model's parameters, with the names and shapes that `tensors` has."""
    exported = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        names, _ = names_of(path, config)
        for layer, name in enumerate(names):
            shape = tensors[name].shape
            values = variable[layer] if path[0] == "blocks" else variable[: shape[0]]
            exported[name] = values.reshape(shape)
    return exported


def main(folder: str) -> None:
    jax.config.update("jax_num_cpu_devices", 4)  # Where there is no accelerator.
    mesh = jax.sharding.Mesh(jax.devices(), "model")
    config_file = pathlib.Path(hf_hub_download("distilbert/distilgpt2", "config.json"))
    config = json.loads(config_file.read_text())
    tensors = ckptfs.open(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).tree

    model = take_in(tensors, config, mesh)
    logits = jax.jit(Gpt2.__call__)(model, jnp.array(PROMPT))
    print(f"On {mesh.size} devices, the likeliest next token is {logits[-1].argmax()}")

    exported = jax.jit(lambda model: give_back(model, config, tensors))(model)
    ckptfs.export(folder, exported, files={"config.json": config_file})
    print(f"Exported {len(exported)} tensors to {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
