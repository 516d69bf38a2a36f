"""Hugging Face's models against TransformerLayer, and with our attention inside them."""

import copy

import pytest
import torch
from torch.testing import assert_close

import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import register_huggingface_attention
from transformer_engine.pytorch.quant.comparison import relative_error

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference")
SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="module", params=["random", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def llama(request):
    """A model of two layers, with Hugging Face's own attention."""
    if request.param == "random":
        torch.manual_seed(0)
        config = transformers.LlamaConfig(attn_implementation="eager", **SMALL)
        model = transformers.LlamaForCausalLM(config)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                torch.nn.init.normal_(parameter, 1, 0.2)
        return model.eval()
    options = {"num_hidden_layers": 2, "dtype": torch.float32, "attn_implementation": "eager"}
    try:
        return transformers.LlamaForCausalLM.from_pretrained(request.param, **options)
    except OSError as error:
        pytest.skip(f"cannot fetch {request.param}: {error}")


def converted(theirs, config, device):
    ours = te.TransformerLayer(
        *(config.hidden_size, config.intermediate_size),
        *(config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps),
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
        attn_input_format="bshd",
        device=device,
    )
    attention, mlp = theirs.self_attn, theirs.mlp
    weights = {
        "self_attention.layernorm_qkv.layer_norm_weight": theirs.input_layernorm.weight,
        "self_attention.layernorm_qkv.query_weight": attention.q_proj.weight,
        "self_attention.layernorm_qkv.key_weight": attention.k_proj.weight,
        "self_attention.layernorm_qkv.value_weight": attention.v_proj.weight,
        "self_attention.proj.weight": attention.o_proj.weight,
        "layernorm_mlp.layer_norm_weight": theirs.post_attention_layernorm.weight,
        "layernorm_mlp.fc1_weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        "layernorm_mlp.fc2_weight": mlp.down_proj.weight,
    }
    ours.load_state_dict(weights)
    return ours.eval()


@torch.no_grad()
def test_the_same_weights_give_the_same_states_and_cached_tokens(llama, device):
    config, model = llama.config, llama.to(device).model
    layers = [converted(layer, config, device) for layer in model.layers]
    base = config.rope_parameters["rope_theta"]
    freqs = te.RotaryPositionEmbedding(config.head_dim, rotary_base=base)(40).to(device)

    def states(tokens, cache=None):
        x = model.embed_tokens(tokens)
        for layer in layers:
            x = layer(x, rotary_pos_emb=freqs, inference_params=cache)
        return model.norm(x)

    tokens = new = torch.randint(1, config.vocab_size, (2, 30), device=device)
    assert relative_error(states(tokens), model(tokens).last_hidden_state) < 1e-5

    cache = te.InferenceParams(2, 40)
    for _ in range(5):
        cache.pre_step({0: new.shape[1], 1: new.shape[1]})
        logits = llama.lm_head(states(new, cache)[:, -1:])
        uncached = llama(tokens, use_cache=False, logits_to_keep=1).logits
        new = logits.argmax(-1)
        assert relative_error(logits, uncached) < 1e-4 and torch.equal(new, uncached.argmax(-1))
        tokens = torch.cat([tokens, new], 1)


def pair(family, device, **options):
    """A small model with Hugging Face's attention, and its twin with ours."""
    config = getattr(transformers, f"{family}Config")(**SMALL | options)
    theirs, ours = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name
        )
        for name in ("eager", register_huggingface_attention())
    )
    ours.load_state_dict(theirs.state_dict())
    return theirs.to(device).eval(), ours.to(device).eval()


@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", {}), ("Gemma2", {"sliding_window": 4, "attn_logit_softcapping": 1.0})],
)
@pytest.mark.parametrize("padding", [0, 3])
def test_registered_attention_trains_and_generates(device, family, options, padding, monkeypatch):
    theirs, ours = pair(family, device, **options)
    tokens = torch.randint(3, 100, (2, 9), device=device)
    tokens[0, :padding] = 0
    results = []
    for model in (theirs, ours):
        logits = model(tokens, attention_mask=tokens != 0).logits[tokens != 0]
        gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        generated = [
            model.generate(tokens, attention_mask=tokens != 0, max_new_tokens=4, **cache)
            for cache in ({}, {"cache_implementation": "static", "disable_compile": True})
        ]
        results.append((logits, gradients, generated))
    assert_close(*results, rtol=1e-4, atol=1e-4)

    monkeypatch.setenv("NVTE_ATTN_BACKEND", "none")
    with pytest.raises(ValueError, match="NVTE_ATTN_BACKEND"):  # so ours is what ran
        ours(tokens)


@pytest.mark.parametrize(("family", "options"), [("Llama", {}), ("Mistral", {"sliding_window": 3})])
def test_registered_attention_keeps_packed_documents_apart(device, family, options):
    theirs, ours = pair(family, device, **options)
    tokens = torch.randint(3, 100, (1, 9), device=device)
    expected = torch.cat([theirs(part).logits for part in tokens.split([4, 5], 1)], 1)
    positions = torch.tensor([[*range(4), *range(5)]], device=device)
    edges = torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    for lengths in ({}, {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 5}):
        got = ours(tokens, position_ids=positions, use_cache=False, **lengths).logits
        assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Phimoe", {"sliding_window": 3}),
        ("Llama4Text", {"attention_chunk_size": 3, "intermediate_size_mlp": 32}),
    ],
)
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_keep_a_window_that_only_the_mask_has(device, family, options, use_cache):
    theirs, ours = pair(family, device, num_local_experts=2, **options)
    tokens = torch.randint(3, 100, (1, 11), device=device)
    expected = torch.cat([theirs(part).logits for part in tokens.split([6, 5], 1)], 1)
    positions = torch.tensor([[*range(6), *range(5)]], device=device)
    edges = torch.tensor([0, 6, 11], dtype=torch.int32, device=device)
    lengths = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    got = ours(tokens, position_ids=positions, use_cache=use_cache, **lengths).logits
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
