"""The CUDA build of torch computes the right numbers, and as late as the rules allow."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import torch
import triton
import triton.language as tl
from cuda_driver import PAGE, view

OPERATIONS = {
    "arithmetic": lambda x: (x * 2 + 1).to(torch.bfloat16),
    "matrix product": lambda x: x @ x.t(),
    "transposed copy": lambda x: x.t().contiguous(),
    "mask": lambda x: x[x > 0.5],
    "indices on the host": lambda x: x[torch.tensor([2, 0])],
    "in place": lambda x: x.clone().index_fill_(1, torch.arange(2, device=x.device), 7),
    "given output": lambda x: torch.cumsum(x, 1, out=x.new_empty(0)),
    "several outputs": lambda x: x.sort().indices,
    "scalar": lambda x: torch.tensor([x.sum().item(), torch.equal(x, x)]),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_operators_agree_with_the_cpu(operation):
    x = torch.rand(3, 5, generator=torch.Generator().manual_seed(0))
    assert torch.equal(operation(x.cuda()).cpu(), operation(x))


@triton.jit
def _double(pointer, size: tl.constexpr):
    places = pointer + tl.arange(0, size)
    tl.store(places, 2 * tl.load(places))


@pytest.mark.parametrize(
    "double", [lambda x: x.copy_(x + x), lambda x: _double[(1,)](x, 4)], ids=["torch", "triton"]
)
def test_a_side_stream_sees_a_kernels_result_only_if_it_waits(double):
    x, side, main = torch.ones(4).cuda(), torch.cuda.Stream(), torch.cuda.current_stream()
    double(x)
    with torch.cuda.stream(side):
        assert x.tolist() == [1] * 4
        side.wait_stream(main)
        assert x.tolist() == [2] * 4


def test_the_driver_and_torch_share_streams_and_events(cuda):
    host, stream = cuda.host_memory(), cuda.stream()
    x = torch.full([PAGE], 9, dtype=torch.uint8, device="cuda")
    torch.cuda.ExternalStream(stream).wait_event(torch.cuda.current_stream().record_event())
    cuda.copy(host, x.data_ptr(), stream)
    cuda.finish(stream)
    assert (view(host) == 9).all()


def test_a_graph_runs_only_when_it_is_replayed():
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * x.add_(1)
    graph.replay()
    graph.replay()
    assert doubled.item() == 4


def test_kernels_run_for_every_thread():
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: torch.ones(3, device="cuda").sum().item()).result() == 3


def test_an_index_out_of_range_faults_the_device(capfd):
    torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")]
    with pytest.raises(RuntimeError, match="LAUNCH_FAILED"):
        torch.cuda.synchronize()
    assert len(stand_in.take_violations()) == 1
    assert "out of bounds" in capfd.readouterr().err
