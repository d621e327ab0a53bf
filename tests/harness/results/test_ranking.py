"""Configs that are ranked by prediction."""

from pallas_bench.report import config_sweep
from pallas_bench.results import ranking, store
from pallas_bench.results.rows import Row


def config(stages, ms, said=None, **fields):
    times = {"time_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms}
    prediction = times | {"limit": "HBM", "by": "simulator"} | (said or {})
    chosen = {
        "config": {"stages": stages},
        "overrides": {"stages": stages},
        "config_type": "Config",
    }
    names = {"suite": "s", "case": "c", "impl": f"pallas[stages={stages}]", "kind": "pallas"}
    return Row(**names, **chosen, **{"status": "compiled"} | fields, prediction=prediction)


def test_only_configs_that_work_and_were_predicted_alike_are_ranked():
    slow, fast = config(1, 3.0), config(2, 2.0, code={"spill_bytes": 16})
    by_model = config(3, 1.0, {"by": "model"}, status="skipped")
    unusable = [
        config(4, 0.1, {"refused": "a new instruction"}),
        config(5, 0.1, status="wrong"),
        config(6, 0.1, code={"spill_bytes": 4096}),
        config(7, 0.1, code={"serialized": True}),
        config(8, 0.1, pending=["compile"]),
    ]
    assert ranking.by_prediction([slow, by_model, fast, *unusable]) == [fast, slow]
    assert ranking.by_prediction([by_model, *unusable]) == [by_model]


def test_the_best_config_is_labelled_as_predicted_and_its_close_rivals_are_named():
    rows = [config(1, 2.0), config(3, 1.1), config(4, 1.0)]
    text = config_sweep.winners_as_python(store.Run({}, rows))
    assert "not measured; best by prediction" in text and "too close to call" in text
    assert "stages=3" in text and "stages=1" not in text
    names = {"Config": dict}
    exec(text, names)
    assert names["config"] == {"stages": 4}
