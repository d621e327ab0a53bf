"""Copies a module's device functions into its kernel, so that a warp needs no call stack.

LLVM inlines nearly everything. What it leaves are the slow paths of NVIDIA's maths library, such as
those of `sin` and `pow` in float64.

ISA: 9.7.12.5 "call", 11.2.2 ".func", 5.1.6.4 "Device Function Parameters".
"""

import re

_DEFINITION = re.compile(
    r"^(?:\.\w+ )*\.func\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)\s*\{(.*?)^\}", re.M | re.DOTALL
)
_CALL = re.compile(r"^\s*call(?:\.uni)?\s+(?:\((\w+)\),\s*)?([\w$]+),\s*\(([^)]*)\);", re.M)
_PARAMETER_NAME = re.compile(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)")
_NOT_CODE = re.compile(r"//[^\n]*|\.loc\s[^\n]*")


def inlined(text: str) -> str:
    """Replaces each call in the kernel by the function's body, and keeps the numbers of its lines.

    A call inside such a body is left, for the rule of `call` to run or refuse.
    """
    functions = {definition[2]: definition for definition in _DEFINITION.finditer(text)}
    if not functions:
        return text

    def body_for(call: re.Match[str]) -> str:
        if not (definition := functions.get(call[2])):
            return call[0]
        result, _, parameters, body = definition.groups("")
        formal = [*_PARAMETER_NAME.findall(result), *_PARAMETER_NAME.findall(parameters)]
        actual = re.findall(r"\w+", f"{call[1] or ''} {call[3]}")
        names = dict(zip(formal, actual, strict=True))
        body = re.sub(r"(?<=\[)[\w$]+", lambda name: names.get(name[0], name[0]), body)
        body = re.sub(r"\bret(\.uni)?;", "bra $returned;", _NOT_CODE.sub("", body))
        return "{ " + " ".join(body.split()) + " $returned: }" + "\n" * call[0].count("\n")

    return _split_structs(_CALL.sub(body_for, text))


def _split_structs(text: str) -> str:
    """Makes each field of a struct that a call passes into a parameter, named by its offset."""

    def declare(struct: re.Match[str]) -> str:
        names = [struct[1], *(f"{struct[1]}_at_{offset}" for offset in range(1, int(struct[2])))]
        return " ".join(f".param .b64 {name};" for name in names)

    text = re.sub(r"\.param\s+\.align \d+\s+\.b8\s+((?:param|retval)\d+)\[(\d+)\];", declare, text)
    return re.sub(r"\[((?:param|retval)\d+)\+([1-9]\d*)\]", r"[\1_at_\2]", text)
