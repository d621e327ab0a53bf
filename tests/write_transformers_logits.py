"""Writes fixtures/llama_variants.json. It needs torch and transformers, which the tests do not.

Transformers loads each small checkpoint and saves it again. The fixture keeps the config that it
saved, and some of its logits. The checkpoints stay in the folder that the one argument names.
"""

import json
import pathlib
import sys

import torch
import transformers

from small_checkpoints import TOKENS, VARIANTS, write_variant


def main(folder):
    lines = [f'"transformers": "{transformers.__version__}"']
    for name in VARIANTS:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            write_variant(folder / f"{name}_seeded", name), output_loading_info=True
        )
        assert not any(report.values()), report
        model.save_pretrained(folder / name)
        with torch.no_grad():
            logits = model(torch.tensor(TOKENS).long()).logits[0]
        entry = {
            "config": json.loads((folder / name / "config.json").read_text("utf-8")),
            "logits": logits[-2:, :16].double().round(decimals=5).tolist(),
        }
        lines.append(f'"{name}": {json.dumps(entry)}')
    fixture = pathlib.Path(__file__).parent / "fixtures/llama_variants.json"
    fixture.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
