"""Tiny Transformers models, and the unsplit run that their pipelines are compared with."""

import copy

import torch
import transformers

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.2,
}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CONFIGS = {
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 5, "n_head": 4, **_NO_DROPOUT},
    "llama": _SIZES,
    "qwen2": _SIZES | {"tie_word_embeddings": True},
    "gemma2": _SIZES | {"sliding_window": 3, "final_logit_softcapping": 2.0},
    "mixtral": _SIZES
    | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def config_of(kind, **changes):
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(kind, **(tokens | CONFIGS.get(kind, _SIZES) | changes))


def make(kind, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config_of(kind, **changes))


def padded_batch(samples=7, length=8):
    """Rows are padded on either side, and the third has no label at all."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY, (samples, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, :3] = mask[1, 5:] = mask[-1, 6:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, 3] = labels[2] = -100
    return ids, labels, mask


def unsplit(model, ids, labels, mask):
    """A copy of the model with its gradients, and its loss."""
    reference = copy.deepcopy(model)
    loss = reference(input_ids=ids, labels=labels, attention_mask=mask, use_cache=False).loss
    loss.backward()
    return reference, loss.detach()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(pipe, reference, tolerance=2e-5):
    """Also checks that the ranks together have all of the model, and none has it whole."""
    expected = dict(reference.named_parameters(remove_duplicate=False))
    names = {name for name, _ in pipe.named_parameters(remove_duplicate=False)}
    for name, parameter in pipe.named_parameters():
        gradient, wanted = parameter.grad, expected[name].grad
        assert (gradient is None) == (wanted is None), name
        if gradient is not None:
            torch.testing.assert_close(
                whole(gradient), wanted, atol=tolerance, rtol=100 * tolerance, msg=name
            )
    of_ranks = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(of_ranks, names)
    assert set().union(*of_ranks) == set(expected) != names


# Ranks are forked from this process, and inherit these imports.
for _kind in CONFIGS:
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config_of(_kind))]
