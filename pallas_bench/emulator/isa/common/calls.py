"""Calls of the two system functions behind `pl.debug_print` and `pl.debug_check`."""

import re

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import spaces
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules
from pallas_bench.emulator.program import Compute, Effect, Lanes
from pallas_bench.emulator.warp import Warp

RULES = Rules()
_CONVERSION = re.compile(r"(%[-+ #0]*\d*(?:\.\d+)?)(l*)([diuxXfeEgG%])")


@RULES.of("st.param", "st.param::func", "ld.param", "ld.param::func")
def _pass_argument(op: Decoder) -> Compute | None:
    """Moves a value to or from a call's parameter, which the parser declares as a register.

    ISA: 5.1.6.4 "Device Function Parameters".
    """
    target, source = (re.sub(r"^\[|(\+0)?\]$", "", operand) for operand in op.operands)
    parameter = target if op.mnemonic == "st" else source
    if not any(parameter in scope.parameters for scope in op.instruction.scope.outwards()):
        return None
    kind = op.need(*TYPES)
    write, read = op.writer(target, kind), op.reader(source, kind)
    return Compute(lambda registers: write(registers, read(registers)))


@RULES.of("call")
def _call(op: Decoder) -> Effect:
    """Calls `vprintf` or `__assertfail`. Others have been inlined, or are refused.

    Those two are CUDA's system calls, which the ISA does not define.

    ISA: 9.7.12.5 "call".
    """
    op.skip("uni")
    names = re.findall(r"[\w$]+", ",".join(op.operands))
    function, *arguments = names[1:] if op.operands[0].startswith("(") else names
    if function not in ("vprintf", "__assertfail"):
        raise op.refusal(f"the function `{function}` in ")
    read_text, read_values = (op.reader(name, "b64") for name in arguments[:2])

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            data = _bytes_from(warp, lane, int(read_text(warp.registers)[lane]))
            text = data.partition(b"\0")[0].decode(errors="replace")
            if function == "__assertfail":
                raise Hazard("launch", f"an assertion fails, which aborts the launch: {text}")
            values = int(read_values(warp.registers)[lane])
            warp.grid.print(_formatted(text, _bytes_from(warp, lane, values) if values else b""))

    return Effect(run)


def _bytes_from(warp: Warp, lane: int, address: int) -> bytes:
    """Returns the bytes from a generic address to the end of the memory that holds it."""
    memory, base = spaces.memory_at(warp, "generic", address)
    stack = lane * warp.grid.local_bytes if memory is warp.local else 0
    return memory.data[stack + address - base :].tobytes()


def _formatted(text: str, values: bytes) -> str:
    """Formats as C's `printf` does. Each value is aligned to its size, and floats are doubles."""
    offset = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal offset
        flags, long, letter = match.groups()
        if letter == "%":
            return "%"
        kind = "i" if letter in "di" else "u" if letter in "uxX" else "f"
        size = 8 if long or kind == "f" else 4
        offset += -offset % size + size
        return (flags + letter) % np.frombuffer(values, f"{kind}{size}", 1, offset - size)[0]

    return _CONVERSION.sub(convert, text)
