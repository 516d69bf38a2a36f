"""Generation with InferenceParams gives what a pass over the whole sequence gives."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import transformer_engine.pytorch as te

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference")
PAGED = {"is_paged": True, "page_size": 3}


class Model(torch.nn.ModuleList):
    def __init__(self, device, layout="bshd", **options):
        options |= {"attn_input_format": layout, "device": device, "kv_channels": 64}
        options["init_method"] = lambda weight: weight.normal_(0, 0.2)
        super().__init__(te.TransformerLayer(32, 48, 4, 2, **options) for _ in range(2))
        self.layout, self.freqs = layout, te.RotaryPositionEmbedding(64)(40).to(device)
        self.eval().requires_grad_(False)

    def forward(self, x, **options):
        for layer in self:
            x = layer(x, rotary_pos_emb=self.freqs, **options)
        return x

    def run(self, sequences, **options):
        """Lists of [tokens, 32] in and out."""
        lengths = [len(x) for x in sequences]
        if self.layout == "thd":
            edges = torch.tensor([0, *lengths]).cumsum(0)
            return self(torch.cat(sequences), cu_seqlens_q=edges, **options).split(lengths)
        y = self(pad_sequence(sequences, self.layout == "bshd", torch.nan), **options)
        return [row[:n] for row, n in zip(y.unbind(self.layout.index("b")), lengths, strict=True)]


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize(("window", "paging"), [(None, {}), ((4, 0), {}), (None, PAGED)])
def test_sequences_that_join_leave_and_change_places(device, layout, window, paging):
    model, draw = Model(device, layout, window_size=window), random.Random(0)
    texts = torch.randn(20, 40, 32, device=device)
    cache, done, waiting = te.InferenceParams(3, 40, **paging), {}, list(range(20))
    for _ in range(10):
        names = [name for name in done if draw.random() < 0.8]
        names += [waiting.pop() for _ in range(draw.randint(not names, min(2, 3 - len(names))))]
        draw.shuffle(names)
        before = {name: done.get(name, 0) for name in names}
        done = {name: n + draw.choice([1, 1, 4]) for name, n in before.items()}
        cache.pre_step({name: done[name] - before[name] for name in names})
        assert cache.get_seqlens_pre_step().tolist() == list(before.values())
        outputs = model.run([texts[n, before[n] : done[n]] for n in names], inference_params=cache)
        for name, got in zip(names, outputs, strict=True):
            (whole,) = model.run([texts[name, : done[name]]])
            assert_close(got, whole[before[name] :], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"core_attention_bias_type": "alibi"}])
def test_equal_steps_and_a_reset(device, options):
    model, cache = Model(device), te.InferenceParams(2, 9, 2, 64, torch.float32)
    for mode in (torch.inference_mode, torch.no_grad):
        x, parts = torch.randn(2, 9, 32, device=device), []
        cache.reset()
        for part in x.split([5, 1, 3], 1):
            cache.pre_step({"a": part.shape[1], "b": part.shape[1]})
            with mode():
                parts.append(model(part, inference_params=cache, **options))
        assert_close(torch.cat(parts, 1), model(x, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["compiled", "captured"])
@pytest.mark.parametrize("paging", [{}, PAGED], ids=["plain", "paged"])
def test_one_graph_serves_every_step(device, way, paging):
    if way == "captured" and device.type == "cpu":
        pytest.skip("needs a GPU")
    dtype, tolerance = (torch.float32, 1e-4) if device.type == "cpu" else (torch.float16, 1e-2)
    model, cache = Model(device, params_dtype=dtype), te.InferenceParams(2, 9, **paging)
    x = torch.randn(2, 9, 32, device=device, dtype=dtype)
    whole, token = model(x), x[:, 5:6].clone()
    cache.pre_step({0: 5, 1: 5})
    model(x[:, :5], inference_params=cache)

    def step():
        return model(token, inference_params=cache)

    torch.compiler.reset()
    compiled, graph = torch.compile(step, fullgraph=True, backend="aot_eager"), None
    with torch._dynamo.config.patch(error_on_recompile=True):
        for position in range(5, 9):
            cache.pre_step({0: 1, 1: 1})
            token.copy_(x[:, position, None])
            if way == "compiled":
                y = compiled()
            else:
                if graph is None:
                    step()
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        y = step()
                graph.replay()
            assert_close(y[:, 0], whole[:, position], rtol=tolerance, atol=tolerance)


def test_layers_with_one_number_may_take_turns_but_not_share_a_step():
    model, cache, x = Model("cpu", layer_number=1), te.InferenceParams(1, 9), torch.randn(1, 3, 32)
    for layer in model:
        cache.pre_step({0: 3})
        layer(x, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(ValueError, match="layer_number=1"):
        model(x, inference_params=cache)


def test_misuse_raises_and_leaves_the_cache_usable():
    model, cache, x = Model("cpu"), te.InferenceParams(2, 50, max_ctx_len=45), torch.randn(1, 6, 32)
    with pytest.raises(RuntimeError, match="pre_step"):
        model(x, inference_params=cache)
    cache.pre_step({0: 5})
    model(x[:, :5], inference_params=cache)
    for step, message in [
        ({0: 46}, "max_sequence_length"),
        ({1: 46}, "max_ctx_len"),
        ({0: 1, 1: 1, 2: 1}, "max_batch_size"),
        ({0: -1}, "step_dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.pre_step(step)
    cache.pre_step({0: 1})
    assert_close(model(x[:, 5:], inference_params=cache), model(x)[:, 5:], rtol=1e-4, atol=1e-4)

    cache.pre_step({0: 40})
    with pytest.raises(ValueError, match="pre_step announced"):
        model(x, inference_params=cache)
    with pytest.raises(ValueError, match="rotary_pos_emb has 40"):
        model(torch.zeros(1, 40, 32), inference_params=cache)
    other = te.InferenceParams(1, 9, num_heads_kv=4)
    other.pre_step({0: 6})
    with pytest.raises(ValueError, match="num_heads_kv"):
        model(x, inference_params=other)
    with pytest.raises(NotImplementedError, match="attention_mask"):
        model(x, inference_params=other, self_attn_mask_type="arbitrary")
    with pytest.raises(ValueError, match="needs page_size"):
        te.InferenceParams(1, 9, is_paged=True)
    with pytest.raises(NotImplementedError, match="page_size"):
        te.InferenceParams(1, 9, page_size=3)


def test_a_small_pool_of_pages_is_reused_and_running_out_loses_nothing():
    model, x = Model("cpu"), torch.randn(1, 8, 32)
    cache = te.InferenceParams(2, 40, total_num_pages=3, **PAGED)
    for name in "ab":
        cache.pre_step({name: 7})
        model(x[:, :7], inference_params=cache)
        with pytest.raises(ValueError, match="4 pages, which is above total_num_pages=3"):
            cache.pre_step({name: 1, "c": 1})
        cache.pre_step({name: 1})
        y = model(x[:, 7:], inference_params=cache)
        assert_close(y, model(x)[:, 7:], rtol=1e-4, atol=1e-4)
