"""The node, against a stand-in of the little that it knows of ComfyUI."""

import copy
import json
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.attention.serve import serve
from lightx2v_xpu.comfyui import NODE_CLASS_MAPPINGS, AttentionNode

ROOT = Path(__file__).parents[2]
HOOK = "optimized_attention_override"
HEADS, GRID = 2, (2, 4, 6)


class Model:
    """A flow model with a shift of 1."""

    def __init__(self, **options):
        sampling = SimpleNamespace(sigma_max=torch.tensor(1.0), percent_to_sigma=lambda share: 1 - share)
        self.model = SimpleNamespace(model_sampling=sampling)
        self.model_options = {"transformer_options": options}
        self.wrappers = {}

    def clone(self):
        twin = copy.copy(self)
        twin.model_options = {"transformer_options": dict(self.model_options["transformer_options"])}
        twin.wrappers = {place: list(each) for place, each in self.wrappers.items()}
        return twin

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def attend(self, *args, given=(), **kwargs):
        options = self.model_options["transformer_options"] | dict(given)
        return options[HOOK](stock, *args, **kwargs, transformer_options=options, _inside_attn_wrapper=True)

    def sample(self, sigmas, evaluated=None):
        def run():
            for sigma in evaluated or sigmas[:-1]:
                step = {"sigmas": torch.tensor([sigma]), "sample_sigmas": torch.tensor(sigmas)}
                given = step | {"grid_sizes": torch.Size(GRID), "block_index": 0}
                self.attend(*tensors(), heads=HEADS, given=given)
                self.attend(*tensors(keys=7), heads=HEADS, given=given)
            return "samples"

        for (kind, _), wrappers in self.wrappers.items():
            assert kind == "outer_sample"
            for wrapper in wrappers:
                run = partial(wrapper, run)
        return run()


def stock(q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False, **more):
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=more.get("scale"), enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def tensors(keys=48, dim=64, dtype=torch.bfloat16, key_heads=HEADS):
    shapes = [(48, HEADS), (keys, key_heads), (keys, key_heads)]
    return [torch.randn(2, tokens, heads * dim).to(dtype) for tokens, heads in shapes]


def patch(model=None, tolerance=0.0):
    (patched,) = AttentionNode().patch(model=model or Model(), tolerance=tolerance)
    return patched


@pytest.fixture
def budgets(monkeypatch):
    """Of each call that reaches our attention."""
    seen = []

    def spy(call, budget, backend):
        seen.append(budget)
        return serve(call, budget, backend)

    monkeypatch.setattr("lightx2v_xpu.attention.op.serve", spy)
    return seen


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "lightx2v_xpu.comfyui")
    return caplog


@given(
    split=st.booleans(),
    leave_split=st.booleans(),
    key_heads=st.sampled_from([1, HEADS]),
    mask_shape=st.sampled_from([None, (48, 20), (2, 48, 20), (2, 1, 20), (2, HEADS, 48, 20)]),
    scale=st.sampled_from([None, 0.05]),
)
def test_every_layout_gives_the_stock_result(budgets, split, leave_split, key_heads, mask_shape, scale):
    budgets.clear()
    q, k, v = tensors(keys=20, key_heads=key_heads)
    if split:
        q, k, v = (x.unflatten(2, (-1, 64)).transpose(1, 2) for x in (q, k, v))
    mask = mask_shape and torch.rand(mask_shape) < 0.8
    options = {"skip_reshape": split, "skip_output_reshape": leave_split, "scale": scale, "enable_gqa": key_heads == 1}
    ours = patch().attend(q, k, v, HEADS, mask, **options)
    theirs, truth = (stock(*(x.to(dtype) for x in (q, k, v)), HEADS, mask, **options) for dtype in (q.dtype, float))
    assert (ours.shape, ours.dtype, budgets) == (theirs.shape, theirs.dtype, [Budget()])
    assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({"dtype": torch.float32}, {}),
        ({"dim": 12}, {}),
        ({}, {"window": 8}),
        ({}, {"low_precision_attention": False}),
    ],
)
def test_a_call_that_no_kernel_takes_is_passed_on(budgets, inputs, options):
    q, k, v = tensors(**inputs)
    assert torch.equal(patch().attend(q, k, v, HEADS, **options), stock(q, k, v, HEADS))
    assert budgets == []


def test_shapes_that_only_pytorch_takes_are_passed_on(budgets):
    q, k, v = tensors()
    assert torch.equal(patch().attend(q, k[:1], v[:1], HEADS), stock(q, k[:1], v[:1], HEADS))
    assert budgets == []


@pytest.mark.parametrize(
    ("sigmas", "evaluated", "early"),
    [
        ([1.0, 0.99, 0.98, 0.97, 0.9, 0.5, 0.0], None, 2),
        ([1.0, 0.75, 0.5, 0.25, 0.0], [1.0, 0.87, 0.75001, 0.6], 2),  # a sampler of the second order
        ([1.0, 0.9, 0.8, 0.7, 0.6, 0.5], None, 2),  # the first of two samplers
        ([0.5, 0.4, 0.3, 0.2, 0.1, 0.0], None, 0),  # and the second
    ],
)
def test_the_tolerance_and_grid_reach_self_attention_after_the_early_steps(budgets, sigmas, evaluated, early):
    patch(tolerance=0.1).sample(sigmas, evaluated)
    late = len(evaluated or sigmas[:-1]) - early
    assert budgets[::2] == [Budget()] * early + [Budget(0.1, GRID)] * late
    assert set(budgets[1::2]) == {Budget()}


def test_each_sampling_logs_its_own_report(log):
    model = patch(tolerance=0.1)
    for _ in range(2):
        log.clear()
        assert model.sample([1.0, 0.5, 0.0]) == "samples"
        assert "lightx2v-xpu, tolerance 0.1" in log.text
        assert "blocks.0.self" in log.text
        assert "early steps run exact (1 of the calls)" in log.text


def test_the_input_model_stays_as_it_was():
    patch(model := Model())
    assert (model.model_options, model.wrappers) == ({"transformer_options": {}}, {})
    with pytest.raises(ValueError, match="tolerance"):
        patch(model, 1.5)


def test_an_earlier_override_still_changes_the_call(budgets):
    q, k, v = tensors()
    doubling = Model(**{HOOK: lambda inner, q, k, v, *args, **kwargs: inner(q, k, 2 * v, *args, **kwargs)})
    assert torch.equal(patch(doubling).attend(q, k, v, HEADS), 2 * patch().attend(q, k, v, HEADS))
    assert len(budgets) == 2


def test_the_log_says_when_another_node_takes_the_attention(log):
    def replacement(_inner, q, *args, **kwargs):
        return q

    patch(Model(**{HOOK: replacement})).sample([1.0, 0.0])
    assert "an earlier node computes this attention itself (2 of the calls)" in log.text
    model = patch()
    model.model_options["transformer_options"][HOOK] = replacement
    model.sample([1.0, 0.0])
    assert "a later node replaced it" in log.text


def test_of_two_in_a_chain_the_later_counts(budgets, log):
    patch(patch(tolerance=0.2), 0.1).sample([0.5, 0.0])
    assert budgets == [Budget(0.1, GRID), Budget()]
    assert log.text.count("lightx2v-xpu") == 1


def test_the_example_workflow_samples_through_the_node():
    workflow = json.loads((ROOT / "example_workflows" / "wan2.2_text_to_video.json").read_text())
    nodes = {node["id"]: node for node in workflow["nodes"]}
    models = [(nodes[source], nodes[target]) for _, source, _, target, _, kind in workflow["links"] if kind == "MODEL"]
    sources = [source for source, target in models if target["type"] == "KSamplerAdvanced"]
    assert len(sources) == 2
    for node in sources:
        inputs = NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()["required"]
        assert [each["name"] for each in node["inputs"]] == ["model"]
        assert node["widgets_values"] == [inputs["tolerance"][1]["default"]]


AS_COMFYUI_LOADS_IT = """
import importlib.util, sys, torch
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "accelerate", "wrapt", "platformdirs"]))  # not there
def state():
    return list(sys.path), torch.nn.functional.scaled_dot_product_attention, torch.get_float32_matmul_precision()
before = state()
spec = importlib.util.spec_from_file_location(sys.argv[1], f"{sys.argv[1]}/__init__.py")
spec.loader.exec_module(entry := importlib.util.module_from_spec(spec))
assert not hasattr(entry, "WEB_DIRECTORY")
assert list(entry.NODE_CLASS_MAPPINGS) == list(entry.NODE_DISPLAY_NAME_MAPPINGS) == ["LightX2VXPUAttention"]

from lightx2v_xpu import backends, cache, csrc
from lightx2v_xpu.comfyui.override import Override
for name in backends.NAMES:
    backends.get(name).missing(torch.device("cpu"))
q = torch.ones(1, 512, 128, dtype=torch.bfloat16)
assert torch.equal(Override(None, 0.0, None)(None, q, q, q, 2), q)
assert state() == before
print(csrc.__path__[0], cache.cache_folder(), sep="\\n")
"""


def test_a_bare_clone_gives_the_node(tmp_path):
    clone = tmp_path / "custom_nodes" / "lightx2v-xpu"
    for folder in ("lightx2v_xpu", "csrc"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so", "*.pyd"))
    shutil.copy(ROOT / "__init__.py", clone)
    environment = {name: value for name, value in os.environ.items() if name != "LIGHTX2V_XPU_CACHE"}
    # Without `site`, Python finds the libraries but not an editable installation.
    run = subprocess.run(
        [sys.executable, "-S", "-c", AS_COMFYUI_LOADS_IT, clone],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": sysconfig.get_path("platlib")},
        capture_output=True,
        text=True,
    )
    assert run.stdout.splitlines() == [str(clone / "csrc"), str(clone / ".cache")], run.stderr
