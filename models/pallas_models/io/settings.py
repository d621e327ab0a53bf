"""Reads a Hugging Face config so that no option goes unnoticed."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from pallas_models.io.errors import InputError

REQUIRED: Any = object()
MAX_SIZE = 2**24
MAX_LAYERS = 256
# These describe the file, training, other heads or `generate`, and leave the logits as they are.
INERT = re.compile(
    r"_.*|.*_version|.*_token_id|.*(dropout|pdrop)|summary_.*|(torch_)?dtype|architectures"
    r"|initializer_range|use_cache|task_specific_params|transformers\.js_config|is_llama_config"
    r"|gradient_checkpointing|pretraining_tp|id2label|label2id|n_ctx|max_sequence_length"
    r"|max_length|do_sample|temperature|top_[kp]|output_(past|attentions|hidden_states)"
    r"|return_dict|reorder_and_upcast_attn|n_special|predict_special_tokens|unsloth_fixed"
    r"|model_max_length|num_beams|repetition_penalty|attn_implementation|name_or_path"
)


class Settings:
    """A config's values. Reading one removes it, so that unknown options can be refused."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self._unread, self.where = dict(values), where

    def __bool__(self) -> bool:
        """Says whether any value is still unread."""
        return bool(self._unread)

    def __contains__(self, name: str) -> bool:
        """Returns whether a key is still unread, and is not null."""
        return self._unread.get(name) is not None

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Gives values to keys that are left out. A key that is null stays null."""
        self._unread = dict(defaults) | self._unread

    def skip(self, *names: str) -> None:
        """Accepts any value for these keys."""
        for name in names:
            self._unread.pop(name, None)

    def size(
        self, name: str, default: Any = REQUIRED, maximum: int = MAX_SIZE, minimum: int = 1
    ) -> int:
        value = _whole(self._take(name, default))
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.error(name, value, f"must be a whole number from {minimum} to {maximum:,}")
        return value

    def optional_size(self, name: str) -> int | None:
        return None if self._unread.get(name) is None else self.size(name)

    def number(self, name: str, default: Any = REQUIRED) -> float:
        value = self._take(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(name, value, "must be a positive number")
        return float(value)

    def one_of(self, name: str, *choices: Any, default: Any = None) -> Any:
        """Reads a value that must be among `choices`. Without `default`, the first is that."""
        value = self._take(name, choices[0] if default is None else default)
        if (value := value.strip().lower() if isinstance(value, str) else value) not in choices:
            known = " or ".join(map(json.dumps, choices))
            raise self.error(name, value, f"is not implemented; only {known} is")
        return value

    def list_of(self, name: str, length: int, *choices: Any) -> list[Any] | None:
        """Reads a list of `length` values among `choices`, and returns None if it is missing."""
        if (values := self._take(name, None)) is None:
            return None
        if not isinstance(values, list) or len(values) != length:
            raise self.error(name, values, f"must be a list of {length}")
        return [Settings({name: value}, self.where).one_of(name, *choices) for value in values]

    def text_of(self, name: str) -> str:
        """Reads any value as JSON text, which is empty if the value is missing."""
        return "" if (value := self._take(name, None)) is None else json.dumps(value)

    def token(self, name: str, vocabulary: int) -> int | None:
        """Reads a token's id, and returns None if it is missing or outside the vocabulary."""
        value = _whole(self._take(name, None))
        return value if type(value) is int and 0 <= value < vocabulary else None

    def section(self, name: str) -> "Settings":
        if not isinstance(value := self._take(name, {}), dict):
            raise self.error(name, value, "must be an object")
        return Settings(value, f"{self.where}, in {name}")

    def refuse_the_rest(self, also_inert: re.Pattern[str] = INERT) -> None:
        """Raises `InputError` for any unread option that might change the model's output."""
        for name, value in self._unread.items():
            if value is not None and not (INERT.fullmatch(name) or also_inert.fullmatch(name)):
                hint = "is not implemented; remove it if it leaves the logits as they are"
                raise self.error(name, value, hint)

    def error(self, name: str, value: object, problem: str) -> InputError:
        return self.complaint(f"{name}={json.dumps(value)[:80]} {problem}")

    def complaint(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def _take(self, name: str, default: Any) -> Any:
        value = self._unread.pop(name, None)
        if value is None and default is REQUIRED:
            raise self.complaint(f"{name} is missing")
        return default if value is None else value


def _whole(value: object) -> object:
    """Turns a float such as 768.0 into an int, since some tools write every number so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
