"""The fast decode: a hook on a VAE's `decode`, which still does its own slicing, tiling and offloading."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightx2v_xpu import choice
from lightx2v_xpu.decoder import forms, trial, wan
from lightx2v_xpu.decoder.casting import Casting
from lightx2v_xpu.decoder.forms import Form
from lightx2v_xpu.integration import running, transfer
from lightx2v_xpu.integration.hooks import Hook, attach, detach, find, watched_by_others, wrapped_by_others
from lightx2v_xpu.integration.part import PartReport
from lightx2v_xpu.integration.targets import denoisers
from lightx2v_xpu.presets import Options

REDONE = "redone in fp32, since 16 bits overflowed"
# diffusers holds the frames so far twice while it appends a chunk, and again while it clamps them.
OUTPUT_COPIES = 2
WAN_MODULE = "diffusers.models.autoencoders.autoencoder_kl_wan"


class FastDecode(Hook):
    method = "decode"

    def __init__(self, in_fp32: bool) -> None:
        self.in_fp32 = in_fp32
        self.decodes: Counter[str] = Counter()
        """By the form that served, or the reason that none did."""
        self.missing: list[str] = []
        """The forms that this machine lacks, and why."""

    def around(self, module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(*args, **kwargs)
        latents: Any = args[0] if args else kwargs.get("z")
        reason = self._obstacle(module, latents)
        if reason is None:
            others = {name: value for name, value in kwargs.items() if name != "z"}
            decode = Decode(module, lambda z: inner(z, *args[1:], **others))
            name, reason = decode.choose(latents)
        if reason is not None:
            self.decodes[f"stock ({reason})"] += 1
            return inner(*args, **kwargs)
        kernels = decode.operation.kernels(latents.device)
        self.missing = [f"not {each}: {why}" for each, form in kernels.items() if (why := form.missing(latents.device))]
        result = decode(latents, kernels[name])
        if not trial.finite(result[0]) and trial.finite(latents):
            del result
            name, result = REDONE, decode.in_fp32(latents)
        self.decodes[name] += 1
        return result

    def _obstacle(self, vae: Any, latents: Any) -> str | None:
        if run := running.current():
            self.in_fp32 = _in_fp32(run.pipeline)
        if self.in_fp32:
            return "the pipeline is in float32"
        if not (isinstance(latents, Tensor) and latents.ndim == 5 and latents.numel()):
            return "the latents are not a video's"
        if latents.device.type not in ("cpu", "cuda", "xpu"):
            return f"it has no form for {latents.device.type}"
        if torch.is_grad_enabled() and any(each.requires_grad for each in (latents, *vae.decoder.parameters())):
            return "gradients are on"
        if torch.is_autocast_enabled(latents.device.type) or latents.dtype == torch.float64:
            return "it runs under autocast or in float64"
        return None


class Decode:
    """One call of a VAE's `decode`, for any latents and in any form."""

    def __init__(self, vae: Any, stock: Callable[[Tensor], Any]) -> None:
        self.vae, self.stock = vae, stock
        self.operation = forms.WAN if _is_plain_wan(vae) else forms.ANY

    def __call__(self, latents: Tensor, form: Form) -> Any:
        if self.operation is forms.WAN:
            return self._within(_chunks(self.vae.decoder, form), latents)
        narrows = self.vae.dtype == torch.float32  # A VAE that was loaded in 16 bits may need their range.
        return self._within(Casting(form.dtype if narrows else None, form.channels_last), latents)

    def in_fp32(self, latents: Tensor) -> Any:
        if self.operation is forms.WAN:  # in half the memory of stock
            return self(latents, forms.FP32)
        return self._within(Casting(torch.float32), latents)

    def _within(self, setting: AbstractContextManager[Any], latents: Tensor) -> Any:
        try:
            with setting:
                result = self.stock(latents)
        finally:
            getattr(self.vae, "clear_cache", tuple)()
        frames = result[0].to(latents.dtype).contiguous()
        if isinstance(result, tuple):
            return (frames, *result[1:])
        result.sample = frames
        return result

    def choose(self, latents: Tensor) -> choice.Choice:
        vae = self.vae
        config = {**vae.config, "_use_default_values": None}  # whose order differs from one process to the next
        digest = hashlib.sha256(repr(sorted(config.items())).encode()).hexdigest()[:8]
        kind = f"{type(vae).__name__} {digest}, {vae.dtype}"
        return choice.choose(self.operation, latents.device, kind, [torch.float16], partial(self._race, latents))

    def _race(self, latents: Tensor, names: list[str]) -> choice.Standings:
        vae, kernels = self.vae, self.operation.kernels(latents.device)
        if self.operation is forms.ANY and vae.dtype != torch.float32:  # only the layout is left to change
            names = ["channels-last", choice.TORCH]
        decodes = {name: lambda z, form=kernels[name]: self(z, form)[0] for name in names[:-1]}
        compression = getattr(vae, "spatial_compression_ratio", None) or 8
        patch = trial.patch(latents, compression, sum(map(Tensor.numel, vae.decoder.parameters())))

        def exact(z: Tensor) -> Tensor:
            return self._within(nullcontext() if vae.dtype == torch.float32 else Casting(torch.float32), z.float())[0]

        with _untiled(vae):
            return trial.race(decodes | {choice.TORCH: lambda z: self.stock(z)[0]}, exact, patch)


class Chunks(Hook):
    """Answers for a `WanDecoder3d` during one decode. The past lives in its cache, which the VAE clears."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.fast: wan.WanDecoder | None = None

    def around(self, module: Any, inner: Callable[..., Any], /, x: Tensor, feat_cache: list[Any], **_: Any) -> Tensor:
        self.fast = self.fast or self.form.wan(module)  # Offloaded weights have only now arrived.
        feat_cache[0] = feat_cache[0] or [{} for _ in x]
        frames = [self.fast(latent, past) for latent, past in zip(x, feat_cache[0], strict=True)]
        return torch.stack(frames).to(x.dtype, memory_format=torch.contiguous_format)


def enable(target: Any, options: Options) -> None:
    if (vae := _vae(target)) is not None:
        attach(vae, FastDecode(in_fp32=vae is not target and _in_fp32(target)))
        transfer.enable(target)


def disable(target: Any) -> None:
    if (vae := _vae(target)) is not None:
        detach(vae, FastDecode)
        transfer.disable(target)


def describe(target: Any) -> PartReport | None:
    if (vae := _vae(target)) is None or (hook := find(vae, FastDecode)) is None:
        return None
    counts = [f"{count} decode{'s' * (count > 1)} {how}" for how, count in hook.decodes.items()]
    summary = "; ".join(counts + hook.missing) or "nothing decoded yet"
    active = any(not how.startswith("stock") for how in hook.decodes)
    return PartReport(active, summary, {"decodes": dict(hook.decodes)})


def footprint(vae: Any, frames: int, height: int, width: int) -> int | None:
    """The peak bytes of an untiled decode, beyond the VAE's weights. None unless Wan's fast decoder will serve it."""
    hook = find(vae, FastDecode)
    if hook is None or hook.in_fp32 or not _is_plain_wan(vae):
        return None
    if hook.decodes and all(how.startswith("stock") for how in hook.decodes):
        return None
    working = wan.working_elements(vae.decoder, height * width // vae.spatial_compression_ratio**2)
    return working * torch.float16.itemsize + OUTPUT_COPIES * 3 * frames * height * width * vae.dtype.itemsize


def _vae(target: Any) -> Any:
    vae = target if isinstance(target, nn.Module) else getattr(target, "vae", None)
    return vae if all(hasattr(vae, name) for name in ("decode", "decoder", "config", "dtype")) else None


def _in_fp32(pipeline: Any) -> bool:
    """Wan's VAE is always loaded in fp32, so the denoisers tell what the user asked for."""
    return all(getattr(model, "dtype", None) == torch.float32 for model in denoisers(pipeline).values())


def _is_plain_wan(vae: Any) -> bool:
    """`WanDecoder` calls none of the layers, so none may be replaced, hooked, or offloaded by itself."""
    if not type(vae).__module__ == type(vae.decoder).__module__ == WAN_MODULE:
        return False
    return all(
        type(layer).__module__.startswith((WAN_MODULE, "torch.nn.modules."))
        and not (wrapped_by_others(layer) or watched_by_others(layer))
        and not (isinstance(layer, nn.Dropout) and layer.training and layer.p)
        for child in vae.decoder.children()
        for layer in child.modules()
    )


@contextmanager
def _chunks(decoder: nn.Module, form: Form) -> Iterator[None]:
    attach(decoder, Chunks(form))
    try:
        yield
    finally:
        detach(decoder, Chunks)


@contextmanager
def _untiled(vae: Any) -> Iterator[None]:
    tiled = getattr(vae, "use_tiling", False)
    if tiled:
        vae.use_tiling = False
    try:
        yield
    finally:
        if tiled:
            vae.use_tiling = True
