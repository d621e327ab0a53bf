"""Finds and loads a language model's weights, from a hub name, a folder or "random"."""

import dataclasses
import functools
import os
import pathlib
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from pallas_models.io import checkpoints, hub
from pallas_models.io.errors import InputError
from pallas_models.io.settings import Settings
from pallas_models.lm import layers
from pallas_models.lm.packing import Tensors
from pallas_models.ops import Ops

type Arrays = list[jax.Array]

HEAD = "lm_head.weight"
PACKED = "_proj.weight"  # How the name of each matrix that GPTQ and AWQ quantise ends.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """An architecture.

    Attributes:
      sizes: Configs by name, the default first.
      hub_names: Where the trained weights of those sizes are.
      prefix: What a checkpoint may put before the names that the model asks for.
      buffers: Matches a checkpoint's tensors that are not weights.
    """

    name: str
    model: Callable[[Any, layers.GetTensor], layers.LanguageModel]
    read_config: Callable[[Settings], layers.Sizes]
    sizes: Mapping[str, Mapping[str, Any]]
    hub_names: Mapping[str, str]
    prefix: str
    buffers: str


@dataclasses.dataclass(frozen=True)
class Outline:
    """A model's structure without its arrays.

    The arrays travel as a flat list, which `jax.jit` takes faster than an `nnx.State`.
    """

    graph: nnx.GraphDef[layers.LanguageModel]
    tree: jax.tree_util.PyTreeDef
    specs: list[jax.ShapeDtypeStruct]

    def merge(self, arrays: Sequence[jax.Array | jax.ShapeDtypeStruct]) -> layers.LanguageModel:
        return nnx.merge(self.graph, jax.tree.unflatten(self.tree, arrays))


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's config, and where its values come from: `folder`, or else a random seed.

    Attributes:
      name: What `--weights` calls it.
      label: What its cases are named after, unless it has one of the family's sizes.
    """

    family: Family
    name: str
    label: str
    config: layers.Sizes
    folder: pathlib.Path | None = None

    @property
    def size(self) -> str:
        """The name of the family's size that has this config, or else the model's own label."""
        sizes = (
            name for name in self.family.sizes if random(self.family, name).config == self.config
        )
        return next(sizes, "".join(filter(str.isprintable, self.label)))

    @property
    def tiny(self) -> "Weights":
        """A tiny random model with this one's kind of layers, which stands in for it in checks."""
        tiny = random(self.family, "tiny")
        return dataclasses.replace(tiny, config=tiny.config.with_layers_like(self.config))

    def load(self, dtype: str, seed: int = 0) -> Arrays:
        """Returns the model's arrays as floats. A checkpoint's int4 matrices are dequantised."""
        file, packing = self._open(), self.config.packing

        def get_tensor(
            name: str, shape: tuple[int, ...], std: float, mean: float = 0.0
        ) -> jax.Array:
            if packing and name.endswith(PACKED):
                projection = name.removesuffix(".weight")
                tensors = self._packed_tensors(file, projection, shape[1], shape[0], seed)
                return _dequantized(packing.join({projection: tensors}), dtype)
            if file is None:
                return _draw(dtype, seed, name, shape, std, mean)
            return jnp.asarray(file.read(self._stored(file, name), shape), dtype)

        return arrays_of(self.family.model(self.config, get_tensor))

    def check(self) -> None:
        """Checks that the checkpoint has exactly the tensors that the config implies."""
        file, packing = self._open(), self.config.packing
        taken: list[str] = []
        assert file
        if not packing and any(name.endswith(".qweight") for name in file.shapes):
            raise InputError(
                f"the weights in {self.folder} are quantised, but its config.json has no "
                "quantization_config to say how"
            )

        def get_tensor(
            name: str, shape: tuple[int, ...], std: float, mean: float = 0.0
        ) -> jax.Array:
            if packing and name.endswith(PACKED):
                parts = packing.shapes(shape[1], shape[0])
                taken.extend(self._stored(file, name.replace(".weight", f".{x}")) for x in parts)
            else:
                file.check(stored := self._stored(file, name), shape)
                taken.append(stored)
            return jnp.zeros(shape)

        jax.eval_shape(lambda: arrays_of(self.family.model(self.config, get_tensor)))
        unused, table = set(file.shapes) - set(taken), taken[0]
        if packing:
            # Building the int4 model checks the packed tensors.
            self.outline("float32", Ops(weight_type="int4"))
            # AutoGPTQ gives a bias of zeros to each layer that has none.
            biases = [name for name in unused if name.endswith("_proj.bias")]
            unused -= {name for name in biases if not file.read(name, file.shapes[name]).any()}
        if self.config.tied and HEAD in unused:  # Some files repeat a tied embedding.
            unused.remove(HEAD)
            shape = file.shapes[table]
            if not np.array_equal(file.read(table, shape), file.read(HEAD, shape)):
                raise InputError(
                    f"the config in {self.folder} ties {HEAD} to {table}, but the two differ; "
                    'set "tie_word_embeddings" to false to use both'
                )
        if extra := sorted(name for name in unused if not re.fullmatch(self.family.buffers, name)):
            raise InputError(
                f"the weights in {self.folder} have {extra[0]}, which its config lacks"
            )

    def outline(self, dtype: str, quantized_for: Ops | None = None) -> Outline:
        return _outline(self, dtype, quantized_for)

    def comes_as(self, weight_type: str | None) -> bool:
        """Says whether the checkpoint has this type already, so that nothing is rounded."""
        return weight_type == "int4" and self.config.packing is not None

    def quantize(self, arrays: Arrays, ops: Ops, seed: int = 0) -> Arrays:
        """Quantises what `load` returned for this seed. A checkpoint's own int4 values are kept."""
        model = self.outline(arrays[0].dtype.name).merge(arrays)
        self.quantize_model(model, ops, seed)
        return arrays_of(model)

    def quantize_model(self, model: layers.LanguageModel, ops: Ops, seed: int = 0) -> None:
        if not self.comes_as(ops.weight_type):
            layers.quantize(model, ops)
            return
        file, packing = self._open(), self.config.packing
        assert packing
        for layer in layers.linear_layers(model):
            floats = layer.arrays[0]
            k, lazily = floats.shape[1], isinstance(floats, jax.core.Tracer)
            projections = {
                name: self._packed_tensors(file, name, k, n, seed, lazily)
                for name, n in layer.projections
            }
            layer.set_quantized(ops.adopt(packing.join(projections)))

    def _packed_tensors(
        self,
        file: checkpoints.Checkpoint | None,
        projection: str,
        k: int,
        n: int,
        seed: int,
        lazily: bool = False,
    ) -> Tensors:
        """Reads or draws an int4 matrix. With `lazily`, tracing reads no large tensor."""
        packing, tensors = self.config.packing, dict[str, Any]()
        assert packing
        if file is None:
            return packing.draw(seed, projection, k, n)
        for part, shape in packing.shapes(k, n).items():
            name, integer = self._stored(file, f"{projection}.{part}"), part != "scales"
            if part == "g_idx" and name not in file.shapes and not packing.act_order:
                continue
            spec = jax.ShapeDtypeStruct(shape, file.check(name, shape, integer))
            read = functools.partial(file.read, name, shape, integer)
            is_large = part in ("qweight", "scales")
            tensors[part] = jax.pure_callback(read, spec) if lazily and is_large else read()
        return tensors

    def _open(self) -> checkpoints.Checkpoint | None:
        return None if self.folder is None else checkpoints.Checkpoint(self.folder)

    def _stored(self, file: checkpoints.Checkpoint, name: str) -> str:
        return prefixed if (prefixed := self.family.prefix + name) in file.shapes else name


def find(family: Family, source: str | None, download: bool = True) -> Weights:
    """Resolves the value of `--weights`.

    Without `download`, a known model gets random weights of its size, which is enough to name its
    cases.
    """
    default = next(iter(family.sizes))
    source = source or family.hub_names[default]
    kind, _, size = source.partition(":")
    if kind == "random":
        return random(family, size or default)
    if not os.path.isdir(os.path.expanduser(source)):
        by_hub_name = {name.lower(): size for size, name in family.hub_names.items()}
        size = by_hub_name.get(source.lower(), source.lower())
        if size in family.sizes and not (download and size in family.hub_names):
            return random(family, size)
        source = family.hub_names.get(size, source)
    config = _read_config(family, hub.folder(source, ["config.json"]) / "config.json")
    folder = hub.folder(source, ["tokenizer.json", "model.safetensors*"])
    folder = hub.folder(source, checkpoints.shard_names(folder))
    weights = Weights(family, source, pathlib.Path(source).resolve().name, config, folder)
    weights.check()
    return weights


def random(family: Family, shape: str) -> Weights:
    """Returns random weights. `shape` is one of the family's sizes, a config file or its folder."""
    if (size := shape.lower()) in family.sizes:
        config = family.read_config(Settings(family.sizes[size], size))
        return Weights(family, f"random:{size}", size, config)
    path = pathlib.Path(os.path.abspath(os.path.expanduser(shape)))
    if not os.path.exists(path):
        raise InputError(
            f"random:{shape} names no config file, and no size of {family.name}; "
            f"its sizes are {', '.join(family.sizes)}"
        )
    path = path / "config.json" if os.path.isdir(path) else path
    label = path.parent.name if path.name == "config.json" else path.stem
    return Weights(family, f"random:{shape}", label, _read_config(family, path))


def _read_config(family: Family, path: pathlib.Path) -> layers.Sizes:
    return family.read_config(Settings(checkpoints.read_json(path), str(path)))


def arrays_of(model: nnx.Module) -> Arrays:
    return jax.tree.leaves(nnx.state(model))


def _draw(
    dtype: str, seed: int, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0
) -> jax.Array:
    return _normal(zlib.crc32(f"{seed} {name}".encode()) >> 1, std, mean, shape, dtype)


@jax.jit(static_argnums=(3, 4))
def _normal(seed: int, std: float, mean: float, shape: tuple[int, ...], dtype: str) -> jax.Array:
    draws = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
    return (draws * std + mean).astype(dtype)


@jax.jit(static_argnums=1)
def _dequantized(packed: pk.QuantizedWeights, dtype: str) -> jax.Array:
    """Returns the (n, k) matrix that a float checkpoint would hold."""
    return packed.dequantize(dtype).T


@functools.cache
def _outline(weights: Weights, dtype: str, quantized_for: Ops | None) -> Outline:
    graphs = []

    def zeros(name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def build() -> nnx.State:
        model = weights.family.model(weights.config, zeros)
        if quantized_for:
            weights.quantize_model(model, quantized_for)
        graph, state = nnx.split(model)
        graphs.append(graph)
        return state

    specs, tree = jax.tree.flatten(jax.eval_shape(build))
    return Outline(graphs[0], tree, specs)
