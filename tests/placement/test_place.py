import logging

import numpy as np
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from PIL import Image
from safetensors.torch import load_file, save_file

from lightx2v_xpu import families, linear
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import place
from lightx2v_xpu.placement import devices, offload, planning
from lightx2v_xpu.placement.place import placement_of
from lightx2v_xpu.placement.planning import PLANS
from tests import tiny


def dtypes(pipe):
    parts = families.modules(pipe).items()
    return {
        (part, name): each.dtype
        for part, model in parts
        for name, each in [*model.named_parameters(), *model.named_buffers()]
    }


@pytest.mark.parametrize("family", tiny.BUILDERS)
def test_every_plan_gives_the_same_video_every_time(family):
    pipe = tiny.load(family)
    pipe.enable_xpu_sdp(backend="torch")
    image = Image.new("RGB", (64, 32), "red") if family == "wan_image" else None
    expected = tiny.run(pipe, image=image).frames
    for plan in reversed(PLANS):
        place(pipe, "cpu", plan=plan)
        for _ in range(2):
            video = tiny.run(pipe, image=image)
            assert np.array_equal(video.frames, expected)
            assert plan in video.metadata["placement"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_placing_gives_the_dtypes_that_loading_does(dtype):
    placed = place(tiny.build("wan"), "cpu", dtype=dtype)
    assert dtypes(placed) == dtypes(tiny.load(dtype=dtype))
    assert placed.transformer.blocks[0].ffn.net[2].weight.dtype == dtype
    assert placed.transformer.scale_shift_table.dtype == placed.vae.dtype == torch.float32
    assert torch.equal(placed.transformer.rope.freqs_cos, tiny.build("wan").transformer.rope.freqs_cos)


def test_the_plan_is_stated_in_one_line(caplog):
    with caplog.at_level(logging.INFO, "lightx2v_xpu"):
        tiny.run(tiny.load(plan="model-offload"))
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("lightx2v_xpu")]
    assert line == "Placed on cpu, bfloat16, model-offload (one model on the device at a time)"


def test_a_larger_video_is_planned_afresh():
    pipe = tiny.load()
    needs = planning.estimate(pipe, 1, 272, 272)
    place(pipe, "cpu", max_memory=(needs.peak("resident", False) - 1) / planning.USABLE / devices.GB)
    assert not pipe.vae.use_tiling
    assert "VAE tiled" in tiny.run(pipe, frames=1, height=272, width=272, steps=1).metadata["placement"]
    assert pipe.vae.use_tiling
    tiny.run(pipe)
    assert not pipe.vae.use_tiling


def test_tiling_that_the_user_turned_on_stays_on():
    pipe = tiny.build("wan")
    pipe.vae.enable_tiling()
    assert place(pipe, "cpu").vae.use_tiling
    pipe = tiny.load()
    pipe.vae.enable_tiling()
    pipe.enable_xpu_acceleration()
    assert pipe.vae.use_tiling


@pytest.mark.parametrize(("tile_vae", "tiled"), [(None, [False, True]), (False, [False, False])])
def test_an_encode_is_tiled_by_its_own_size(monkeypatch, tile_vae, tiled):
    pipe, seen = tiny.load(), []
    place(pipe, "cpu", max_memory=0.01, tile_vae=tile_vae)
    monkeypatch.setattr(pipe.vae, "_encode", lambda x: seen.append(pipe.vae.use_tiling) or torch.zeros(1, 2, 1, 1, 1))
    for side in (32, 1024):
        pipe.vae.encode(torch.zeros(()).expand(1, 3, 9, side, side))
    assert (seen, pipe.vae.use_tiling) == (tiled, False)


def test_every_plan_gives_the_same_accelerated_video_from_8_bit_weights():
    pipe = tiny.load(int8=True)
    pipe.enable_xpu_acceleration(backend="torch")
    expected = tiny.run(pipe).frames
    for plan in reversed(PLANS):
        assert np.array_equal(tiny.run(place(pipe, "cpu", plan=plan)).frames, expected)


def run_out_of_memory(pipe, plans):
    def fail(*_):
        if placement_of(pipe).plan.name in plans:
            raise torch.OutOfMemoryError("XPU out of memory")

    placement_of(pipe).allowed = list(PLANS)  # As on a GPU.
    return pipe.transformer.blocks[1].register_forward_hook(fail)


def test_out_of_memory_steps_down_to_a_plan_that_runs():
    pipe = tiny.load()
    expected = tiny.run(pipe).frames
    run_out_of_memory(pipe, ["resident", "encoder-offload"])
    assert np.array_equal(tiny.run(pipe).frames, expected)
    assert placement_of(pipe).plan.name == "model-offload"


def test_out_of_memory_in_every_plan_is_explained_and_survived():
    pipe = tiny.load()
    expected = tiny.run(pipe).frames
    failing = run_out_of_memory(pipe, PLANS)
    with pytest.raises(UserError, match=r"Out of memory.*9 frames of 64x32.*block-offload"):
        tiny.run(pipe)
    failing.remove()
    assert np.array_equal(tiny.run(pipe).frames, expected)


def test_weights_that_do_not_fit_step_down_too(monkeypatch):
    apply = offload.apply

    def crowded(pipe, plan, device):
        if plan.name == "resident":
            raise RuntimeError("UR backend failed: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY")
        apply(pipe, plan, device)

    monkeypatch.setattr(offload, "apply", crowded)
    assert placement_of(tiny.load()).plan.name == "encoder-offload"
    with pytest.raises(UserError, match="Out of memory"):
        tiny.load(plan="resident")


def test_another_error_is_not_taken_for_lack_of_memory():
    pipe = tiny.load()
    pipe.transformer.register_forward_hook(lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        tiny.run(pipe)


def test_a_short_host_backs_the_encoder_with_a_nameless_file(monkeypatch, tmp_path):
    expected = tiny.run(tiny.load()).frames
    monkeypatch.setenv("LIGHTX2V_XPU_CACHE", str(tmp_path / "new"))
    monkeypatch.setattr(devices, "host_memory", lambda: 0)
    pipe = tiny.load(tile_vae=False)
    assert placement_of(pipe).plan.spilled
    assert np.array_equal(tiny.run(pipe).frames, expected)
    assert not any(each.untyped_storage().resizable() for each in pipe.text_encoder.parameters())
    assert not list((tmp_path / "new").iterdir())


def test_a_short_host_names_a_cache_folder_that_it_cannot_write(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LIGHTX2V_XPU_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(devices, "host_memory", lambda: 0)
    with pytest.raises(UserError, match=r"cannot move to .*file.*LIGHTX2V_XPU_CACHE"):
        tiny.load()


def test_models_take_turns_on_the_device():
    first, second = models = [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)]
    moves = []
    for model in models:
        model.to = lambda device, model=model: moves.append((model, str(device)))
    hook = offload.TakeTurns(torch.device("cpu", 0), models)
    hook.pre_forward(second)
    assert moves == [(first, "cpu"), (second, "cpu"), (second, "cpu:0")]


def test_a_stored_form_returns_to_its_file_and_other_weights_keep_their_changes(tmp_path):
    save_file({"weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "bias": torch.zeros(4)}, tmp_path / "fp8")
    mapped, layer = load_file(tmp_path / "fp8"), linear.adopt(torch.nn.Linear(4, 4))
    layer.store(linear.Stored(mapped["weight"]))
    layer.bias.data = mapped["bias"]
    layer.to = lambda device: device != offload.HOST and layer._apply(torch.clone)  # as a card would
    offload.move(layer, torch.device("xpu"))
    assert layer.stored().data.data_ptr() != mapped["weight"].data_ptr()
    layer.bias.data += 1
    offload.move(layer, offload.HOST)
    assert layer.stored().data.data_ptr() == mapped["weight"].data_ptr()
    assert layer(torch.ones(4)).tolist() == [5] * 4


def test_streaming_takes_back_all_that_a_stored_layer_holds_even_after_an_interruption():
    pipe = tiny.build("wan")
    block = pipe.transformer.blocks[1]
    layer = linear.adopt(block.ffn.net[2])
    layer.store(linear.Stored(layer.weight.to(torch.float8_e4m3fn), torch.tensor(1.0)))
    layer.add_update("dense", [torch.zeros(layer.out_features, layer.in_features)], torch.tensor(1.0))
    apply_group_offloading(pipe.transformer, "cpu", num_blocks_per_group=1, low_cpu_mem_usage=True)

    def addresses():
        return [each.data_ptr() for each in (*layer.parameters(), *layer.buffers())]

    at_home = addresses()
    block._apply(torch.clone)  # as when it is brought to a card
    assert addresses() != at_home
    offload.settle(pipe)
    assert addresses() == at_home


def test_the_plan_follows_acceleration_on_and_off():
    pipe = tiny.load()
    size, stock = (9, 544, 544), planning.estimate(pipe, 9, 544, 544)
    place(pipe, "cpu", size=size, max_memory=(stock.decoding("resident", False) - 1) / planning.USABLE / devices.GB)
    assert pipe.vae.use_tiling
    pipe.enable_xpu_acceleration()
    assert not pipe.vae.use_tiling
    pipe.disable_xpu_acceleration()
    assert pipe.vae.use_tiling


@pytest.mark.parametrize(
    "options",
    [{"plan": "fast"}, {"dtype": "bfloat16"}, {"max_memory": 0}, {"max_memory": float("nan")}, {"max_memory": 8e9}],
)
def test_bad_options(options):
    with pytest.raises(UserError, match="got"):
        tiny.load(**options)


def test_a_model_is_not_a_pipeline():
    with pytest.raises(UserError, match="WanTransformer3DModel cannot be placed"):
        place(tiny.wan_transformer(), "cpu")
