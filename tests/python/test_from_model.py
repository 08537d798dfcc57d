"""Pipeline.from_model, against the unsplit model."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from language_models import CONFIGS, assert_same_gradients, make, padded_batch, unsplit
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from stretto.pipeline import Pipeline


@pytest.mark.parametrize("kind", CONFIGS)
@on_ranks(2)
def test_loss_and_gradients_are_those_of_the_unsplit_model(kind):
    ids, labels, mask = padded_batch()
    reference, loss = unsplit(make(kind), ids, labels, mask)
    for schedule, microbatches in [("1f1b", 3), ("zbv", 8), ("v-half", 4), ("interleaved", 1)]:
        pipe = Pipeline.from_model(make(kind), schedule=schedule, microbatches=microbatches)
        assert_close(pipe.step(ids, labels, attention_mask=mask), loss)
        assert_same_gradients(pipe, reference)
        assert {name for name, _ in pipe.named_parameters()} < dict(
            reference.named_parameters()
        ).keys()
        assert_close(pipe.evaluate(input_ids=ids, labels=labels, attention_mask=mask), loss)
    norm = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert_close(pipe.clip_grad_norm_(1.0), norm)


@on_ranks(3)
def test_each_rank_needs_only_its_own_arguments_and_a_stage_may_have_no_layer():
    ids, labels, mask = padded_batch()
    reference, loss = unsplit(model := make("gpt2", n_layer=1), ids, labels, mask)
    pipe = Pipeline.from_model(model, schedule="zb-h1", microbatches=2)
    arguments = [(ids, None), (None, None), (None, labels)][dist.get_rank()]
    assert_close(pipe.step(*arguments, attention_mask=mask if arguments[0] is ids else None), loss)
    assert_same_gradients(pipe, reference)


@on_ranks(2)
def test_a_large_head_counts_in_the_balance():
    pipe = Pipeline.from_model(make("llama", vocab_size=500, num_hidden_layers=8), schedule="1f1b")
    assert len(list(pipe.model.layers.children())) == [6, 2][dist.get_rank()]


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_lora_with_checkpointing(reentrant):
    model = make("qwen2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    ids, labels, mask = padded_batch()
    reference, loss = unsplit(model, ids, labels, mask)
    pipe = Pipeline.from_model(model, microbatches=3)
    assert_close(pipe.step(ids, labels, attention_mask=mask), loss)
    assert_same_gradients(pipe, reference)


@on_ranks(2)
def test_autocast_and_a_model_in_bfloat16():
    ids, labels, mask = padded_batch()
    for model, casts in [(make("llama"), True), (make("llama").bfloat16(), False)]:
        with torch.autocast("cpu", enabled=casts):
            reference, loss = unsplit(model, ids, labels, mask)
            pipe = Pipeline.from_model(model, microbatches=2)
            assert_close(pipe.step(ids, labels, attention_mask=mask), loss, atol=1e-2, rtol=0)
        assert_same_gradients(pipe, reference, tolerance=2e-2)


def split_tensors(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    ends = {
        "model.embed_tokens": ColwiseParallel(output_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, ends)


@pytest.mark.parametrize(
    ("kind", "way"),
    [("mixtral", "replicas"), ("qwen2", "fsdp"), ("mixtral", "fsdp"), ("qwen2", "tensor")],
)
@on_ranks(4)
def test_it_composes_with_another_parallelism(kind, way):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "other"))
    batch = padded_batch()
    reference, loss = unsplit(make(kind), *batch)
    if way != "tensor":
        batch = [tensor.tensor_split(2)[mesh.get_local_rank("other")] for tensor in batch]
    for schedule in ("1f1b", "zbv"):
        model = make(kind)
        if way == "fsdp":
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh["other"])
        elif way == "tensor":
            split_tensors(model, mesh["other"])
        pipe = Pipeline.from_model(
            model,
            schedule=schedule,
            microbatches=2,
            group=mesh.get_group("pipeline"),
            replicas=mesh.get_group("other") if way == "replicas" else None,
        )
        for _ in range(2):
            pipe.zero_grad()
            assert_close(pipe.step(*batch[:2], attention_mask=batch[2]), loss)
            assert_same_gradients(pipe, reference)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
        assert_close(pipe.clip_grad_norm_(1.0), norm)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@on_ranks(2)
def test_a_cache_gives_the_logits_of_the_whole_sequence(kind):
    ids, _, mask = padded_batch()
    model = make(kind).eval()
    expected = model(input_ids=ids, attention_mask=mask).logits
    for schedule, config in [("1f1b", None), ("zbv", model.config)]:
        pipe = Pipeline.from_model(model, schedule=schedule, microbatches=3)
        cache = transformers.DynamicCache(config=config)
        for start, stop in [(0, 5), (5, 6), (6, 8)]:
            output = pipe.evaluate(ids[:, start:stop], attention_mask=mask[:, :stop], cache=cache)
            assert cache.get_seq_length() == stop
            assert (output is not None) == (dist.get_rank() == (schedule == "1f1b"))
            if output is not None:
                kept = mask[:, start:stop] == 1
                assert_close(output.logits[kept], expected[:, start:stop][kept])
    with pytest.raises(ValueError, match="rank 1 was given the keyword cache, but rank 0 was not"):
        pipe.evaluate(ids, cache=cache if dist.get_rank() == 1 else None)
    with pytest.raises(ValueError, match="takes only a DynamicCache"):
        pipe.evaluate(ids, cache=transformers.EncoderDecoderCache(cache, cache))
    with pytest.raises(ValueError, match="step takes no cache"):
        pipe.step(ids, ids, cache=cache)


@on_ranks(2)
def test_eval_and_train_reach_every_stage():
    ids, labels, _ = padded_batch()
    model = make("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    expected = copy.deepcopy(model).eval()(input_ids=ids, labels=labels).loss.detach()
    pipe = Pipeline.from_model(model)
    assert_close(pipe.eval().evaluate(ids, labels), expected)
    assert pipe.train().evaluate(ids, labels) != expected


@on_ranks(2)
def test_a_sequential_keeps_its_names_and_its_tied_weight():
    torch.manual_seed(0)
    activation = nn.Tanh()
    model = nn.Sequential(
        nn.Embedding(9, 4), *(nn.Linear(4, 4), activation), *(nn.Linear(4, 4), activation)
    ).append(nn.Linear(4, 9))
    model[-1].weight = model[0].weight
    x, reference = torch.arange(9), copy.deepcopy(model)
    (loss := nn.functional.cross_entropy(reference(x), x)).backward()
    for schedule in ("gpipe", "v-min"):
        pipe = Pipeline.from_model(
            copy.deepcopy(model), schedule=schedule, loss_fn=nn.functional.cross_entropy
        )
        assert_close(pipe.step(x, x), loss.detach())
        assert_same_gradients(pipe, reference)
    labels = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0]])[dist.get_rank()]
    for target in (labels, (x[:4], {"classes": labels})):
        with pytest.raises(ValueError, match="were given different labels"):
            pipe.step(x[:4], target)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def with_a_skip_connection():
    model, kept = make("llama"), []

    class Skipping(type(model.model)):
        def forward(self, input_ids, **keywords):
            kept[:] = [self.embed_tokens(input_ids)]
            output = super().forward(**(keywords | {"inputs_embeds": kept[0]}))
            output.last_hidden_state = output.last_hidden_state + kept[0]
            return output

    model.model.__class__ = Skipping
    return model


def with_a_loss_of_the_whole_batch():
    model = make("llama")
    model.loss_function = lambda logits, **_: logits.max() * len(logits)
    return model


@on_ranks(2)
def test_ranks_with_different_batches_are_told_so():
    ids, labels, mask = padded_batch()
    batch = {"input_ids": ids, "labels": labels, "attention_mask": mask}
    _, loss = unsplit(model := make("llama"), ids, labels, mask)
    pipe = Pipeline.from_model(model, schedule="1f1b")
    for name, words in zip(batch, ["input_ids", "labels", "masks"], strict=True):
        with pytest.raises(ValueError, match=f"were given different {words}"):
            pipe.step(**batch | {name: batch[name].roll(dist.get_rank(), 0)})
    for arguments, words in [
        ((batch,), r"step\(\*\*batch\)"),
        ((ids[0], ids[0]), "a row for each"),
    ]:
        with pytest.raises(ValueError, match=words):
            pipe.step(*arguments)
    assert_close(pipe.step(**batch), loss)


@on_ranks(2)
def test_a_model_with_a_projection_before_its_head_has_its_own_loss():
    ids, labels, mask = padded_batch()
    model = make("opt", ffn_dim=8, dropout=0, word_embed_proj_dim=8, do_layer_norm_before=False)
    reference, loss = unsplit(model, ids, labels, mask)
    assert_close((pipe := Pipeline.from_model(model)).step(ids, labels, attention_mask=mask), loss)
    assert_same_gradients(pipe, reference)


@on_ranks(2)
def test_a_model_that_cannot_be_cut_is_refused_with_the_reason():
    t5 = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=2, num_heads=2)
    for model, reason in [
        (nn.Linear(2, 2), "neither a Transformers model nor an nn.Sequential"),
        (Residual(*(nn.Linear(2, 2) for _ in range(4))), "does more than call its children"),
        (make("llama", num_hidden_layers=1), "only 3 pieces for the schedule's 4 stages"),
        (transformers.T5ForConditionalGeneration(t5), "an encoder and a decoder"),
        (with_a_skip_connection(), "depend on more than the last layer's output"),
        (with_a_loss_of_the_whole_batch(), "not a mean over the labels; pass a loss_fn"),
        (make("llama", num_hidden_layers=4 + dist.get_rank()), "have different models"),
    ]:
        with pytest.raises(ValueError, match=reason):
            Pipeline.from_model(model)


@on_ranks(2)
def test_one_mixture_of_experts_cut_twice_and_ranks_that_differ_on_its_auxiliary_loss():
    ids, labels, mask = padded_batch()
    _, loss = unsplit(model := make("mixtral"), ids, labels, mask)
    for schedule in ("1f1b", "zbv"):
        with torch.inference_mode():
            pipe = Pipeline.from_model(model, schedule=schedule)
        assert_close(pipe.evaluate(ids, labels, attention_mask=mask), loss)
    with pytest.raises(ValueError, match="the ranks differ in output_router_logits"):
        pipe.step(ids, labels, output_router_logits=dist.get_rank() == 0)
