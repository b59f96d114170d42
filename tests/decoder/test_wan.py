import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightx2v_xpu.decoder import activation, forms
from lightx2v_xpu.decoder.activation import Fused, Plain
from lightx2v_xpu.decoder.convolution import Doubling
from lightx2v_xpu.decoder.forms import Form, FusedForm
from lightx2v_xpu.decoder.winograd import TRANSFORMS
from tests.decoder.vaes import psnr, wan_vae

pytestmark = pytest.mark.usefixtures("no_gradients")
DEVICE = torch.empty(0, device=torch.accelerator.current_accelerator(True) or "cpu").device
needs_triton = pytest.mark.skipif(bool(FusedForm().missing(DEVICE)), reason=str(FusedForm().missing(DEVICE)))


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def decode(vae, latents, form):
    """The frames before the VAE unpacks and clamps them, from `form` and from stock."""
    fast, past, cache = form.wan(vae.decoder), {}, [None] * 99
    ours = [fast(latent[0], past) for latent in latents.split(1, 2)]
    stock = [vae.decoder(latent, cache, [0], at == 0)[0] for at, latent in enumerate(latents.split(1, 2))]
    return torch.cat(ours, 1), torch.cat(stock, 1)


@pytest.mark.parametrize("version", ["2.1", "2.2"])
@pytest.mark.parametrize(
    ("form", "device", "least"),
    [
        (Form(torch.float32), "cpu", 110),
        (Form(torch.float32, winograd=True), "cpu", 110),
        (Form(torch.float16), DEVICE, 55),
        pytest.param(FusedForm(), DEVICE, 55, marks=needs_triton),
    ],
    ids=["fp32", "fp32 winograd", "fp16", "fp16 fused"],
)
def test_each_form_gives_stocks_frames(monkeypatch, version, form, device, least):
    monkeypatch.setattr(activation, "CACHED", 1000 // torch.get_num_threads())  # several strips, the last one ragged
    assert psnr(*decode(wan_vae(version, device), torch.randn(1, 4, 3, 2, 3, device=device), form)) > least


@given(st.sampled_from(list(TRANSFORMS)), st.integers(0, 2**31))
def test_a_transform_is_the_convolution(frames, seed):
    rng = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(size, generator=rng, dtype=torch.float64) for size in (frames + 2, 3))
    spread, taps, mix = (torch.tensor(matrix, dtype=torch.float64) for matrix in TRANSFORMS[frames])
    torch.testing.assert_close(mix @ ((spread @ x) * (taps @ weight)), x.unfold(0, 3, 1) @ weight)


@given(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 3, 8]))
def test_doubling_is_upsampling_and_then_the_convolution(frames, height, width, channels):
    conv, x = nn.Conv2d(4, channels, 3, padding=1), torch.randn(frames, height, width, 4)
    exact = conv(F.interpolate(x.movedim(-1, 1), scale_factor=2, mode="nearest-exact")).movedim(1, -1)
    torch.testing.assert_close(Doubling(conv, torch.float32)(x), exact)


@needs_triton
@pytest.mark.parametrize("arithmetic", [Plain(), Fused()], ids=["plain", "fused"])
def test_the_norm_survives_zeros_and_large_values_and_passes_overflow_on(arithmetic):
    x = torch.zeros(2, 1, 3, 24, dtype=torch.float16, device=DEVICE)
    x[:, :, 1], x[:, :, 2, 0] = 6e4, torch.inf
    past = torch.zeros_like(x)
    arithmetic.spread(x, x.new_ones(24), past, TRANSFORMS[2].spread)
    zeros, large, overflowed = past[-1, 0]
    assert not zeros.any()
    torch.testing.assert_close(large, F.silu(x.new_ones(24)))
    assert overflowed.isnan().any()


@needs_triton
def test_the_check_passes_the_kernel_and_fails_one_that_forgets_the_past(monkeypatch):
    assert forms.WAN.check(FusedForm(), torch.float16, DEVICE).fault is None
    spread = Fused.spread
    monkeypatch.setattr(Fused, "spread", lambda self, x, gamma, past, rows: spread(self, x, gamma, past.clone(), rows))
    assert "wrong values" in forms.WAN.check(FusedForm(), torch.float16, DEVICE).fault


def test_the_doctors_example_times_a_layer():
    ((_, trial),) = forms.WAN.examples(torch.device("cpu"), full=False)
    seconds, faults, _ = trial(["fp32", "torch"])
    assert (set(seconds), faults) == ({"fp32", "torch"}, {})
