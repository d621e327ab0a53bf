import csv
import importlib.util
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_bench.errors import Unavailable
from pallas_bench.options import Options
from pallas_bench.results.rows import Row
from pallas_bench.suites.onnx import suite
from pallas_bench.suites.onnx.files import files as onnx_files
from pallas_models.io.errors import InputError
from support import bench

onnx = pytest.importorskip("onnx")
backends = pytest.importorskip("pallas_models.onnx.backends")
files = pytest.importorskip("pallas_models.onnx.files")
node = onnx.helper.make_node
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def model(nodes, inputs, opset=13, **weights):
    """Its nodes have no names, and its output is "y"."""
    info = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [info(name, *kind) for name, kind in inputs.items()],
        [info("y", FLOAT, None)],
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def convolutional(opset=13):
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("GlobalAveragePool", ["b"], ["y"]),
    ]
    return model(nodes, {"x": (FLOAT, ["batch", 3, 8, 8])}, opset, w=normal(4, 3, 3, 3))


def textual():
    """At opset 11, with a computed shape, a cast from int64 and a slice to the end."""
    nodes = [
        node("Gather", ["table", "ids"], ["a"]),
        node("Erf", ["a"], ["b"]),
        node("Cast", ["attention_mask"], ["mask"], to=FLOAT),
        node("Shape", ["ids"], ["shape"]),
        node("Concat", ["shape", "one"], ["column"], axis=0),
        node("Reshape", ["mask", "column"], ["c"]),
        node("Mul", ["b", "c"], ["d"]),
        node("Slice", ["d", "one", "end", "one"], ["y"]),
    ]
    inputs = dict.fromkeys(["ids", "attention_mask"], (INT64, ["batch", "length"]))
    return model(nodes, inputs, 11, table=normal(50, 4), one=[1], end=[2**63 - 1])


def save(graph, path, **how):
    onnx.save(graph, path, **how)
    return path


@pytest.mark.slow
def test_each_back_end_gets_a_row_and_a_missing_operator_costs_only_its_own(tmp_path):
    one_input = {"x": (FLOAT, [3, 4])}
    graphs = {
        "conv": convolutional(),
        "text": textual(),
        "hardmax": model([node("Hardmax", ["x"], ["y"])], one_input),
        "unknown": model([node("Nonesuch", ["x"], ["y"])], one_input),
    }
    paths = [str(save(graph, tmp_path / f"{name}.onnx")) for name, graph in graphs.items()]
    run = bench(tmp_path / "runs", "--suite=onnx", f"--onnx_models={','.join(paths)}")
    assert run.status == 0, run.stdout + run.stderr
    impls = "xla", "unjitted", "onnxruntime_cpu"
    for row in (run.row(case, impl) for case in ("conv", "text") for impl in impls):
        assert row["status"] == "ok", row["message"]
        assert row["rel_error"] < 1e-5
        assert row["speedup"]
    assert run.row("hardmax", "xla")["message"] == "jaxonnxruntime has no Hardmax"
    assert run.row("hardmax", "onnxruntime_cpu")["status"] == "ok"
    for row in (run.row("unknown", impl) for impl in impls):
        assert row["status"] == "unsupported"
        assert "Nonesuch" in row["message"]
    table = list(csv.DictReader((run.folder / "onnx_inference_speed.csv").read_text().splitlines()))
    assert [line["model"] for line in table] == paths
    assert float(table[0]["xla_ms"]) == run.row("conv", "xla")["time_ms"]
    assert [bool(table[2][f"{impl}_ms"]) for impl in impls] == [False, False, True]


@pytest.mark.parametrize("opset", [9, 13, 17, 21])
def test_old_and_new_opsets_convert(opset):
    graph, feed = convolutional(opset), {"x": normal(1, 3, 8, 8)}
    want = backends.in_onnx_runtime(graph, backends.CPU, 1)(feed)
    np.testing.assert_allclose(backends.in_jax(graph, feed)(feed["x"]), want, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_never_falls_back_to_the_cpu():
    with pytest.raises(backends.CannotRun):
        backends.in_onnx_runtime(convolutional(), "VitisAIExecutionProvider", 1)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        (["n", "c", "h", "w"], (1, 3, 224, 224)),
        ([None, "h", "w", 3], (1, 224, 224, 3)),
        ([4, -1, 7], (4, 128, 7)),
        ([], ()),
    ],
)
def test_open_sizes_are_filled(tmp_path, declared, shape):
    graph = model([node("Relu", ["x"], ["y"])], {"x": (FLOAT, declared)})
    (one,) = files.read_inputs(save(graph, tmp_path / "m.onnx"))
    assert one.draw(np.random.default_rng(0)).shape == shape


def test_ids_span_their_table_and_masks_hide_nothing(tmp_path):
    found = files.read_inputs(save(textual(), tmp_path / "m.onnx"))
    ids, mask = (one.draw(np.random.default_rng(0)) for one in found)
    assert 25 < ids.max() < 50
    assert mask.all()


def test_weights_beside_the_graph_are_read_even_through_a_link(tmp_path):
    how = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = save(convolutional(), tmp_path / "model.onnx", **how)
    (tmp_path / "weights").symlink_to((tmp_path / "weights").rename(tmp_path / "blob"))
    assert files.find(str(tmp_path)) == path
    (weights,) = files.load(path).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights), normal(4, 3, 3, 3))
    (tmp_path / "blob").write_bytes(b"short")
    with pytest.raises(InputError, match="missing or truncated"):
        files.read_inputs(path)


@settings(max_examples=50)
@given(st.data())
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, data):
    whole = textual().SerializeToString()
    path = tmp_path_factory.getbasetemp() / "cut.onnx"
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(InputError, match="truncated, damaged or no ONNX model"):
        files.read_inputs(path)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ((onnx.TensorProto.STRING, [1]), "floats, integers or bools"),
        ((FLOAT, None), "known rank"),
        ((FLOAT, [2**20, 2**20]), "more than the limit"),
    ],
)
def test_inputs_that_cannot_be_made_up_are_refused(tmp_path, kind, message):
    path = save(model([node("Identity", ["x"], ["y"])], {"x": kind}), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        files.read_inputs(path)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    for name in ("typo.onnx", "mine/typo.onnx", "mine/deeper/typo.onnx", f"{tmp_path}/typo.onnx"):
        with pytest.raises(InputError, match="there is no file"):
            files.find(name)
    with pytest.raises(InputError, match=r"has no onnx/model\.onnx or model\.onnx"):
        files.find("mine")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match=r"pip install .*\[onnx\]"):
        suite.cases(Options())


def test_the_csv_keeps_a_model_name_as_text():
    row = Row(suite="onnx", case="a", impl="xla", time_ms=2.0, extra={"model": '=1,"2"'})
    lines = list(csv.reader(io.StringIO(onnx_files([row])["onnx_inference_speed.csv"])))
    assert lines == [["model", "shape", "xla_ms"], ['\'=1,"2"', "", "2.0"]]
    assert onnx_files([Row(suite="onnx", case="onnx", impl="xla")]) == {}
