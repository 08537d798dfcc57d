"""The simulated device must show the faults that the other tests rely on it to show."""

import torch
from simulated import on_simulated, sim


@on_simulated(1, timing="late compute")
def test_a_stream_that_does_not_wait_reads_garbage():
    gate = sim.Gate()
    x = torch.ones(4, device="sim") * 2
    with (side := torch.Stream()):
        early = x.cpu()
        gate.open()
        side.wait_stream(torch.Stream(0, 0, side.device_type))
        assert early.isnan().all() and x.cpu().tolist() == [2] * 4


@on_simulated(1, timing="late compute")
def test_memory_without_an_owner_is_overwritten():
    x = torch.ones(4, device="sim")
    torch.accelerator.synchronize()
    with (side := torch.Stream()):
        gate = sim.Gate()
        y = x + 1
    del x
    torch.accelerator.current_stream().synchronize()
    gate.open()
    side.synchronize()
    assert y.cpu().isnan().all()
