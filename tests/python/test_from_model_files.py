"""Loading and saving a pipeline that from_model has made."""

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from language_models import CONFIGS, config_of, make, padded_batch
from ranks import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from stretto.pipeline import Pipeline

Model = transformers.AutoModelForCausalLM


def on_meta(config):
    with torch.device("meta"):
        return Model.from_config(config)


def saved(model, folder):
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("kind", CONFIGS)
@on_ranks(2)
def test_a_meta_model_reads_its_share_and_saves_a_folder_again(tmp_path, kind):
    ids, labels, mask = padded_batch()
    reference = make(kind)
    reference.generation_config.eos_token_id = [2, 7]
    model = on_meta(saved(reference, tmp_path))
    pipe = Pipeline.from_model(model, schedule="1f1b", microbatches=2)
    assert {p for p in model.parameters() if not p.is_meta} == set(pipe.parameters())
    loss = reference(input_ids=ids, labels=labels, attention_mask=mask).loss
    assert_close(pipe.step(ids, labels, attention_mask=mask), loss.detach())
    loss.backward()
    for each in (pipe, reference):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    pipe.save_pretrained(tmp_path)
    assert_close((loaded := Model.from_pretrained(tmp_path)).state_dict(), reference.state_dict())
    assert loaded.generation_config.eos_token_id == [2, 7]


@on_ranks(4)
def test_a_meta_model_under_fsdp(tmp_path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "replicas"))
    ids, labels, _ = padded_batch()
    reference = make("qwen2")
    model = on_meta(saved(reference, tmp_path / "old"))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["replicas"])
    pipe = Pipeline.from_model(model, group=mesh.get_group("pipeline"))
    assert_close(pipe.step(ids, labels), reference(input_ids=ids, labels=labels).loss.detach())
    pipe.save_pretrained(tmp_path / "new")
    assert_close(Model.from_pretrained(tmp_path / "new").state_dict(), reference.state_dict())


@on_ranks(2)
def test_lora_on_a_meta_model_saves_its_adapters(tmp_path):
    ids, labels, _ = padded_batch()
    model = on_meta(saved(make("llama", mlp_bias=True), tmp_path / "base"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", bias="all", modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="initialised anew"):
        pipe = Pipeline.from_model(peft.get_peft_model(model, config))
    before = pipe.step(ids, labels)
    assert_close(before, make("llama", mlp_bias=True)(input_ids=ids, labels=labels).loss.detach())
    torch.optim.SGD(pipe.parameters(), lr=1).step()
    pipe.save_pretrained(tmp_path / "adapters")
    tuned = peft.PeftModel.from_pretrained(make("llama", mlp_bias=True), tmp_path / "adapters")
    assert_close(pipe.evaluate(ids, labels), after := tuned(input_ids=ids, labels=labels).loss)
    assert after != before


@on_ranks(2)
def test_a_weight_that_the_files_lack_is_named(tmp_path):
    config = saved(make("llama"), tmp_path)
    config.num_hidden_layers += 1
    with pytest.raises(ValueError, match=r"has no weight model\.layers\.5\."):
        Pipeline.from_model(on_meta(config))
    config.num_hidden_layers, config.vocab_size = 5, 60
    with pytest.raises((ValueError, dist.DistBackendError), match="weight of the model's shape"):
        Pipeline.from_model(on_meta(config))


@on_ranks(3)
def test_a_checkpoint_resumes_under_another_schedule_and_number_of_ranks(tmp_path):
    ids, labels, _ = padded_batch()
    pair, options = dist.new_group([0, 1]), StateDictOptions(flatten_optimizer_state_dict=True)

    def start(model, schedule, group):
        pipe = Pipeline.from_model(model, schedule=schedule, microbatches=2, group=group)
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=0.01)

    def train(pipe, optimizer):
        optimizer.zero_grad()
        loss = pipe.step(ids, labels)
        optimizer.step()
        return loss

    def state_of(pipe, optimizer):
        return dict(zip("mo", get_state_dict(pipe, optimizer, options=options), strict=True))

    expected = torch.zeros(2)
    if dist.get_rank() < 2:
        first = start(make("qwen2"), "zbv", pair)
        train(*first)
        dcp.save(state_of(*first), checkpoint_id=tmp_path, process_group=pair)
        expected = torch.stack([train(*first), train(*first)])
    dist.broadcast(expected, 0)
    second = start(on_meta(config_of("qwen2")), "1f1b", None)
    layers = [layer.mlp.up_proj.weight.sum().item() for layer in second[0].model.layers.children()]
    dist.all_gather_object(of_ranks := [None] * 3, layers)
    assert len({total for totals in of_ranks for total in totals}) == 5
    dcp.load(state := state_of(*second), checkpoint_id=tmp_path)
    set_state_dict(
        *second, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    assert_close(torch.stack([train(*second), train(*second)]), expected)


@on_ranks(2)
def test_a_save_keeps_a_tie_made_by_hand_and_a_failed_one_spoils_nothing(tmp_path):
    model = make("llama")
    model.config.dtype, model.lm_head.weight = torch.bfloat16, model.model.embed_tokens.weight
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pipe = Pipeline.from_model(model)
    pipe.save_pretrained(tmp_path)
    for parameter in pipe.parameters():
        parameter.data.zero_()
    (tmp_path / ".model-00002-of-00002.safetensors.1").mkdir(exist_ok=True)
    with pytest.raises(OSError, match="rank 1 could not save"):
        pipe.save_pretrained(tmp_path)
    assert_close(Model.from_pretrained(tmp_path).state_dict(), expected)
