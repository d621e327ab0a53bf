"""The legend under a table's `config` column, which explains the short labels of configs."""

import dataclasses
from collections.abc import Sequence

from pallas_bench.results import Row


@dataclasses.dataclass(frozen=True)
class Term:
    """One part of a config's label, and the config field that puts it there.

    Attributes:
      meaning: The legend's text: the part as the label spells it, and then what it means.
      field: The label has this part only if the config sets this field.
      only: If given, the field must also have one of these values.
      unless: The values for which the label leaves the part out.
    """

    meaning: str
    field: str
    only: tuple[object, ...] = ()
    unless: tuple[object, ...] = (False,)

    def is_shown_in(self, row: Row) -> bool:
        value = (row.config or {}).get(self.field)
        if value is None or value in self.unless:
            return False
        return not self.only or value in self.only


SM80 = Term("sm80 the mma.sync kernel", "kernel", only=("sm80",))
TILE = "tile m x n x k"
STAGES = "s stages"
PINGPONG = Term("pp ping-pong", "pingpong")
MATMUL_TERMS = (
    SM80,
    Term("sm100 the tcgen05 kernel", "kernel", only=("sm100",)),
    Term(TILE, "tile_m"),
    Term(STAGES, "stages"),
    Term("w warps along m x n", "warps_m"),
    Term("a third count is warps along k", "warps_k", unless=(1,)),
    Term("tma loads by TMA", "tma"),
    PINGPONG,
    Term("k/ split-K", "split_k", unless=(1,)),
    Term("ck added in a cluster", "cluster_k"),
    Term("mc- multicast", "multicast", unless=(False, "none")),
)
# The terms for each `Row.config_type`.
TERMS = {
    "MatmulConfig": MATMUL_TERMS,
    "ConvConfig": MATMUL_TERMS,
    "PeerConfig": MATMUL_TERMS,
    "GroupedPeerConfig": (Term(TILE, "block_m"), Term(STAGES, "max_concurrent_steps")),
    "RowConfig": (
        Term("threads that share a row x the columns that they hold in registers", "threads"),
        Term("res the row stays in shared memory", "resident"),
        Term("cluster blocks that share a row or their column sums", "cluster", unless=(1,)),
    ),
    "AttentionConfig": (
        SM80,
        Term("tile queries x keys", "tile_q"),
        Term(STAGES, "stages"),
        PINGPONG,
        Term("mc multicast", "multicast"),
        Term("kv/ parts of the keys", "splits", unless=(1,)),
        Term("fb fused backward", "fused_backward"),
    ),
}


def config_legend(rows: Sequence[Row]) -> str:
    """Returns a sentence that explains only the terms which these rows' labels use."""
    meanings = dict.fromkeys(
        term.meaning
        for config_type, terms in TERMS.items()
        for term in terms
        if any(row.config_type == config_type and term.is_shown_in(row) for row in rows)
    )
    return ", ".join(meanings) + "." if meanings else ""
