"""The benchmark runs, and its checks of the loaded values pass. No time is judged here."""

import re
from pathlib import Path

import plan_405b
import pytest
import run as benchmark
from harness import Sample
from support.devices import is_simulated
from support.programs import ROOT, python


def at_toy_size(*cases):
    output = python(ROOT / "benchmarks/run.py", *cases, "--tiny", "--repeats=1", "--chart=chart.png", deadline=500)
    assert Path("chart.png").stat().st_size
    return output


@pytest.mark.slow
def test_the_benchmark_at_toy_size():
    output = at_toy_size("weights", "small", "replicas", "limited")
    assert output.count("| lightning_tp_ckpt |") == output.count("###") == 10
    assert all(float(share) <= 1.05 for share in re.findall(r"([\d.]+) files in all", output))
    assert float(re.search(r"rank 0 sends ([\d.]+) files", output)[1]) <= 1.05


def test_a_figure_is_the_median_of_the_ratios_within_each_run(capsys):
    seconds = [(1, 12), (2, 7), (4, 8)]
    benchmark.show(
        [("Save", 1, {"ours": Sample(ours, 0, 0), "theirs": Sample(other, 0, 0)}) for ours, other in seconds]
    )
    assert "| theirs | 8.000 (7.000 to 12.000) | 3.50 (2.00 to 12.00) |" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["weights", pytest.param("save", marks=pytest.mark.slow)])
def test_the_gpu_benchmark_checks_values_on_the_simulator_and_prints_no_figure(case):
    if not is_simulated():
        pytest.skip("on cards it is the benchmark that runs the tests")
    output = python(ROOT / "benchmarks/on_gpu.py", "--no-tests", "--cases", case, deadline=500)
    assert "On the CUDA simulator" in output and output.count("| lightning_tp_ckpt | ok |") == 2
    assert not re.search(r"\| [\d.]+ \||%", output)


def test_among_1024_ranks_the_reader_sends_a_405b_model_once():
    plan = plan_405b.plan("TP8 x DP128", rank=0)
    assert plan.size == 405_853_388_800 * (2 + 4 + 4) == plan.sent


@pytest.mark.parametrize("way", plan_405b.WAYS[1:])
def test_among_1024_ranks_a_stripe_is_an_equal_share(way):
    plan = plan_405b.plan("TP8 x PP16 x FSDP8", rank=513, way=way)
    assert plan.stored == pytest.approx(plan.size / 1024, rel=0.04)


@pytest.mark.slow
def test_the_other_cases_at_toy_size():
    output = at_toy_size("resume", "save", "stream", "step", "scale", "s3")
    assert at_toy_size("small", "stall", "slowdown", "planning", "restart").count("###") > 4
    assert output.count("| lightning_tp_ckpt |") == 9 and output.count("| 4 hosts |") == 2
