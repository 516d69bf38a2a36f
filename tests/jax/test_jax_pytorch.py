"""The same numbers through both front ends. PyTorch runs on the CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_helpers import RECIPES, assert_close, draw, layer_arrays, step_of, train_step

import transformer_engine.jax as te

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("transformer_engine.pytorch")


def to_torch(x):
    return torch.tensor(np.asarray(x, np.float32), dtype=getattr(torch, x.dtype.name))


def torch_step(layer, recipe, state, x, dy):
    """y, dx, and the gradient of each parameter by name."""
    assert state.keys() == {name for name, _ in layer.named_parameters()}
    layer.load_state_dict({name: to_torch(value) for name, value in state.items()})
    x = to_torch(x).requires_grad_()
    with theirs.autocast(recipe is not None, recipe=recipe):
        y = layer(x)
    y.backward(to_torch(dy))
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return jax.tree.map(lambda x: x.detach().float().numpy(), (y, x.grad, gradients))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", RECIPES)
def test_dense_is_linear(name, dtype):
    x, w, bias, dy = layer_arrays(50, 100, 37, dtype)
    y, dx, dw, dbias = train_step(RECIPES[name], x, w, bias, dy, precision="exact")
    layer = theirs.Linear(100, 37, params_dtype=to_torch(w).dtype, device="cpu")
    expected = torch_step(layer, RECIPES[name], {"weight": w.T, "bias": bias}, x, dy)
    # The order of FP32 sums differs, which in BF16 moves a rare result by one step. A GPU's BF16
    # bias may join after the product was rounded.
    tolerance = 1e-6 if dtype is jnp.float32 else 3e-4
    assert_close((y, dx, {"weight": dw.T, "bias": dbias}), expected, tolerance)


def state_of(params):
    """The parameters of a TransformerLayer under PyTorch's names and in its shapes."""
    qkv, out, mlp = params["attention"]["qkv"], params["attention"]["out"], params["mlp"]

    def weight(kernel):
        return kernel.reshape(len(kernel), -1).T

    return {
        "self_attention.layernorm_qkv.layer_norm_weight": qkv["scale"],
        "self_attention.layernorm_qkv.layer_norm_bias": qkv["ln_bias"],
        "self_attention.layernorm_qkv.weight": weight(qkv["kernel"]),
        "self_attention.layernorm_qkv.bias": qkv["bias"].ravel(),
        "self_attention.proj.weight": weight(out["kernel"]),
        "self_attention.proj.bias": out["bias"],
        "layernorm_mlp.layer_norm_weight": mlp["scale"],
        "layernorm_mlp.layer_norm_bias": mlp["ln_bias"],
        "layernorm_mlp.fc1_weight": weight(mlp["wi_kernel"]),
        "layernorm_mlp.fc1_bias": mlp["wi_bias"].ravel(),
        "layernorm_mlp.fc2_weight": weight(mlp["wo_kernel"]),
        "layernorm_mlp.fc2_bias": mlp["wo_bias"],
    }


@pytest.mark.parametrize("name", [None, "mxfp8", "nvfp4"])
def test_a_transformer_layer(name, request):
    if name is not None:  # a GPU's norms and sums differ in enough last places to move a code
        request.getfixturevalue("cpu")
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "zero_centered_gamma": True}
    layer = te.flax.TransformerLayer(
        64,
        96,
        2,
        mlp_activations=("silu", "linear"),
        use_bias=True,
        enable_relative_embedding=False,
        scale_attn_logits=True,
        **shared,
    )
    x, dy = draw((2, 24, 64), (2, 24, 64))
    shapes, tree = jax.tree.flatten(nn.unbox(jax.eval_shape(layer.init, jax.random.key(0), x)))
    variables = tree.unflatten(0.1 * each for each in draw(*(s.shape for s in shapes), seed=1))
    with te.autocast(name is not None, RECIPES.get(name), precision="exact"):
        y, gradients, dx = jax.jit(step_of(layer.apply))(variables, x, dy)

    twin = theirs.TransformerLayer(
        64,
        96,
        2,
        layernorm_epsilon=1e-6,
        activation="swiglu",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        attn_input_format="bshd",
        device="cpu",
        **shared,
    )
    expected = torch_step(twin, RECIPES.get(name), state_of(variables["params"]), x, dy)
    # Norms and softmax differ in the last place, which would show only if it moved a code.
    assert_close((y, dx, state_of(gradients["params"])), expected, 1e-5)
