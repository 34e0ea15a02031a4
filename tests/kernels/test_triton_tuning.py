import concurrent.futures
import dataclasses
import itertools
import json
import stat

import pytest

pytest.importorskip("triton")

import torch

from phisdk_kernels import H100, Spec, Window, machine_for, plan_matmul
from phisdk_kernels.attention import AttentionProblem
from phisdk_kernels.convolution import ConvolutionProblem
from phisdk_kernels.launch import forget_plans
from phisdk_kernels.launch.choice import Record, key_of, read_records, results_path, save_records
from phisdk_kernels.matmul import MatmulProblem
from phisdk_kernels.tune import tune
from phisdk_kernels.tune.__main__ import main

MACHINE = H100.interpreting()
HALF = torch.float16


@pytest.fixture(autouse=True)
def _no_plan_outlives_its_results():
    forget_plans()
    yield
    forget_plans()


def linear(machine, m=16):
    weight = Spec.dense((32, 64), HALF).permute(1, 0)
    return plan_matmul(machine, Spec.dense((m, 32), HALF), Spec.dense((m, 64), HALF), weight)


def tune_with(times, *problems):
    clock = iter(times)
    return dict(tune(MACHINE, problems, lambda function: next(clock)))


@pytest.mark.parametrize(("vendor", "prefers_vendor"), [(100.0, True), (300.0, False)])
def test_later_plans_use_the_fastest_setting(vendor, prefers_vendor):
    by_rule = linear(MACHINE).choice
    candidates = by_rule.problem.candidates(MACHINE)
    assert by_rule.settings != candidates[1]
    state = torch.get_rng_state()
    tune_with(
        [*(200.0 if i == 1 else 900.0 for i in range(len(candidates))), vendor], by_rule.problem
    )
    assert linear(MACHINE, m=12).choice[1:] == (candidates[1], prefers_vendor, True)
    assert not linear(dataclasses.replace(MACHINE, name="another GPU")).choice.measured
    assert stat.S_IMODE(results_path(MACHINE).stat().st_mode) == 0o600
    assert torch.equal(torch.get_rng_state(), state)


def test_a_short_kernel_does_not_repay_a_call_through_torch():
    tune_with(itertools.chain([4.0] * 5, [3.0]), linear(MACHINE).choice.problem)
    assert linear(MACHINE).choice[2:] == (False, True)


def test_every_kind_of_problem_is_checked_and_saved():
    strided = Window((2, 2), (1, 1))
    problems = [
        MatmulProblem(2, 5, 6, 8, HALF, a_transposed=True, b_transposed=False, aligned=False),
        AttentionProblem(2, 2, 5, 9, 16, HALF, mask=torch.bool, mask_form="any"),
        ConvolutionProblem(1, (6, 6), (3, 3), 8, 16, (3, 3), strided, torch.float32),
        ConvolutionProblem(1, (3, 3), (6, 6), 16, 8, (3, 3), strided, torch.float32, True),
    ]
    results = tune_with(itertools.count(1.0), *problems, MatmulProblem(1, 0, 8, 8, HALF))
    assert list(results) == list(map(key_of, problems))
    assert read_records(results_path(MACHINE)) == results


@pytest.mark.parametrize("settings", [None, [999, 999, 999, 1, 1, False]])
def test_a_damaged_file_leaves_the_rules_in_force(settings):
    by_rule = linear(MACHINE).choice
    save_records(MACHINE, {})
    entry = {"settings": settings, "triton_us": 1, "vendor_us": 2}
    results_path(MACHINE).write_text(json.dumps({key_of(by_rule.problem): entry}))
    forget_plans()
    assert linear(MACHINE).choice == by_rule


def test_simultaneous_savers_lose_nothing():
    record = Record((1,), 1.0, 2.0)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: save_records(MACHINE, {str(i): record}), range(32)))
    assert len(read_records(results_path(MACHINE))) == 32


def test_command_names_a_missing_gpu(monkeypatch):
    monkeypatch.setattr("sys.argv", ["tune", "--gpu", "99"])
    with pytest.raises(SystemExit, match="cannot tune GPU 99"):
        main()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_tunes_on_a_gpu():
    machine = machine_for("cuda")
    assert dict(tune(machine, [linear(machine).choice.problem]))
    assert linear(machine).choice.measured
