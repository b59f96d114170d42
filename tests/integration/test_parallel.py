"""Each size of job is launched once. Its ranks run every scenario, and the tests read what they saw."""

import os
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import av
import diffusers
import pytest
import torch
import torch.distributed as dist

from lightx2v_xpu import assets, enable_xpu_sdp, load_pipeline, report
from lightx2v_xpu.attention.dispatch import check
from lightx2v_xpu.attention.layer import Layer
from lightx2v_xpu.attention.layer_state import Budget
from lightx2v_xpu.cli import main
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.integration import compiler
from lightx2v_xpu.integration.parallel import World, check_split, ranks, split_across_ranks
from tests.integration.checks import CountPyTorchAttention, assert_as_accurate, error
from tests.integration.families import TEXT_DIM, build, latents, wan
from tests.integration.ranks import launch
from tests.integration.test_features import lora_gradients, with_lora

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on Linux's loopback")

CPU = torch.device("cpu")
SPLITTABLE = ("wan_image", "wan_per_token_timesteps", "chronoedit", "helios", "ltx", "pan2")
RINGS = {2: (1, 2), 4: (1, 2, 4)}  # Ulysses, both where there is room, and ring


def pipeline(dtype=torch.bfloat16):
    """The bundled model: four heads, six blocks."""
    pipe = load_pipeline(assets.MODEL, "cpu", dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def video(pipe, watching=None, **options):
    size = {"num_frames": 5, "height": 80, "width": 96, "num_inference_steps": 2}  # 60 tokens
    prompt, negative = pipe.encode_prompt(assets.PROMPT, max_sequence_length=16)
    options |= {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "output_type": "latent"}
    with watching or nullcontext():
        return pipe(**size, **options, generator=torch.Generator().manual_seed(0)).frames


def splittable(family, dtype=torch.bfloat16):
    """With a prompt of even length, as some split it too. In one, the second rank's keys are all masked."""
    tiny = build(family, dtype, **{"num_layers": 40} if family == "helios" else {})  # its plan names each block
    prompt = {
        "encoder_hidden_states": torch.randn(2, 512 if family == "wan_image" else 8, TEXT_DIM).to(dtype),
        "encoder_attention_mask": torch.arange(8) < torch.tensor([[8], [3]]),
    }
    return tiny._replace(inputs={name: prompt.get(name, value) for name, value in tiny.inputs.items()})


def split_run(family, world, ring):
    tiny = splittable(family)
    split_across_ranks(tiny.model, world, ring=ring)
    enable_xpu_sdp(tiny.model, backend="cpu")
    return tiny.run()


def refusal(action):
    try:
        action()
    except UserError as error:
        return str(error)
    return "not refused"


def generate_each_way(world):
    seen = {"shared": world.share(f"from {world.rank}")}
    for ring in RINGS[world.size]:
        pipe = pipeline()
        split_across_ranks(pipe, world, ring=ring)
        pipe.enable_xpu_sdp(backend="cpu")
        pytorch = CountPyTorchAttention()
        seen[ring] = {"video": video(pipe, pytorch), "calls": report(pipe).calls, "pytorch": pytorch.count}
        seen[ring]["tolerance"] = refusal(lambda pipe=pipe: pipe.enable_xpu_sdp(tolerance=0.05))
    return seen


def four_ranks(world):
    tiny = build("wan")  # two heads, so ring must take the other factor of two
    split_across_ranks(tiny.model, world)
    enable_xpu_sdp(tiny.model, backend="cpu")
    return generate_each_way(world) | {
        "uneven": refusal(tiny.run),
        "default": tiny.run(hidden_states=latents(frames=2).bfloat16()),
    }


def two_ranks(world):
    seen = generate_each_way(world)

    for ring in (1, 2):
        tiny = with_lora("wan")
        split_across_ranks(tiny.model, world, ring=ring)
        enable_xpu_sdp(tiny.model, backend="cpu")
        seen[ring]["gradients"] = gradients = torch.cat([x.flatten() for x in lora_gradients(tiny)])
        dist.all_reduce(gradients)

    seen |= {family: split_run(family, world, 1) for family in SPLITTABLE}
    seen["masked ring"] = refusal(lambda: split_run("ltx", world, 2))

    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    for name, config in {"ring": {"ring_degree": 2}, "ulysses": {"ulysses_degree": 2}}.items():
        pipe = pipeline()
        pipe.enable_xpu_sdp(backend="cpu")
        pipe.transformer.enable_parallelism(config=diffusers.ContextParallelConfig(**config))
        pipe.transformer.compile_repeated_blocks(backend="eager")
        seen[name] = video(pipe)

    for compile in (None, True):
        pipe = pipeline()
        split_across_ranks(pipe, world)
        with mock.patch.object(compiler, "BACKEND", "eager"):
            pipe.enable_xpu_acceleration(compile=compile)
            seen["accelerated", compile] = video(pipe), report(pipe).parts["blocks"].details["calls"]

    tiny = build("wan")
    enable_xpu_sdp(tiny.model, tolerance=0.05)
    split_across_ranks(tiny.model, world, ring=2)
    seen["late ring"] = refusal(tiny.run)

    tiny, budgets, plan = build("wan"), set(), Layer._plan
    Layer._plan = lambda *args: budgets.add(tuple(plan(*args)[0])) or plan(*args)
    split_across_ranks(tiny.model, world)
    enable_xpu_sdp(tiny.model, tolerance=0.05, backend="cpu")
    tiny.run()
    seen["budgets"] = sorted(budgets, key=str)

    enable_xpu_sdp(tiny.model)
    with mock.patch.object(check, "contest", wraps=check.contest) as contest:
        tiny.run()
    return seen | {"timed": contest.called, "choice": str(report(tiny.model))}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    seen = {}
    for size, function in ((2, two_ranks), (4, four_ranks)):
        codes, seen[size] = launch(function, size, tmp_path_factory.mktemp("ranks"))
        assert codes == [0] * size, seen[size][0]
    return seen


@pytest.fixture(scope="module")
def alone():
    pipe = pipeline()
    pipe.enable_xpu_sdp(backend="cpu")
    return video(pipe), video(pipeline(torch.float32))


@pytest.mark.parametrize(("size", "ring"), [(size, ring) for size, rings in RINGS.items() for ring in rings])
def test_ranks_give_the_single_process_result_in_our_kernel(size, ring, jobs, alone):
    for rank in jobs[size]:
        assert_as_accurate(rank[ring]["video"], *alone)
        assert torch.equal(rank[ring]["video"], jobs[size][0][ring]["video"])
        assert rank[ring]["calls"] == {"cpu": 2 * 2 * 6 * (ring + 1)}  # steps, guidance passes, blocks
        assert rank[ring]["pytorch"] == 0


@pytest.mark.parametrize("way", ["ring", "ulysses"])
def test_diffusers_own_switch_with_compiled_blocks(way, jobs, alone):
    assert_as_accurate(jobs[2][1][way], *alone)


@pytest.mark.parametrize("compile", [None, True])
def test_acceleration_across_ranks(compile, jobs, alone):
    (first, calls), (second, _) = (rank["accelerated", compile] for rank in jobs[2])
    assert_as_accurate(first, *alone)
    assert torch.equal(first, second)
    assert calls.get("compiled") == (2 * 2 * 6 if compile else None)


@pytest.mark.parametrize("ring", [1, 2])
def test_gradients(ring, jobs):
    stock, precise = (lora_gradients(with_lora("wan", dtype)) for dtype in (torch.bfloat16, torch.float32))
    assert_as_accurate(jobs[2][0][ring]["gradients"], *(torch.cat([x.flatten() for x in g]) for g in (stock, precise)))


@pytest.mark.parametrize("family", SPLITTABLE)
def test_other_families_under_ulysses(family, jobs):
    assert_as_accurate(jobs[2][1][family], splittable(family).run(), splittable(family, torch.float32).run())


def test_a_mask_is_refused_under_ring(jobs):
    assert "ring attention takes no mask" in jobs[2][1]["masked ring"]


def test_tolerance_sees_the_whole_grid_under_ulysses_and_is_refused_under_ring(jobs):
    for rank in jobs[2]:
        assert rank["budgets"] == [Budget(), Budget(0.05, (3, 5, 6))]
        assert rank[1]["tolerance"] == "not refused"
        assert "cannot be checked under ring" in rank[2]["tolerance"]
        assert "cannot be checked under ring" in rank["late ring"]


def test_rank_0_alone_chooses_the_back_end(jobs):
    assert [rank["timed"] for rank in jobs[2]] == [True, False]
    assert jobs[2][1]["choice"] == jobs[2][0]["choice"]
    assert {rank["shared"] for rank in jobs[4]} == {"from 0"}


def test_tokens_must_divide_among_the_ranks(jobs):
    assert "3 x 5 x 6 tokens do not divide among 4 devices" in jobs[4][0]["uneven"]
    assert jobs[4][0]["default"].shape == (2, 4, 2, 10, 12)


def die_mid_run(world):
    pipe = pipeline()
    split_across_ranks(pipe, world)
    pipe.enable_xpu_sdp(backend="cpu")
    video(pipe, callback_on_step_end=lambda *_: os._exit(9) if world.rank else {})


def test_a_rank_that_dies_ends_the_others_with_an_error(tmp_path):
    codes, (message, _) = launch(die_mid_run, 2, tmp_path)
    assert codes == [1, 9]
    assert "all_to_all" in message or "gloo" in message


def test_torchrun_writes_one_video_like_a_single_process(tmp_path, monkeypatch):
    generate = ["generate", assets.PROMPT, "--model", str(assets.MODEL), "--device", "cpu", "--backend", "cpu"]
    generate += ["--dtype", "bfloat16", "--frames", "5", "--height", "80", "--width", "96", "--steps", "2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = subprocess.run([*torchrun, "-m", "lightx2v_xpu", *generate], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("is split by Ulysses 2 x ring 1") == 1
    assert job.stdout.count("video.mp4") == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["video.json", "video.mp4"]

    assert main([*generate, "--output", "alone.mp4"]) == 0
    assert error(frames("video.mp4"), frames("alone.mp4")) < 0.02  # the encoder magnifies rounding


def frames(path):
    with av.open(path) as file:
        return torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)])


@pytest.mark.parametrize(
    ("family", "size", "ring", "message"),
    [
        ("hunyuan", 2, None, "cannot split HunyuanVideoTransformer3DModel"),
        ("cogvideox", 2, None, "cannot split CogVideoXTransformer3DModel"),
        ("ltx_2", 2, None, "cannot split LTX2VideoTransformer3DModel"),
        ("wan", 4, 1, "2 heads .* among 4 devices: use a ring degree of 2"),
        ("wan", 4, 3, "must divide the number of processes, 4; got 3"),
        ("wan", 1, 2, "must divide the number of processes, 1; got 2"),
        ("wan", 2, 0, "got 0"),
    ],
)
def test_refusals_come_before_any_exchange(family, size, ring, message):
    with pytest.raises(UserError, match=message):
        split_across_ranks(build(family).model, World(0, size, CPU), ring=ring)


def test_a_tolerance_under_ring_is_refused_without_weights():
    with torch.device("meta"):
        model, _ = wan()
    check_split(model, World(0, 2, CPU), tolerance=0.05)
    with pytest.raises(UserError, match="under ring attention"):
        check_split(model, World(0, 4, CPU), tolerance=0.05)


def test_one_process_needs_no_group():
    with ranks("cpu") as world:
        split_across_ranks(build("hunyuan").model, world)
        assert (world, world.share(7), dist.is_initialized()) == ((0, 1, CPU), 7, False)


def test_more_processes_than_devices(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(dist, "is_backend_available", lambda name: name == "xccl")
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    with pytest.raises(UserError, match="4 processes need 4 xpu devices; this machine has 2"), ranks("xpu"):
        pass
    with pytest.raises(UserError, match="cannot join several cuda devices"), ranks("cuda"):
        pass
