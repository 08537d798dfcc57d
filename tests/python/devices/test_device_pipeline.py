"""Pipelines whose stages are on the simulated device."""

import copy
import threading

import pytest
import scenarios
import torch
import torch.distributed as dist
from scenarios import close, late, values
from simulated import each_timing, on_simulated, sim
from torch import nn

from stretto import pipeline


@each_timing
@on_simulated(2)
def test_it_gives_the_gradients_of_the_whole_model(timing):
    scenarios.pipeline_of("sim", "zbv")


@on_simulated(3)
def test_a_stage_may_wait_for_the_whole_device():
    scenarios.pipeline_of("sim", "interleaved", layer=scenarios.Layer)


@on_simulated(4)
def test_its_stages_may_be_wrapped_in_ddp():
    scenarios.pipelines_under_ddp("sim")


@on_simulated(2, init={"backend": "simccl"})
def test_its_group_needs_no_backend_for_the_cpu():
    for _ in range(2):
        scenarios.pipeline_of("sim", "1f1b")


@on_simulated(2)
def test_a_model_on_the_device_is_cut_there():
    torch.manual_seed(0)
    whole = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.Tanh())))
    model = copy.deepcopy(whole).to("sim")
    pipe = pipeline.Pipeline.from_model(model, microbatches=4, loss_fn=nn.MSELoss())
    x, target = values(0, 8, 4), values(1, 8, 4)
    (expected := nn.MSELoss()(whole(x), target)).backward()
    close(pipe.step(late(x, "sim"), late(target, "sim")), expected)
    for name, parameter in pipe.named_parameters():
        close(parameter.grad, whole.get_parameter(name).grad)


class Stage(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4, device="sim")
        self.action = action

    def forward(self, x):
        return self.action(super().forward(x))


def two_stages(action, schedule="1f1b", **options):
    stage = Stage(action)
    pipe = pipeline.Pipeline(
        {dist.get_rank(): stage}, schedule=schedule, microbatches=4, loss_fn=nn.MSELoss(), **options
    )
    return pipe, stage


@on_simulated(2)
def test_the_hosts_issue_a_whole_step_while_the_devices_stand_still():
    def count_backward(gradient):
        issued.release()

    def action(output):
        output.register_hook(count_backward)
        return output

    def open_when_all_are_issued():
        outcome.append(all(issued.acquire(timeout=20) for _ in range(4)))
        gate.open()

    issued, outcome = threading.Semaphore(0), []
    pipe, _ = two_stages(action)
    x = late(values(0, 8, 4), "sim")
    gate = sim.Gate()
    threading.Thread(target=open_when_all_are_issued).start()
    assert pipe.step(x, x).isfinite() and outcome == [True]


@on_simulated(2)
def test_a_tensor_is_sent_from_its_own_memory():
    def note_send(group, tensors, *arguments):
        sent.extend(tensor.data_ptr() for tensor in tensors)
        return send(group, tensors, *arguments)

    sent, outputs, send = [], [], dist.ProcessGroup.send
    dist.ProcessGroup.send = note_send
    pipe, _ = two_stages(lambda output: outputs.append(output) or output)
    pipe.evaluate(late(values(0, 8, 4), "sim"))
    assert sent == ([output.data_ptr() for output in outputs] if dist.get_rank() == 0 else [])


@on_simulated(2)
def test_an_output_that_changes_while_it_is_sent_fails_the_step_on_all_ranks():
    kept = torch.empty(2, 4, device="sim")
    pipe, stage = two_stages(kept.copy_ if dist.get_rank() == 0 else torch.clone)
    x = late(values(0, 8, 4), "sim")
    with pytest.raises(RuntimeError, match="changed one of its outputs in place"):
        pipe.evaluate(x, x)
    stage.action = torch.clone
    assert pipe.evaluate(x, x).isfinite()


@on_simulated(2)
def test_costs_are_the_devices_and_not_the_hosts():
    def keep_the_device_busy(output):
        sim.sleep(0.3 if dist.get_rank() == 1 else 0.0)
        return output

    pipe, _ = two_stages(keep_the_device_busy, schedule="zb-h1")
    x = late(values(0, 8, 4), "sim")
    pipe.step(x, x)
    first, last = pipe.measured_costs()
    assert last[0] >= 0.3 and all(0 < cost < last[0] for cost in first)


@on_simulated(2)
def test_tied_weights_are_summed_in_a_batch():
    torch.manual_seed(dist.get_rank())
    pipe, stage = two_stages(torch.clone, tied=[{0: "weight", 1: "weight"}])
    x = late(values(0, 8, 4), "sim")
    pipe.step(x, x)
    dist.all_gather_object(both := [None, None], [stage.weight.cpu(), stage.weight.grad.cpu()])
    close(*both)


@on_simulated(2)
def test_a_pipeline_that_has_been_moved_says_so():
    pipe, _ = two_stages(torch.clone)
    with pytest.raises(ValueError, match="made on sim:0, but its stages are now on cpu"):
        pipe.cpu().step(values(0, 8, 4), values(0, 8, 4))
