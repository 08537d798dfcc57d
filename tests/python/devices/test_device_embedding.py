"""Embedding tables on the host, under a dense model on the simulated device."""

import functools
import os
import time

import pytest
import scenarios
import torch
import torch.distributed as dist
from manual import snippets
from scenarios import close, late, values
from simulated import each_timing, on_simulated, run_simulated, sim
from torch import nn

from stretto import embedding

IDS, LENGTHS = torch.tensor([1, 2, 2, 7]), torch.tensor([3, 1])


def make_bags(**options):
    table = embedding.Table("t", 8, 4, sharding="row", init=values(0, 8, 4), **options)
    return embedding.ShardedBags([table], optimizer=embedding.SGD(lr=1.0))


@each_timing
@pytest.mark.parametrize("ids_on", ["cpu", "sim"])
@on_simulated(2)
def test_two_modules_train_under_ddp_in_any_order(timing, ids_on):
    scenarios.two_embedding_modules_under_ddp("sim", ids_on)


@each_timing
@on_simulated(1)
def test_learned_weights_and_unpooled_rows(timing):
    weights = late(values(1, 4), "sim").requires_grad_()
    pooled = make_bags(pooling="mean")({"t": (late(IDS, "sim"), LENGTHS, weights)})["t"]
    pooled.square().sum().backward()
    plain_weights = values(1, 4).requires_grad_()
    rows = values(0, 8, 4)[IDS] * plain_weights[:, None]
    (expected := torch.stack([rows[:3].mean(0), rows[3]])).square().sum().backward()
    close([pooled, weights.grad], [expected, plain_weights.grad])
    close(make_bags(pooling=None).to("sim")({"t": (IDS, LENGTHS)})["t"], values(0, 8, 4)[IDS])


@on_simulated(2, timing="late side streams")
def test_the_tables_are_updated_while_the_rest_of_backward_is_still_to_run():
    def hold_up_the_device(gradient):
        gates.append(sim.Gate())

    bags, gates = make_bags().to("sim"), []
    below = torch.ones(2, 4, device="sim", requires_grad=True) * 3
    below.register_hook(hold_up_the_device)  # Backward reaches this after the lookup.
    (bags({"t": (IDS, LENGTHS)})["t"] * below).sum().backward()
    close(bags.full_weight("t"), values(0, 8, 4) - 3 * torch.bincount(IDS)[:, None])
    assert sim.recorded_streams() == 0
    gates[0].open()


@on_simulated(2)
def test_neither_forward_nor_backward_waits_for_the_device():
    bags = make_bags().to("sim")
    gate = sim.Gate()
    (bags({"t": (IDS, LENGTHS)})["t"] * 2).sum().backward()
    time.sleep(0.1)
    gate.open()
    close(bags.full_weight("t"), values(0, 8, 4) - 2 * torch.bincount(IDS)[:, None])


@on_simulated(1, timing="late compute")
def test_an_upload_waits_for_the_last_user_of_its_memory():
    bags = make_bags().to("sim")
    sim.sleep(0.2)
    sums = torch.ones(2, 4, device="sim").sum(0)  # The lookup gets the memory of these ones.
    pooled = bags({"t": (IDS, LENGTHS)})["t"]
    expected = nn.functional.embedding_bag(IDS, values(0, 8, 4), torch.tensor([0, 3]), mode="sum")
    close([sums, pooled], [torch.full((4,), 2.0), expected])


@on_simulated(2)
def test_prefetching_bad_ids_and_moving_back():
    bags = make_bags()
    batches = [{"t": (late(IDS, "sim"), late(LENGTHS, "sim"))} for _ in range(2)]
    for batch in embedding.prefetch(batches, {bags: lambda batch: batch}):
        bags(batch)["t"].sum().backward()
    close(bags.full_weight("t"), values(0, 8, 4) - 2 * torch.bincount(IDS)[:, None])
    with pytest.raises(ValueError, match="in rank 1's batch"):
        bags({"t": (late(IDS + 9 * dist.get_rank(), "sim"), LENGTHS)})["t"]
    assert bags.to("sim").cpu()({"t": (IDS, LENGTHS)})["t"].is_cpu


@each_timing
@pytest.mark.parametrize("ids_on", ["cpu", "sim"])
@on_simulated(2)
def test_a_model_that_is_sharded_on_the_device_comes_back_there(timing, ids_on):
    model = nn.Sequential(nn.Embedding.from_pretrained(values(0, 8, 4), freeze=False)).to("sim")
    bags = embedding.shard(model, optimizer=embedding.SGD(lr=1.0), sharding="row")
    outputs = [model(late(IDS, ids_on)) for _ in range(2)]
    close(outputs, [values(0, 8, 4)[IDS]] * 2)
    (outputs[0] + 2 * outputs[1]).sum().backward()
    bags.optimizer.step()
    weight = embedding.unshard(model)[0].weight
    assert weight.device.type == "sim"
    close(weight, values(0, 8, 4) - 3 * torch.bincount(IDS)[:, None])


def run_snippets_of_manual(store):
    class Model(nn.Module):
        def __init__(self, bags, dense):
            super().__init__()
            self.bags, self.dense = bags, dense

    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group = functools.partial(
        dist.init_process_group, init_method=f"file://{store}", rank=rank, world_size=2
    )
    names = {
        "embedding": embedding,
        "Model": Model,
        "Dense": lambda: nn.Linear(2, 2),
        "tables": [embedding.Table("user", 8, 4)],
        "features": {"user": (IDS, LENGTHS)},
        "numbers": torch.ones(2, device="sim"),
    }
    # The later snippets go on in the first one's group.
    code = "".join(snippets("cuda", "python")).replace("dist.destroy_process_group()", "")
    exec(code.replace('"cuda"', '"sim"').replace(".cuda()", '.to("sim")'), names)
    assert names["gradients"].item() == names["count"].item() == 2
    assert (names["rows"].device.type, names["rows"].shape) == ("sim", (2, 4))


def test_the_snippets_of_the_manual_run(tmp_path):
    run_simulated(run_snippets_of_manual, [0, 0], arguments={"store": tmp_path / "store"})
