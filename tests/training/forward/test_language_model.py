from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlavaConfig, LlavaForConditionalGeneration

from fournee.training import Callback, Trainer
from fournee.training.algorithms.base import CrossEntropy
from fournee.training.data.store import write_store
from fournee.training.evaluation.held_out_loss import held_out_losses
from fournee.training.forward import attention, head
from fournee.training.forward.cpu import blockwise, products
from fournee.training.forward.cpu.lean import lean_forwards
from fournee.training.forward.fast_path import choose_path
from fournee.training.forward.language_model import LanguageModelWithLoss
from fournee.training.models import compiling
from fournee.training.models.lora import add_adapter
from fournee.training.optim.precision import Precision
from fournee.training.sample import Sample
from fournee.training.settings.model import LoraSettings
from tests.engines import PREFIX, random_samples, reference_loss
from tests.tiny import FAMILIES, tiny_model
from tests.training.forward.references import assert_matches_reference, lively, tree_samples

CUTS = [{}, {"micro_batch_size": 1}, {"micro_batch_tokens": 90, "activation_checkpointing": "on"}]


@pytest.mark.parametrize("hardware", CUTS, ids=["one-pack", "one-each", "recomputed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_one_sample_at_a_time(family, hardware, store):
    method = assert_matches_reference(lively(family), store, {"device": "cpu", **hardware})
    assert method.fast_path, method.padded_because


@pytest.mark.parametrize(
    ("family", "changes"),
    [("granite", {"logits_scaling": 3.0}), ("cohere", {}), ("phi", {}), ("nanochat", {})],
)
def test_logit_scales_head_biases_and_caps_are_kept(family, changes, store, monkeypatch):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 10_000)
    assert assert_matches_reference(lively(family, **changes), store, {"device": "cpu"}).fast_path


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_in_blocks_gives_the_same_gradients_on_any_cpu(family, store, monkeypatch):
    monkeypatch.setattr(attention, "prefers_onednn", lambda: True)
    monkeypatch.setattr(blockwise, "BLOCK", 7)
    method = assert_matches_reference(lively(family), store, {"device": "cpu"})
    assert method.attention == "blockwise matrix products"


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_a_tree_of_prefixes_has_the_padded_gradients(family, in_blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "prefers_onednn", lambda: in_blocks)
    monkeypatch.setattr(blockwise, "BLOCK", 7)
    store = write_store(tmp_path, tree_samples(), "chat", 64)
    method = assert_matches_reference(lively(family), store, {"device": "cpu"})
    assert method.fast_path and not method.fallbacks


def test_the_fastest_products_round_no_more_than_fp32_does():
    left, right = torch.randn(2, 300, 576, generator=torch.Generator().manual_seed(0))
    with products.fastest_products():
        found = [left @ right.T, left.T @ right, left.view(3, 100, -1) @ right.view(3, 100, -1).mT]
    left, right = left.double(), right.double()
    exact = [left @ right.T, left.T @ right, left.view(3, 100, -1) @ right.view(3, 100, -1).mT]
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=0, check_dtype=False)  # bf16: 0.3


def test_a_failed_step_leaves_the_precision_of_products_as_it_was(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyboardInterrupt), products.matmul_backend(torch.device("cpu")):
        raise KeyboardInterrupt
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_gpu_run_leaves_the_cpus_products_alone(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    before = torch.get_float32_matmul_precision()
    with products.matmul_backend(torch.device("cuda")):
        assert torch.get_float32_matmul_precision() == before


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_every_norm_and_feed_forward_block_of_a_known_family_is_lean(family):
    model = lively(family)
    parts = {part for name, part in model.named_modules() if name.endswith(("norm", "mlp"))}
    assert lean_forwards(model).keys() == parts


@pytest.mark.parametrize("changes", [{"mlp_bias": True}, {"hidden_act": "gelu"}])
def test_another_feed_forward_block_keeps_its_own_code_and_the_fast_path(changes, store):
    assert assert_matches_reference(lively(**changes), store, {"device": "cpu"}).fast_path


def test_training_leaves_each_module_the_forward_that_it_came_with(store):
    model = lively()
    norm = model.model.norm
    norm.forward = own = partial(type(norm).forward, norm)
    Trainer(model, store, steps=1, hardware={"device": "cpu"}).train()
    assert [vars(part)["forward"] for part in model.modules() if "forward" in vars(part)] == [own]


def test_recomputation_leaves_a_layer_the_forward_that_it_came_with(store):
    model = lively()
    layer = model.model.layers[0]
    layer.forward = own = partial(type(layer).forward, layer)
    Trainer(model, store, steps=1, hardware={"activation_checkpointing": "on"}).train()
    assert layer.forward is own


def test_lora_keeps_the_fast_path(store):
    model = add_adapter(lively(), LoraSettings(rank=2))
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.05)
    assert assert_matches_reference(model, store, {"device": "cpu"}).fast_path


def test_a_state_space_model_takes_a_correct_padded_path(store):
    model = tiny_model("mamba", state_size=4).eval()
    method = assert_matches_reference(model, store, {"device": "cpu"}, tolerance=1e-4)
    assert "state-space" in method.padded_because


def test_a_head_that_the_fast_path_does_not_know_is_noticed(store):
    model = lively()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    method = assert_matches_reference(model, store, {"device": "cpu"})
    assert "differs from its own" in method.padded_because


def test_an_auxiliary_loss_is_not_dropped(store):
    losses = []
    for weight in (0.0, 1.0):
        model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=weight)
        losses.append(Trainer(model, store, steps=1).train().final_loss)
    assert losses[1] > losses[0] + 0.5


def test_the_stop_token_is_supervised_when_it_is_also_the_padding(tmp_path):
    rows = [Sample(np.array([5] * n + [0]), np.ones(n + 1, bool)) for n in (2, 30)] * 6
    store = write_store(tmp_path, rows, "chat", 64)
    assert_matches_reference(lively(pad_token_id=None), store, {"fast_path": False})


@pytest.mark.parametrize(
    ("changes", "neftune", "shared"),
    [({}, 0, True), ({"attention_dropout": 0.1}, 0, False), ({}, 5, False)],
)
def test_a_prefix_is_computed_once_unless_noise_makes_the_copies_differ(changes, neftune, shared):
    module, samples = (
        LanguageModelWithLoss(lively(**changes), None, neftune),
        list(random_samples(4)),
    )
    choose_path(module, samples, Precision("fp32", torch.device("cpu")))
    row = module.collate(samples).inputs.tokens.ids[0]
    assert module.padded_because is None
    assert int((module.collate(samples).inputs.tokens.positions == 0).sum()) == (1 if shared else 4)
    assert row[: len(PREFIX)].tolist() == PREFIX.tolist()


def test_held_out_text_scores_every_token_once(tmp_path):
    ids = np.arange(3, 103)
    store = write_store(tmp_path, [Sample(ids, np.ones(100, bool))], "text", 16)
    model = lively()
    [found] = held_out_losses(model, store, token_bytes=np.full(320, 2))
    blocks = [
        Sample(ids[n : n + 16], np.ones(len(ids[n : n + 16]), bool)) for n in range(0, 99, 15)
    ]
    assert (found.tokens, found.bytes) == (99, 198)
    assert found.loss == pytest.approx(reference_loss(model, blocks).item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_and_keeps_fp32_weights(precision, store):
    model = lively()
    method = assert_matches_reference(model, store, tolerance=0.05, precision=precision)
    assert (method.precision, method.fast_path, model.dtype) == (precision, True, torch.float32)


@pytest.mark.parametrize("hardware", [*CUTS[1:], {"fast_path": False}])
@pytest.mark.parametrize("changes", [{"attention_bias": True}, {"tie_word_embeddings": True}])
def test_weights_are_cast_once_a_step_however_it_is_cut(changes, hardware, store):
    model, casts = lively(**changes), []

    class Casts(TorchDispatchMode, Callback):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                casts.append(args[0].data_ptr())
            return func(*args, **kwargs or {})

        def on_step_start(self, step):
            self.__enter__()

        def on_step_end(self, record):
            self.__exit__(None, None, None)

    hardware = {"device": "cpu", **hardware}
    method = assert_matches_reference(model, store, hardware, 0.05, [Casts()], precision="bf16")
    assert not method.fallbacks
    for linear in (model.lm_head, model.model.layers[1].mlp.up_proj):
        assert casts.count(linear.weight.data_ptr()) == 1


@pytest.mark.slow
def test_the_trial_compiles_every_graph_that_training_and_validation_use(store, monkeypatch):
    torch.compiler.reset()
    real, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    def whole_layers(function, dynamic, **_):
        is_layer = hasattr(function, "__self__")
        return (
            real(function, backend=backend, fullgraph=True, dynamic=dynamic)
            if is_layer
            else function
        )

    monkeypatch.setattr(torch, "compile", whole_layers)
    monkeypatch.setattr(compiling, "_WHEN_FROZEN", "fail_on_recompile")
    hardware = {"device": "cpu", "compile": "on", "micro_batch_tokens": 128}
    method = assert_matches_reference(lively(), store, hardware, 0.05, precision="bf16")
    assert (method.compiled, method.fallbacks) == (True, [])
    settings = {"steps": 6, "batch_size": 3, "precision": "bf16"}
    Trainer(lively(), store, store, hardware=hardware, validation={"every": 2}, **settings).train()
    assert len(graphs) == 4  # with and without gradients, and a shared prefix


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", ["on", "off"])
@pytest.mark.parametrize("family", ["llama", "smollm3", "mistral"])
def test_the_gpu_path_matches_one_sample_at_a_time(family, compiled, store):
    hardware = {"device": "cuda", "compile": compiled}
    method = assert_matches_reference(lively(family).cuda(), store, hardware, tolerance=0.05)
    assert method.attention == "PyTorch variable-length flash attention"
    assert (method.compiled, method.fallbacks) == (compiled == "on", [])


@pytest.mark.parametrize("packed", [True, False])
def test_a_samples_other_inputs_reach_the_model_and_its_prefix_is_not_shared(packed):
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    vision |= {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = LlavaConfig(vision_config=vision, text_config=tiny_model().config, image_token_id=3)
    model = LlavaForConditionalGeneration(config).eval()
    ids = np.array([3] * 4 + list(range(10, 22)))
    pictures = 9 * np.random.RandomState(0).randn(2, 1, 3, 8, 8).astype(np.float32)
    samples = [Sample(ids, ids > 12, inputs={"pixel_values": each}) for each in pictures]
    tokens = torch.tensor(ids)[None]
    labels = tokens.where(tokens > 12, -100)
    expected = [model(tokens, torch.tensor(each), labels=labels).loss.item() for each in pictures]
    assert expected[0] != pytest.approx(expected[1], rel=1e-4)

    module = LanguageModelWithLoss(model)
    choose_path(module, samples, Precision("fp32", torch.device("cpu")), packed=packed)
    batch = module.collate(samples)
    with module.eval().patched():
        found = module(batch).summed.item() / batch.weight
    assert (module.padded_because is None) == packed
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize("packed", [True, False])
def test_a_temperature_divides_the_logits_after_their_soft_cap(packed):
    model, (sample,) = lively("gemma2", attn_logit_softcapping=None), random_samples(1)
    algorithm = CrossEntropy()
    algorithm.logit_temperature = 0.5
    module = LanguageModelWithLoss(model, algorithm)
    choose_path(module, [sample], Precision("fp32", torch.device("cpu")), packed=packed)
    ids = torch.tensor(sample.ids)
    losses = cross_entropy(model(ids[None]).logits[0, :-1] / 0.5, ids[1:], reduction="none")
    with module.patched():
        found = module(module.collate([sample])).summed
    assert (module.padded_because is None) == packed
    assert found.item() == pytest.approx(losses[sample.mask[1:]].sum().item(), rel=1e-5)
