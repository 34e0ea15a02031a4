"""Making, moving, printing and reshaping tensors."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import phisdk
import phisdk.torch
from support.torch_device import allocated, assert_like_cpu, each, noise


@each(
    "make",
    tensor=lambda d: torch.tensor([[1, 2.5]], device=d),
    of_tensors=lambda d: torch.tensor([torch.ones((), device=d), 2], device=d),
    array=lambda d: torch.as_tensor(np.arange(6).reshape(2, 3).T, device=d),
    asarray=lambda d: torch.asarray([True], device=d),
    scalar=lambda d: torch.scalar_tensor(3, device=d),
    filled=lambda d: (torch.zeros(2, 0, device=d), torch.full((2,), 7, device=d)),
    ranges=lambda d: (torch.arange(1, 2, 0.25, device=d), torch.linspace(0, 1, 5, device=d)),
    eye=lambda d: torch.eye(2, 3, device=d),
    like=lambda d: torch.ones_like(noise(2, 3).t(), device=d),
    new=lambda d: ((x := torch.ones(1, device=d)).new_tensor([2]), x.new_full((2,), 3)),
    legacy=lambda d: ((x := torch.ones(1, device=d)).new([1, 2]), x.new(2, 3).zero_(), x.new()),
    typed=lambda d: ((x := torch.ones(1, device=d)).type(torch.int8), x.long().type_as(x)),
    window=lambda d: torch.hann_window(5, device=d),
    module=lambda d: nn.LayerNorm(3, device=d).weight,
    lazy=lambda d: nn.LazyBatchNorm1d(device=d)(noise(4, 3).to(d)),
    meta=lambda d: nn.Linear(2, 2, device="meta").to_empty(device=d).weight.detach().zero_(),
    to_meta=lambda d: torch.ones(2, device=d).to("meta").shape,
)
def test_factories(device, make):
    assert_like_cpu(make, device)


def test_the_default_device(device):
    with device:
        model = nn.Linear(2, 3)
        assert model(torch.tensor([1.0, 2]) + torch.randn(2)).device == device


ODD_DTYPES = torch.uint16, torch.uint64, torch.complex128, torch.float8_e4m3fn, torch.float64


@pytest.mark.parametrize("place", ["sim", "sim_xpu"])
@pytest.mark.parametrize("dtype", ODD_DTYPES, ids=str)
def test_any_dtype_can_be_stored_and_cast(with_fallback, place, dtype):
    def program(device):
        x = torch.arange(6).view(2, 3).to(dtype).to(device)
        return x.t().contiguous().view(torch.uint8), x[1].to(torch.complex64), x[1, 1].item()

    assert_like_cpu(program, phisdk.torch.device(place))


@each(
    "values",
    floats=noise(2, 3),
    summarised=noise(40, 40),
    special=torch.tensor([torch.nan, torch.inf, 1e-9]),
    narrow=noise(3).bfloat16(),
    integers=torch.arange(3),
    empty=torch.empty(0),
)
def test_printing(device, values):
    assert "".join(repr(values.to(device)).split()).replace(f",device='{device}'", "") == "".join(
        repr(values).split()
    )


def test_python_numbers(device):
    x = torch.tensor([1.5, 2], device=device)
    assert (float(x[0]), bool(x[1]), f"{x[0]:.2f}", "abc"[x[1].long()]) == (1.5, True, "1.50", "c")
    assert (2 in x, [item.item() for item in x]) == (True, [1.5, 2])
    assert x.numpy(force=True).tolist() == [1.5, 2]
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        x.numpy()


def assigned(x):
    x[0], x[:, 1], x[x > 1] = 1, x.new_tensor([2, 3]), -1
    x[[1], torch.tensor([2])] += 5
    x[1, 0] = torch.tensor(9.0)
    return x


def swapped(x):
    y = x * 2
    x.data = y[1]
    y += 1
    return x


def grown(x):
    row = x[1]
    x.resize_(4, 3)[2:] = 0
    x += 1
    return x, row


@each(
    "change",
    assign=assigned,
    data=swapped,
    grow=grown,
    shrink=lambda x: x.resize_(2) + 1,
    out=lambda x: torch.add(x, x.t().contiguous().t(), out=x.new_empty(0)),
    several_outs=lambda x: tuple(torch.max(x, 1, out=(x.new_empty(0), x.new_empty(0).long()))),
    restride=lambda x: (x + 0, x.t_() + 0, x.unsqueeze_(0) + 0, x.as_strided_((2,), (2,), 1) + 0),
    set=lambda x: (x.new_empty(0).set_(x.untyped_storage(), 1, (2,), (2,)), x.clone().set_()),
    bitcast=lambda x: (x.view(torch.int32) + 1, x.view(torch.uint8)[1, 1:] + 1, x + 1),
    views=lambda x: [v * 2 for v in (x.diagonal(), x.unfold(1, 2, 1), *x.mT.split(2), x[None, 1:])],
    cpu_scalar=lambda x: (x * torch.tensor(2), torch.tensor(2.0) - x, x.add_(torch.tensor(1))),
)
def test_changing_tensors(device, change):
    assert_like_cpu(lambda device: change(noise(2, 3).to(device)), device)


def test_inference_mode(device):
    def program(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU(True)).to(device)
        with torch.inference_mode():
            output = model(assigned(noise(2, 3).to(device))).t().contiguous()
        return output, output.is_inference()

    assert_like_cpu(program, device)


@each(
    "call",
    add=lambda x, y: x + y,
    swapped=lambda x, y: y + x,
    in_place=lambda x, y: y.mul_(x),
    out=lambda x, y: torch.neg(x, out=y),
    cat=lambda x, y: torch.cat([x, y]),
    linear=lambda x, y: nn.functional.linear(x, y),
    fallback=lambda x, y: torch.linalg.solve(x, y),
)
def test_mixed_devices_raise(device, second_device, call):
    for other in (second_device, "cpu"):
        with pytest.raises(RuntimeError, match="same device"):
            call(torch.eye(2, device=device), torch.eye(2, device=other))


def test_the_current_device(device, second_device):
    with torch.phi.device(second_device):
        assert torch.ones(1, device="phi").device == second_device
        assert torch.accelerator.current_device_index() == second_device.index
        assert torch.ones(1, device=device).new_ones(1).device == device
    assert torch.phi.current_device() == 0
    assert phisdk.torch.place_of(second_device) == phisdk.Place("sim:1")
    with pytest.raises(RuntimeError, match="there is no phi:99"):
        torch.ones(1, device="phi:99")


@each(
    "make",
    to=lambda x: x.to("phi"),
    to_and_cast=lambda x: x.to("phi", torch.int8),
    by_keyword=lambda x: x.to(device=torch.device("phi"), copy=True),
    tensor=lambda x: torch.tensor([1, 1], device="phi"),
    as_tensor=lambda x: torch.as_tensor(x, device="phi"),
    asarray=lambda x: torch.asarray(x, device="phi"),
    new_tensor=lambda x: x.new_tensor([1, 1], device="phi"),
    like=lambda x: torch.ones_like(x, device="phi"),
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_device_without_an_index_is_the_current_one(device, second_device, make, compiled):
    def program(x):
        return make(x), x.neg()

    torch.compiler.reset()
    run = torch.compile(program, backend="phisdk") if compiled else program
    for source in [device] if compiled else ["cpu", device, second_device]:
        x = torch.ones(2, device=source)
        for current in (device, second_device, device):
            with torch.phi.device(current):
                made, other = run(x)
            assert (made.device, made.tolist(), other.device) == (current, [1, 1], x.device)


def test_a_compiled_function_follows_the_current_device_past_the_first(device, second_device):
    others = [x for x in (device, second_device, phisdk.torch.device("sim_xpu")) if x.index]
    torch.compiler.reset()
    run, x = torch.compile(lambda x: x.neg().to("phi"), backend="phisdk"), torch.ones(2)
    for current in others * 2:
        with torch.phi.device(current):
            assert run(x).device == current


def test_the_current_device_belongs_to_its_thread_and_outlasts_inference_mode(second_device):
    def work():
        with torch.inference_mode():
            torch.accelerator.set_device_index(second_device.index)
        x = nn.Linear(1, 1).to("phi").weight
        return x.device, x.to("phi") is x

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (second_device, True)
    assert torch.ones(1).to("phi").device.index == 0


def test_data_parallel_runs_the_whole_batch_on_the_models_device(second_device):
    def program(device):
        torch.manual_seed(0)
        return nn.DataParallel(nn.Linear(3, 2).to(device))(noise(4, 3).to(device))

    if torch.cuda.is_available():
        pytest.skip("DataParallel chooses CUDA")
    assert_like_cpu(program, second_device)


def test_native_tensors_share_memory(device):
    x = torch.zeros(4, device=device)
    phisdk.ops.add_(phisdk.torch.unwrap(x[1:]), 1)
    phisdk.torch.wrap(phisdk.torch.unwrap(x)[2:]).mul_(3)
    assert x.tolist() == [0, 1, 3, 3]


def test_pinned_and_non_blocking_copies(device):
    pinned = torch.arange(4.0).pin_memory()
    assert (pinned.is_pinned(), torch.ones(1).is_pinned()) == (True, False)
    x = pinned.to(device, non_blocking=True) + 1
    assert pinned.copy_(x, non_blocking=True).tolist() == [1, 2, 3, 4]
    assert x.to("cpu", non_blocking=True).tolist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("workers", [0, 2])
def test_data_loader(device, workers):
    loader = DataLoader(TensorDataset(torch.arange(8)), 4, num_workers=workers, pin_memory=True)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert [batch.to(device, non_blocking=True).sum().item() for batch in batches] == [6, 22]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_data_loader_workers_on_a_dataset_that_is_on_a_device(device, second_device):
    def program(device):
        return list(DataLoader(TensorDataset(noise(6, 2).to(device)), 4, num_workers=1, timeout=60))

    for each_device in (device, second_device):
        assert_like_cpu(program, each_device)


@pytest.mark.parametrize("api", ["phi", "accelerator"])
def test_memory_statistics(device, api):
    api, before = getattr(torch, api), allocated("sim")
    api.reset_peak_memory_stats(device)
    view = torch.ones(1024, device=device)[1:]
    assert api.memory_allocated(device) == before + 4096
    del view
    assert (api.memory_allocated(device), api.max_memory_allocated(device)) == (
        before,
        before + 4096,
    )
    assert api.memory_reserved(device) > before
    api.empty_cache()
    assert api.memory_reserved(device) == before
    assert api.max_memory_reserved(device) >= before + 4096
    api.reset_peak_memory_stats(device)
    assert api.max_memory_reserved(device) == before


@pytest.mark.parametrize(
    "place", ["sim:1", "gpu_interp", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_memory_statistics_count_inputs_and_results(device, place):
    try:
        device = phisdk.torch.device(place)
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))
    before = allocated(place)
    torch.phi.reset_peak_memory_stats(device)
    x = torch.ones(1024).to(device).neg()
    assert allocated(place) == before + x.nbytes
    peak = torch.phi.max_memory_allocated(device)
    assert torch.phi.max_memory_reserved(device) >= peak == before + 2 * x.nbytes


def waits_for_an_event(device):
    torch.phi.Stream(device).record_event().synchronize()


def waits_for_a_generic_event(device):
    event = torch.Event(device)
    event.record(torch.Stream(device))
    event.synchronize()


def waits_inside_a_stream(device):
    with torch.Stream(device):
        (event := torch.Event()).record()
    assert event.query()
    assert (event.device, torch.phi.current_device()) == (device, 0)


def waits_on_another_device(device):
    torch.Stream(phisdk.torch.device("cpu")).wait_event(torch.Stream(device).record_event())


@each("api", phi=lambda: torch.phi, generic=lambda: torch)
def test_events_time_the_work_between_them(second_device, api):
    start, end = (api().Event(enable_timing=True) for _ in range(2))
    with torch.phi.stream(api().Stream(second_device)):
        start.record()
        phisdk.get_device("sim:1").launch("a pause", time.sleep, 0.01)
        with pytest.raises(RuntimeError, match="recorded"):
            start.elapsed_time(end)
        end.record()
    assert start.elapsed_time(end) >= 10


@each(
    "wait",
    module=lambda device: torch.phi.synchronize(device),
    accelerator=lambda device: torch.accelerator.synchronize(device),
    stream=lambda device: torch.phi.current_stream(device).synchronize(),
    accelerator_stream=lambda device: torch.accelerator.current_stream(device).synchronize(),
    event=waits_for_an_event,
    generic_stream=lambda device: torch.Stream(device).synchronize(),
    generic_query=lambda device: torch.Stream(device=device, priority=0).query(),
    generic_event=waits_for_a_generic_event,
    entered_stream=waits_inside_a_stream,
    other_device=waits_on_another_device,
)
@pytest.mark.parametrize("place", ["sim:0", "sim:1"])
def test_synchronising_empties_the_queue(device, place, wait):
    device = phisdk.torch.device(place)
    torch.ones(3, device=device).neg()
    assert len(phisdk.get_device(place).queue)
    wait(device)
    assert not len(phisdk.get_device(place).queue)


@each(
    "wait",
    stream=lambda device: torch.Stream(device).synchronize(),
    event=waits_for_a_generic_event,
)
def test_a_wait_in_a_compiled_function_empties_the_queue(second_device, wait):
    def program(x):
        wait(second_device)
        return x + 1

    run = torch.compile(program, backend="phisdk")
    for _ in range(2):
        torch.ones(3, device=second_device).neg()
        assert run(torch.ones(1)).tolist() == [2]
        assert not len(phisdk.get_device("sim:1").queue)


def test_custom_ops_fall_back_to_their_cpu_kernels(device, with_fallback):
    @torch.library.custom_op("phisdk_tests::bump", mutates_args=["x"], device_types="cpu")
    def bump(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.add_(1).numpy() * 2)

    assert_like_cpu(lambda device: (bump((x := noise(2, 3).to(device))[:, 1]), x), device)


def test_the_profiler_sees_ops(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(2, device=device).exp()
    assert "aten::exp" in {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("compiled", [False, True])
def test_new_tensors_stay_on_their_own_device(device, second_device, compiled):
    def make(x):
        return (
            x.new_tensor([1, 2]) + x,
            x.new([3, 4]) * x,
            x.new(2).fill_(5),
            x.new(x.shape).zero_(),
        )

    expected = [tensor.tolist() for tensor in make(torch.ones(2))]
    for place in (device, second_device):
        made = (torch.compile(make, backend="phisdk") if compiled else make)(
            torch.ones(2).to(place)
        )
        assert [(tensor.device, tensor.tolist()) for tensor in made] == [
            (place, e) for e in expected
        ]
    x = torch.ones(2, device=second_device)
    assert x.new_tensor([1], device="cpu").is_cpu
    assert x.new(x).device == x.new().device == second_device
    assert x.new(x.untyped_storage()).is_set_to(x)
