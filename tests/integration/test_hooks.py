import copy
import inspect
import pickle

import pytest
from accelerate import hooks as accelerate_hooks
from diffusers.hooks import HookRegistry, ModelHook
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightx2v_xpu.integration.hooks import Hook, attach, detach, find


class Trace(nn.Module):
    """Returns the names of all that a call passed through, the outermost first."""

    name = "own"

    def forward(self, trail, *, option=None):
        return [*trail, self.name]


class Outer(Hook):
    def around(self, module, inner, trail):
        return inner([*trail, type(self).__name__])


class Inner(Outer):
    depth = 1


class Early(Hook):
    def before(self, module, args, kwargs):
        return ([*args[0], "Early"],), kwargs


class Accelerate(accelerate_hooks.ModelHook):
    def pre_forward(self, module, trail):
        return ([*trail, "other"],), {}


class Diffusers(ModelHook):
    def new_forward(self, module, trail):
        return self.fn_ref.original_forward([*trail, "other"])


OTHERS = {
    "accelerate": (
        lambda module: accelerate_hooks.add_hook_to_module(module, Accelerate()),
        accelerate_hooks.remove_hook_from_module,
    ),
    "diffusers": (
        lambda module: HookRegistry.check_if_exists_or_initialize(module).register_hook(Diffusers(), "other"),
        lambda module: HookRegistry.check_if_exists_or_initialize(module).remove_hook("other"),
    ),
}


@pytest.mark.parametrize("library", OTHERS)
@given(toggles=st.lists(st.sampled_from([Early, Outer, Inner, "other"]), max_size=12))
def test_hooks_keep_their_places_in_whatever_order_they_come_and_go(library, toggles):
    module, on = Trace(), set()
    signature = inspect.signature(module.forward)
    for each in toggles:
        if each == "other":
            OTHERS[library][each in on](module)
        else:
            detach(module, each) if each in on else attach(module, each())
        on ^= {each}
        expected = [getattr(each, "__name__", each) for each in (Early, "other", Outer, Inner) if each in on]
        assert module([]) == [*expected, "own"]
        assert inspect.signature(module.forward) == signature


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_itself_and_its_hooks_come_off_without_a_trace(duplicate):
    module = Trace()
    for kind in (Early, Inner, Inner):
        attach(module, kind())
    other = duplicate(module)
    other.name = "copy"
    assert other([]) == ["Early", "Inner", "copy"]
    for kind in (Early, Inner, Outer):
        detach(other, kind)
    assert other([]) == ["copy"]
    assert vars(other).keys() == {*vars(Trace()), "name"}
    assert module([]) == ["Early", "Inner", "own"]
    assert isinstance(find(module, Inner), Inner)


def test_wrappers_of_unknown_code_stay():
    def wrap(name):
        inner = module.forward
        module.forward = lambda trail: inner([*trail, name])

    module = Trace()
    wrap("first")
    attach(module, Outer())
    wrap("second")
    assert module([]) == ["second", "Outer", "first", "own"]
    detach(module, Outer)
    assert module([]) == ["second", "first", "own"]
