"""What a kernel's Python source says and its PTX does not: its buffers, and who wrote each line.

`compat.py` fills these in while JAX lowers the kernel. Only reports read them.
"""

import dataclasses
import linecache
import re
from typing import NamedTuple


class Buffer(NamedTuple):
    """An allocation in shared or tensor memory, or an array of mbarriers."""

    space: str  # "shared" or "tensor".
    start: int  # In bytes of shared memory, or in columns of tensor memory.
    size: int
    name: str  # The kernel's own name for it. A pipeline's buffers have none.
    role: str  # For a pipeline's buffer, such as "input 0 of `emit_pipeline`".
    type: str  # Such as "float32[2,64,64]". It is empty for mbarriers.
    slots: int  # The length of its leading axis, or 0 if an address does not tell the index.


class JaxLine(NamedTuple):
    """A line in one of JAX's helpers, such as `emit_pipeline`, or in a kernel that JAX ships."""

    function: str
    site: str


class Origin(NamedTuple):
    """The Pallas operation that some instructions came from."""

    primitive: str = ""
    column: int | None = None  # Where its expression starts, if that is in the user's line.
    in_jax: JaxLine | None = None  # Set if the user's line only calls code of JAX's that has it.
    buffers: tuple[Buffer, ...] = ()  # Those that are in scope.


@dataclasses.dataclass(eq=False)
class Source:
    """The origins and the buffers of one kernel. A plain Mosaic or Triton kernel has none."""

    origins: dict[int, Origin] = dataclasses.field(default_factory=dict)  # By a `.loc`'s column.
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    by_triton: bool = False
    ptx: str = ""  # What it was compiled to.


class Site(str):
    """The user's file and line, as "file:line", with what else is known about an instruction there.

    It compares and hashes as that text, so counters and waivers go by the user's line alone.
    """

    source: Source
    origin: Origin

    def __new__(cls, text: str, source: Source, column: int = 0) -> "Site":
        site = super().__new__(cls, text)
        site.source, site.origin = source, source.origins.get(column, Origin())
        return site

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Makes a stored or copied site plain text."""
        return str, (str(self),)


def origin_of(site: str) -> Origin:
    return site.origin if isinstance(site, Site) else Origin()


def source_of(site: str) -> Source:
    return site.source if isinstance(site, Site) else Source()


def line_at(site: str) -> str:
    """Returns the text of a site's line, or nothing if it cannot be read."""
    file, _, line = site.rpartition(":")
    return linecache.getline(file, int(line)) if line.isdigit() else ""


def ref_named_at(site: str) -> str:
    """Returns `x` if the operation at a site is written as `x[...]` or `x[...] = y`."""
    origin = origin_of(site)
    if origin.primitive not in ("get", "swap") or origin.in_jax or origin.column is None:
        return ""
    expression = line_at(site).encode()[origin.column :].decode(errors="replace")
    name = re.match(r"(\w+)(\.at\[[^][]*\])*\[[^][]*\](?![.[])", expression)
    return name[1] if name else ""


def buffers_at(site: str, space: str, position: int) -> list[Buffer]:
    """Returns the buffers that an instruction may mean by a position.

    Scopes that follow each other reuse memory, so there are several if the scope is unknown.
    """
    for buffers in (origin_of(site).buffers, source_of(site).buffers):
        found = [x for x in buffers if x.space == space and 0 <= position - x.start < x.size]
        if found or origin_of(site).primitive:
            break
    return found
