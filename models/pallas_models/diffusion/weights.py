"""Stable Diffusion's configs and weights: from a folder in diffusers' layout, or at random."""

import dataclasses
import functools
import math
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_models.diffusion import clip, unet, vae
from pallas_models.diffusion.layers import DTYPE
from pallas_models.diffusion.stable_diffusion import PARTS, Pipeline, Schedule, Weights
from pallas_models.io import hub
from pallas_models.io.checkpoints import Checkpoint, read_json
from pallas_models.io.errors import InputError
from pallas_models.io.settings import MAX_SIZE, REQUIRED, Settings

STEMS = dict.fromkeys(PARTS, "diffusion_pytorch_model") | {"text_encoder": "model"}
CONFIGS = {part: f"{part}/config.json" for part in PARTS}
CONFIGS["scheduler"] = "scheduler/scheduler_config.json"
OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
LIMITS = {"sample_size": 256, "layers_per_block": 8, "num_hidden_layers": 64}
MAX_LEVELS = 8
DRAWS = 1_048_573  # Prime, so that no two rows of a matrix that repeats them line up.

# Settings that would change the result but no shape, each with the one value implemented.
FIXED: dict[str, dict[str, Any]] = {
    "text_encoder": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "unet": {
        "act_fn": "silu",
        "in_channels": unet.LATENT_CHANNELS,
        "use_linear_projection": False,
        "center_input_sample": False,
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "downsample_padding": 1,
        "mid_block_scale_factor": 1,
        "resnet_out_scale_factor": 1,
        "only_cross_attention": False,
        "num_attention_heads": None,
        "time_embedding_act_fn": None,
        "timestep_post_act": None,
        "class_embed_type": None,
    },
    "vae": {
        "act_fn": "silu",
        "latent_channels": unet.LATENT_CHANNELS,
        "shift_factor": None,
        "latents_mean": None,
        "latents_std": None,
    },
    "scheduler": {
        "prediction_type": "epsilon",
        "beta_schedule": "scaled_linear",
        "trained_betas": None,
        "rescale_betas_zero_snr": False,
    },
}


def find(name: str) -> pathlib.Path:
    """Returns the folder `name`, or downloads that hub model's configs, tokenizer and weights."""
    weights = [f"{part}/{stem}.safetensors" for part, stem in STEMS.items()]
    return hub.folder(name, [*CONFIGS.values(), "tokenizer/*", *weights])


def read_pipeline(folder: pathlib.Path) -> Pipeline:
    """Reads the configs, and checks the weights' names and shapes against them."""
    if not (folder / "unet").is_dir():
        raise InputError(f"{folder} has no unet folder, so it is not in diffusers' layout")
    types = {"text_encoder": clip.Config, "unet": unet.Config, "vae": vae.Config}
    pipeline = Pipeline(
        **{
            part: _config(kind, folder / CONFIGS[part], FIXED[part])
            for part, kind in (types | {"scheduler": Schedule}).items()
        }
    )
    if pipeline.unet.cross_attention_dim != pipeline.text_encoder.hidden_size:
        raise InputError(f"in {folder}, cross_attention_dim is not the text encoder's hidden_size")
    for part in PARTS:
        _open(folder, part, pipeline)
    return pipeline


def read_weights(
    folder: pathlib.Path, pipeline: Pipeline, dtype: jax.typing.DTypeLike = DTYPE
) -> Weights:
    weights: dict[str, dict[str, jax.Array]] = {part: {} for part in PARTS}
    for part in PARTS:
        checkpoint, names = _open(folder, part, pipeline)
        for name, spec in pipeline.shapes[part].items():
            values = checkpoint.read(names[name], stored_shape(spec.shape)).astype(dtype)
            values = values.transpose(2, 3, 1, 0) if _is_3x3(spec.shape) else values
            weights[part][name] = jax.device_put(values)
    return weights


def random_weights(pipeline: Pipeline, seed: int) -> Weights:
    """Returns random weights, scaled to keep the activations near 1.

    They are cut from one repeating pool of NumPy's draws, so nothing has to be compiled.
    """
    rng = np.random.default_rng(seed)
    draws = rng.standard_normal(DRAWS, np.float32)

    @functools.cache
    def pool(shape: tuple[int, ...], mean: bool) -> np.ndarray:
        spread = 0.1 if len(shape) == 1 else math.prod(stored_shape(shape)[1:]) ** -0.5
        return np.resize((mean + spread * draws).astype(DTYPE), math.prod(shape) + DRAWS)

    def make(name: str, shape: tuple[int, ...]) -> jax.Array:
        values = pool(shape, len(shape) == 1 and name.endswith("weight"))[rng.integers(DRAWS) :]
        return jax.device_put(values[: math.prod(shape)].reshape(shape))

    return {
        part: {name: make(name, spec.shape) for name, spec in specs.items()}
        for part, specs in pipeline.shapes.items()
    }


def stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape in which diffusers stores a parameter of this shape."""
    return (shape[3], shape[2], 3, 3) if _is_3x3(shape) else shape


def _is_3x3(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[:2] == (3, 3)


def _open(folder: pathlib.Path, part: str, pipeline: Pipeline) -> tuple[Checkpoint, dict[str, str]]:
    """Opens and checks a part's checkpoint. Also returns each parameter's name in it."""
    stem = STEMS[part]
    has_fp16 = (folder / part / f"{stem}.fp16.safetensors").exists()
    checkpoint = Checkpoint(folder / part, f"{stem}.fp16" if has_fp16 else stem)
    names = {}
    for name, spec in pipeline.shapes[part].items():
        older = re.sub(r"to_(q|k|v|out\.0)", lambda found: OLD_VAE_NAMES[found[0]], name)
        spellings = (f"text_model.{name}", older)
        names[name] = next((other for other in spellings if other in checkpoint.shapes), name)
        checkpoint.check(names[name], stored_shape(spec.shape))
    # The VAE's encoder and CLIP's buffers go unused. A UNet with extra tensors is another model.
    if part == "unet" and (unused := sorted(checkpoint.shapes.keys() - names.values())):
        raise InputError(f"{folder / part} has {unused[0]}, which Stable Diffusion 1.x has not")
    return checkpoint, names


def _config(kind: Any, path: pathlib.Path, fixed: Mapping[str, Any]) -> Any:
    """Reads a config file into the dataclass `kind`, and checks the settings in `fixed`."""
    stored = read_json(path)
    settings = Settings(stored, str(path))
    for name, value in fixed.items():
        settings.one_of(name, value)

    def read(field: dataclasses.Field[Any]) -> Any:
        name = field.name
        default = REQUIRED if field.default is dataclasses.MISSING else field.default
        if field.type is bool:
            return settings.one_of(name, default, not default)
        if field.type is float:
            return settings.number(name, default)
        if field.type is int:
            return settings.size(name, default, LIMITS.get(name, MAX_SIZE))
        if type(sizes := stored.get(name)) is not list or not 0 < len(sizes) <= MAX_LEVELS:
            raise settings.error(name, sizes, f"must be a list of 1 to {MAX_LEVELS} sizes")
        return tuple(Settings({name: size}, str(path)).size(name) for size in sizes)

    values = {field.name: read(field) for field in dataclasses.fields(kind)}
    try:
        return kind(**values)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
