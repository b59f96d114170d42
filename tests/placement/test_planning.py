import diffusers
import pytest
import torch
from accelerate import init_empty_weights
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from lightx2v_xpu.integration import decoder
from lightx2v_xpu.placement import planning
from lightx2v_xpu.placement.devices import DESKTOP_RESERVE, GB
from lightx2v_xpu.placement.planning import PLANS, Memory, Needs, Plan, choose
from lightx2v_xpu.presets import Options

WAN = {
    "1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "14b": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}
TEXT_ENCODER = int(10.6 * GB)


@pytest.fixture(scope="module")
def pipes():
    with init_empty_weights():
        vae = diffusers.AutoencoderKLWan()
        models = {name: diffusers.WanTransformer3DModel(**config).to(torch.bfloat16) for name, config in WAN.items()}
    return {name: diffusers.WanPipeline(None, None, vae, None, model) for name, model in models.items()}


@pytest.fixture(scope="module")
def needs(pipes):
    """Of the real Wan models at 480x832x81."""
    return {name: planning.estimate(pipe, 81, 480, 832)._replace(encoders=TEXT_ENCODER) for name, pipe in pipes.items()}


@pytest.mark.parametrize(
    ("model", "device", "host", "plan"),
    [
        ("1.3b", 80, 64, Plan("resident")),
        ("1.3b", 24, 32, Plan("encoder-offload")),
        ("1.3b", 16, 32, Plan("encoder-offload")),
        ("1.3b", 12, 32, Plan("model-offload")),
        ("1.3b", 8, 32, Plan("encoder-offload", tiled=True)),
        ("1.3b", 8, 12, Plan("encoder-offload", tiled=True, spilled=True)),
        ("1.3b", 5.5, 32, Plan("model-offload", tiled=True)),
        ("14b", 16, 64, Plan("block-offload")),
        ("14b", 16, 128, Plan("block-offload", pinned=True)),
        ("14b", 8, 36, Plan("block-offload", tiled=True, spilled=True)),
    ],
)
def test_the_plan_for_a_machine(needs, model, device, host, plan):
    assert choose(needs[model], Memory(device * GB, host * GB), list(PLANS)) == plan


def test_an_integrated_gpu_frees_the_encoder_from_the_host_too(needs):
    assert choose(needs["1.3b"], Memory(15 * GB, 18 * GB, shared=True), list(PLANS)).spilled
    assert not choose(needs["1.3b"], Memory(15 * GB, 18 * GB), list(PLANS)).spilled


def test_with_the_fast_decoder_an_8_gb_card_decodes_480p_whole(pipes):
    decoder.enable(pipes["1.3b"], Options())
    try:
        needs = planning.estimate(pipes["1.3b"], 81, 480, 832)._replace(encoders=TEXT_ENCODER)
    finally:
        decoder.disable(pipes["1.3b"])
    memory = Memory(int(0.95 * 8 * GB) - DESKTOP_RESERVE, 32 * GB, largest_allocation=4 * GB)
    assert choose(needs, memory, list(PLANS)) == Plan("model-offload")
    left, vae = planning.left_for_vae(needs, memory, Plan("model-offload")), pipes["1.3b"].vae
    assert not planning.encodes_whole(vae, left, 81, 480, 832)  # Its tensors peak at 5.3 GB, beside the frames.
    assert planning.encodes_whole(vae, left, 1, 480, 832)


def test_a_decode_with_a_tensor_over_the_drivers_limit_is_tiled(pipes):
    for size, tiled in [((81, 720, 1280), False), ((81, 1088, 1920), True)]:
        needs = planning.estimate(pipes["1.3b"], *size)
        assert not choose(needs, Memory(200 * GB, 200 * GB), list(PLANS)).tiled
        assert choose(needs, Memory(200 * GB, 200 * GB, largest_allocation=4 * GB), list(PLANS)).tiled == tiled


def test_mapped_weights_are_not_counted_as_memory_to_be_freed(tmp_path):
    layer = torch.nn.Linear(64, 64, bias=False)
    assert planning.size_in_ram(layer) == planning.size(layer) == 4 * 64 * 64
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    layer.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=True)
    assert (planning.size_in_ram(layer), planning.size(layer)) == (0, 4 * 64 * 64)


def test_the_users_choice_stands(needs):
    plan = choose(needs["14b"], Memory(8 * GB, 64 * GB), ["resident"], tiled=False)
    assert (plan.name, plan.tiled) == ("resident", False)


def test_a_decode_too_large_for_every_plan_does_not_slow_the_steps(needs):
    hungry = needs["1.3b"]._replace(decode=40 * GB, tiled_decode=20 * GB)
    assert choose(hungry, Memory(12 * GB, 32 * GB), list(PLANS)) == Plan("model-offload", tiled=True)


def cost(plan):
    return plan.name == "block-offload", plan.tiled, list(PLANS).index(plan.name)


@given(st.lists(st.integers(1, 30), min_size=8, max_size=8), st.integers(1, 150), st.integers(0, 50))
def test_a_plan_fits_if_any_does_and_more_memory_is_never_slower(sizes, memory, more):
    encoders, streamed, blocks, second, rest, step, tiled, whole = sizes
    largest = streamed + blocks
    needs = Needs(encoders, largest + second, largest, streamed, rest, step, tiled + whole, tiled)
    plan, roomier = (choose(needs, Memory(each, 2**50), list(PLANS)) for each in (memory, memory + more))
    if any(needs.peak(name, True) <= memory * planning.USABLE for name in PLANS):
        assert needs.peak(plan.name, plan.tiled) <= memory * planning.USABLE
    assert cost(roomier) <= cost(plan)
