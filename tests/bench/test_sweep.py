import itertools
import json

import pytest
import torch

from perfkit import PerfkitError
from perfkit.bench import variants
from perfkit.bench.case_runner import CaseRunner
from perfkit.bench.layers import LAYERS, builder_of
from perfkit.bench.turns import orders
from perfkit.formats.bench_config import Settings, SweepConfig
from tests.bench.support import HERE, report_of, sweep_of

COSTLY = {"costly": {"layer": f"{HERE}:Costly", "input_shape": [1]}}
SMALL = {"linear": {"in_features": 4, "out_features": 4}}
SEQUENCES = {"mha": "DPMultiheadAttention", "rnn": "DPRNN", "gru": "DPGRU", "lstm": "DPLSTM"}


def built(layer, variant="control", batch_size=3, **options):
    torch.manual_seed(0)
    return variants.variant_named(variant, "test")(builder_of(layer, options, "test")(batch_size))


def output_of(work):
    output = work.module(*work.inputs)
    return output[0] if isinstance(output, tuple) else output


def statuses(report):
    return {row.case.variant: row.case.status for row in report.rows}


def test_a_sweep_is_layers_by_batch_sizes_by_variants():
    report = report_of(layers=list(LAYERS), batch_sizes=[1, 2], variants=["bf16_true"], runs=1, warmup=0)
    cases = report.results.cases
    wanted = itertools.product(LAYERS, [1, 2], ["control", "bf16_true"])
    assert [(case.layer, case.batch_size, case.variant) for case in cases] == list(wanted)
    assert [case.result.module for case in cases[::4]] == [
        *("Linear", "Conv2d", "LayerNorm", "InstanceNorm1d", "GroupNorm", "Embedding"),
        *("MultiheadAttention", "RNN", "GRU", "LSTM"),
    ]
    # Half, and a workspace on processors that multiply bfloat16 themselves.
    assert 0.49 < report.groups["linear", 2]["bf16_true"].memory.value < 0.75


def test_layers_by_import_path():
    layers = {
        "class": {"layer": "torch.nn.Linear", "input_shape": [7, 3], "in_features": 3, "out_features": 1},
        "time first": {"layer": "torch.nn:Softmax", "input_shape": [7, 3], "batch_dim": 1, "dim": 0},
        "function": {"layer": f"{HERE}:with_own_inputs", "width": 5},
    }
    shapes = [case.result.input_shapes[0] for case in report_of(layers=layers, variants=[]).results.cases]
    assert shapes == [[[2, 7, 3]], [[7, 2, 3]], [[2, 5], [2, 5]]]


def test_inputs_get_gradients_on_request():
    wide = {"linear": {"in_features": 1000, "out_features": 1}}
    plain, full = (
        report_of(layers=wide, variants=[], input_grad=wanted).results.cases[0].result.peak_bytes
        for wanted in (False, True)
    )
    assert full - plain == pytest.approx(2 * 1000 * 4, abs=64)


def test_drift_hits_every_variant_alike(clock):
    clock.slowdown = 1.0
    named = {"again": "control", "twice": f"{HERE}:doubled"}
    control, again, twice = report_of(layers=COSTLY, variants=named, runs=20).rows
    assert control.case.result.wall.runs_ms[-1] > 2.5 * control.case.result.wall.runs_ms[0]
    assert again.time.value == pytest.approx(1, rel=0.01) and not again.time.differs
    assert twice.time.value == pytest.approx(2, rel=0.01) and twice.time.differs


def test_every_variant_has_the_same_mean_place_in_the_turns():
    rounds = list(itertools.islice(orders(list("abcd"), seed=1), 10))
    assert {sum(order.index(name) for order in rounds) for name in "abcd"} == {15}
    assert len(set(map(tuple, rounds))) > 2


def test_a_failure_is_a_marked_case_and_the_rest_go_on():
    named = {name: f"{HERE}:{name}" for name in ("broken", "greedy", "fails_later")}
    report = report_of(layers=SMALL, variants=named | {"no module": "builtins:id", "fine": "control"})
    assert list(statuses(report).values()) == ["ok", "failed", "out of memory", "failed", "failed", "ok"]
    assert report.rows[1].case.reason.startswith("ValueError: =SUM") and report.rows[-1].time.low


def test_without_its_control_a_variant_keeps_its_own_figures(capsys):
    report = report_of(layers=SMALL, variants={"control": f"{HERE}:broken", "plain": "control"})
    assert report.rows[1].time is None and report.rows[1].figures()["wall_median_ms"] > 0
    report.print()
    assert "failed" in capsys.readouterr().out and "plain: no ratio" in report.to_svg()


@pytest.mark.slow
def test_a_killed_worker_costs_only_its_own_case(warm_start):
    warm_start("torch")
    named = {"killed": f"{HERE}:killed", "fine": "control"}
    report = report_of(layers=SMALL, variants=named, workers=True)
    assert statuses(report) == {"control": "ok", "killed": "out of memory", "fine": "ok"}


@pytest.mark.slow
def test_ddp_splits_the_batch_and_outlives_a_failure_on_one_rank(warm_start):
    warm_start("torch")
    named = {"lopsided": f"{HERE}:fails_on_rank_one", "fake_quant": "fake_quant"}
    report = report_of(layers=["gru"], variants=named, batch_sizes=[5], ranks=2, workers=True)
    assert statuses(report) == {"control": "ok", "lopsided": "failed", "fake_quant": "ok"}
    assert "ZeroDivisionError" in report.rows[1].case.reason
    assert report.rows[0].case.result.input_shapes == [[[16, 3, 64]], [[16, 2, 64]]]


@pytest.mark.parametrize("layer", LAYERS)
def test_fake_quantisation_rounds_and_still_trains(layer):
    work = built(layer, "fake_quant")
    exact, rounded = output_of(built(layer)), output_of(work)
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.05
    rounded.sum().backward()
    assert all(weight.grad is not None for weight in work.module.parameters())


def test_bf16_is_autocast_or_a_cast():
    mixed, true = built("linear", "bf16"), built("linear", " BF16-true")
    assert output_of(mixed).dtype == output_of(true).dtype == torch.bfloat16
    assert [next(work.module.parameters()).dtype for work in (mixed, true)] == [torch.float32, torch.bfloat16]


@pytest.mark.slow
def test_the_compiled_variant_compiles_past_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1), torch.compiler.set_stance(force_backend="eager"):
        for size in (2, 3, 4):
            options = {"input_shape": [2], "in_features": 2, "out_features": 2}
            assert output_of(built(f"{HERE}:ZeroUnlessCompiled", "compiled", size, **options)).all()


@pytest.mark.parametrize(("layer", "twin"), SEQUENCES.items())
def test_opacus_layers_compute_the_same(layer, twin):
    pytest.importorskip("opacus")
    work = built(layer, "dp")
    assert type(work.module).__name__ == twin
    torch.testing.assert_close(output_of(work), output_of(built(layer)))


@pytest.mark.parametrize(
    ("layer", "variant"),
    [(layer, "grad_sample") for layer in LAYERS]
    + [("linear", "grad_sample_ew"), ("linear", "grad_sample_functorch")],
)
def test_opacus_makes_a_gradient_for_each_sample_and_frees_it(layer, variant):
    pytest.importorskip("opacus")
    work = built(layer, variant)
    work.loss_fn(work.module(*work.inputs)).backward()
    assert all(weight.grad_sample.shape == (3, *weight.shape) for weight in work.module.parameters())
    CaseRunner(variants.bf16(work), Settings(warmup=0, repeats=1)).warm_up()
    assert all(weight.grad_sample is None for weight in work.module.parameters())


def test_opacus_in_a_sweep():
    pytest.importorskip("opacus")
    report = report_of(layers=["linear"], batch_sizes=[8], variants=["dp", "grad_sample"])
    assert statuses(report) == {"control": "ok", "dp": "not applicable", "grad_sample": "ok"}
    assert report.rows[2].memory.value > 8 / 2


def test_without_opacus_it_is_left_out_or_asked_for(monkeypatch):
    monkeypatch.setattr(variants, "find_spec", lambda name: None)
    assert list(sweep_of().config.variants) == ["control", "fake_quant", "bf16"]
    with pytest.raises(PerfkitError, match="pip install opacus"):
        sweep_of(variants=["grad_sample"])


def test_a_config_in_the_layout_of_opacus_benchmarks():
    layers = {"layernorm": {"input_shape": [3, 5], "D": 2}, "rnn_base": {"seq_len": 7, "hidden_size": 9}}
    config = SweepConfig.from_data(layers, "config.json")
    assert list(config.layers) == ["layernorm", "rnn", "gru", "lstm"]
    norm, lstm = (built(name, **config.layers[name]) for name in ("layernorm", "lstm"))
    assert norm.module.normalized_shape == (3, 5) and (lstm.module.hidden_size, lstm.module.bias) == (
        9,
        False,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_and_type_it(tmp_path, encoding):
    typed = {
        "layers": {" Group Norm": {"num_groups": "4"}},
        "batch_sizes": ["2", 2],
        "variants": ["Control "],
    }
    (tmp_path / "c.json").write_text(json.dumps(typed, indent=1), encoding, newline="\r\n")
    config = SweepConfig.load("c.json")
    assert (config.batch_sizes, list(config.variants)) == ([2], ["control"])
    assert built("Group Norm", **config.layers["Group Norm"]).module.num_groups == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": ["linaer"]}, "'linaer' is not built in. Give one of 'linear'"),
        ({"layers": {"conv": {"kernel": 3}}}, "layers.'conv': kernel"),
        ({"layers": {"conv": {"input_shape": []}}}, "input_shape"),
        ({"layers": [{"layer": "conv"}]}, "only names"),
        ({"layers": []}, "layers"),
        ({"layers": ["nowhere.at_all:Layer"]}, "cannot be imported"),
        ({"layers": ["torch.nn:GELU"]}, "input_shape"),
        ({"variants": ["bf61"]}, "variants.'bf61'.*'bf16'"),
        ({"variants": ["math:pi"]}, "neither a class nor a function"),
        ({"batch_sizes": [0]}, "batch_sizes.0"),
        ({"batch_sizes": list(range(1, 2000))}, "limit of 10,000 cases"),
        ({"batchsizes": [2]}, "batchsizes"),
        ({"ranks": 3}, "too few for 3 ranks"),
        ({"device": "cuda:99"}, "no device"),
        ({"version": 2}, "newer"),
    ],
)
def test_a_bad_config_is_refused_by_field(fields, message):
    with pytest.raises(PerfkitError, match=f"c.json.*{message}"):
        sweep_of(**fields)


@pytest.mark.cuda
def test_a_sweep_on_cuda_counts_each_variants_own_memory():
    named = {"again": "control", "greedy": f"{HERE}:greedy", "half": "bf16_true"}
    rows = report_of(layers=["linear"], variants=named, device="cuda", workers=True).rows
    assert rows[1].memory.value == 1 and rows[2].case.status == "out of memory"
    assert rows[3].memory.value < 0.8
