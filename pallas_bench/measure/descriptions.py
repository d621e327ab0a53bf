"""Stores what an `Impl` says about its output, in forms that JSON can hold."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from pallas_bench.results.rows import Row


def fill(row: Row, description: Mapping[str, Any]) -> None:
    for name, value in description.items():
        if name == "image":
            png = io.BytesIO()
            Image.fromarray(np.asarray(value)).save(png, "PNG")
            row.image = base64.b64encode(png.getvalue()).decode()
        elif name == "curves":
            row.curves = {key: np.asarray(steps, float).tolist() for key, steps in value.items()}
        else:
            row.extra[name] = value.tolist() if hasattr(value, "tolist") else value
