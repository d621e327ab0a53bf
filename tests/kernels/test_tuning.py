import concurrent.futures
import dataclasses
import json
import pathlib
import subprocess
import sys
import types

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import hardware, tuning
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import ROOT, spec

TUNABLE = MATMUL.tunable(Problem(m=1024, n=1024, k=1024, dtype="bfloat16", out_dtype="bfloat16"))
TUNED = TUNABLE.complete(H100, {"stages": 3, "tile_m": 256, "panel": 3})
ENTRY = tuning.entry_for(TUNABLE, H100, TUNED, 0.01)


@pytest.fixture
def path(tmp_path):
    with pk.tuning_cache(tmp_path / "cache.json"):
        yield tmp_path / "cache.json"


def test_the_order_is_given_then_cache_then_table_then_heuristic(path, monkeypatch):
    assert tuning.choose(TUNABLE, H100, {})[1] == "heuristic"
    monkeypatch.setattr(tuning, "TABLE", path.with_name("table.json"))
    tuning.store_entry(tuning.TABLE, dataclasses.replace(ENTRY, jax="0.1", source="older"))
    assert tuning.choose(TUNABLE, H100, {}) == (TUNED, "table")
    tuning.store_entry(path, ENTRY)
    assert tuning.choose(TUNABLE, H100, {}) == (TUNED, "cache")
    assert tuning.choose(TUNABLE, H100, {"stages": 2})[1] == "given"
    assert tuning.choose(TUNABLE, hardware.CARDS["h200"], {})[1] == "heuristic"


def test_matmul_reads_the_cache_by_itself(path):
    tuning.store_entry(path, ENTRY)

    def traced(**keywords):
        with pk.target("h100"):
            return str(jax.make_jaxpr(lambda a: pk.matmul(a, a, **keywords))(spec((1024, 1024))))

    with pk.tuning_cache("off"):
        default, given = traced(), traced(config=pk.MatmulConfig(**ENTRY.config))
    assert traced() == given != default


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"jax": "0.1.0"}, "stale"),
        ({"source": "0"}, "stale"),
        ({"config": {"stages": 99}}, "bad config"),
        ({"config": {"colour": 1}}, "no field 'colour'"),
    ],
)
def test_an_unusable_entry_warns_and_falls_back(path, change, words):
    tuning.store_entry(path, dataclasses.replace(ENTRY, **change))
    with pytest.warns(tuning.TuningWarning, match=words):
        assert tuning.choose(TUNABLE, H100, {})[1] == "heuristic"


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1, "entries": [{"card": 1}]}', "\0\1"])
def test_a_damaged_cache_warns_and_is_kept_when_replaced(path, text):
    path.write_text(text)
    with pytest.warns(tuning.TuningWarning, match="damaged"):
        assert tuning.choose(TUNABLE, H100, {})[1] == "heuristic"
    assert tuning.store_entry(path, ENTRY).read_text() == text
    assert tuning.read_cache(path) == (ENTRY,)


def test_a_cache_from_a_later_release_is_left_alone(path):
    path.write_text('{"format": 2}')
    with pytest.raises(tuning.NewerCacheError):
        tuning.store_entry(path, ENTRY)
    assert path.read_text() == '{"format": 2}'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cache_saved_by_an_editor_reads_the_same(path, encoding):
    tuning.store_entry(path, ENTRY)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert tuning.read_cache(path) == (ENTRY,)


@pytest.mark.slow
def test_concurrent_writers_lose_nothing(path):
    script = (
        "import pathlib, sys; from pallas_kernels import tuning\n"
        "print(flush=True); input()\n"
        "for i in range(40): tuning.store_entry(pathlib.Path(sys.argv[1]), tuning.Entry("
        "card='c', kernel=sys.argv[2], problem=str(i), config={}, jax='', source=''))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, path, k], **pipes) for k in "abc"]
    for writer in writers:
        writer.stdout.readline()
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        threads.map(lambda writer: writer.communicate(b"\n"), writers)
    assert len(tuning.read_cache(path)) == 120


def test_a_format_1_cache_stays_readable():
    (entry,) = tuning.read_cache(ROOT / "tests/formats/tuning_cache_1.json")
    assert entry.problem == TUNABLE.problem
    config = TUNABLE.complete(H100, entry.config)
    assert config == pk.MatmulConfig(**entry.config, cluster_k=False)
    assert (config.stages, config.tile_m, config.tile_n, config.panel) == (3, 256, 64, 3)


def test_the_shipped_table_is_valid_and_names_only_real_cards():
    assert json.loads(tuning.TABLE.read_text())["format"] == tuning.FORMAT
    assert {entry.card for entry in tuning.read_cache(tuning.TABLE)} <= set(hardware.CARDS)


@pytest.mark.parametrize(
    ("kind", "capability", "sms", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", 132, "h100"),
        ("NVIDIA H100 PCIe", "9.0", 114, "h100-pcie"),
        ("NVIDIA H200", "9.0", 132, "h200"),
        ("NVIDIA H100 80GB HBM3", "9.0", 60, "nvidia-h100-80gb-hbm3-60sm"),
        ("NVIDIA A100-SXM4-80GB", "8.0", 108, "a100"),
        ("NVIDIA L4", "8.9", 58, "l4"),
        ("NVIDIA A40", "8.6", 84, "nvidia-a40-84sm"),
        ("Tesla T4", "7.5", 40, None),
        ("AMD Instinct MI300X", "gfx942", 304, None),
    ],
)
def test_cards_are_recognised(kind, capability, sms, name):
    card = hardware.card_of(
        types.SimpleNamespace(
            platform="gpu", device_kind=kind, compute_capability=capability, core_count=sms
        )
    )
    assert (card and (card.name, card.sms)) == (name and (name, sms))


def test_a_file_with_no_end_is_refused():
    with pytest.raises(tuning.CacheError, match="limit of 64 MiB"):
        tuning.read_cache(pathlib.Path("/dev/zero"))
