"""What integration/private.py assumes. A failure here means that diffusers or torch changed, and it must follow."""

import inspect
import re
from pathlib import Path

import diffusers
import pytest
from diffusers.hooks import layer_skip
from diffusers.models import attention_dispatch

from lightx2v_xpu import integration
from lightx2v_xpu.integration import private

ASSUMED = {
    "the default back end looks its forward op up at each call": (
        attention_dispatch._native_attention,
        "forward_op=_native_attention_forward_op",
    ),
    "ring asks for the log-sum-exp, and saves on its first part": (
        attention_dispatch.TemplatedRingAttention.forward,
        "enable_gqa, True, _save_ctx=i == 0",
    ),
    "ring's backward calls the op stored on ctx": (
        attention_dispatch.TemplatedRingAttention.backward,
        "ctx.backward_op( ctx, grad_out, query=query, key=key, value=value, out=out, lse=lse )",
    ),
    "enable_parallelism ends in the method that `split` calls": (
        diffusers.ModelMixin.enable_parallelism,
        "config = self._resolve_parallel_config(config) self._apply_context_parallel(config, cp_plan)",
    ),
    "the config is set up and stored as `split` does": (
        diffusers.ModelMixin._resolve_parallel_config,
        "config.setup(rank, world_size, device, mesh=mesh) self._parallel_config = config",
    ),
    "the config holds a mesh of all its ranks": (diffusers.ContextParallelConfig.setup, "self._flattened_mesh ="),
    "layer skip looks processors up by class": (
        layer_skip._apply_layer_skip_hook,
        "AttentionProcessorRegistry.get(submodule.processor.__class__)",
    ),
}


@pytest.mark.parametrize("assumption", ASSUMED)
def test_diffusers_still_works_this_way(assumption):
    function, fragment = ASSUMED[assumption]
    assert fragment in " ".join(inspect.getsource(function).split()), (
        f"diffusers {diffusers.__version__} changed {function.__qualname__}; private.py assumes that {assumption}"
    )


def test_our_forward_op_takes_what_the_one_it_replaces_does():
    ours = attention_dispatch._native_attention_forward_op
    stock = inspect.getclosurevars(ours).nonlocals["stock"]
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(stock).parameters)


def test_the_plan_of_ltx_2_is_still_broken():
    assert "cross_attn_rope" not in diffusers.LTX2VideoTransformer3DModel._cp_plan, "try it without BROKEN_PLANS"


def test_the_families_that_the_docs_list_are_those_that_can_be_split():
    models = (getattr(diffusers.models, name) for name in dir(diffusers.models) if re.search("Transformer(3D|$)", name))
    splittable = {model.__name__ for model in models if private.can_split(model)}
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text()
    listed = set(re.findall(r"`(\w+Transformer(?:3DModel)?)`", page))
    assert listed
    assert listed <= splittable


def test_no_other_module_uses_a_private_name():
    private_name = re.compile(
        r"^from (torch|diffusers)\S*(\._| import _)|\b(torch|diffusers|model|module)\._[a-zA-Z]", re.M
    )
    modules = Path(integration.__file__).parent.glob("*.py")
    assert [path.name for path in modules if private_name.search(path.read_text())] == ["private.py"]
