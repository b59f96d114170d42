"""A whole forward pass: stock and ours, eager and with compiled blocks."""

from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from lightx2v_xpu.bench import inputs, wan
from lightx2v_xpu.bench.cases import Case
from lightx2v_xpu.bench.figures import Row, Settings, relative_error, timed, with_peak
from lightx2v_xpu.choice.timing import Rival
from lightx2v_xpu.integration import enable_xpu_sdp, report


def _forward(model: Any, arguments: dict[str, Any]) -> Tensor:
    out: Tensor = model(**arguments).sample
    return out


def measure_step(case: Case, settings: Settings) -> list[Row]:
    """A row for each variant, against stock eager. Errors are differences from its output."""
    assert case.grid
    device = settings.device
    stock = wan.transformer(device, inputs.DTYPES[case.dtype], num_layers=case.layers)
    if case.inputs == "video":
        wan.substitute(stock, *inputs.qkv(case, device))
    names = ("stock+compile", "ours", "ours+compile") if case.compiled else ("ours",)
    models = {"stock": stock} | {name: wan.sharing_weights(stock) for name in names}
    arguments = wan.forward_inputs(stock, case.grid)
    rivals = {name: Rival(partial(_forward, model, arguments)) for name, model in models.items()}
    for name in names:
        if name.startswith("ours"):
            enable_xpu_sdp(models[name], tolerance=case.tolerance, backend=settings.backend)
        if name.endswith("compile"):
            models[name].compile_repeated_blocks(fullgraph=True)
        rivals[name].call()

    measured = {name: with_peak(rival, device) for name, rival in rivals.items()}
    figures = timed(rivals, {}, settings)
    for name, (out, peak) in measured.items():
        figures[name].peak_mb = peak
        figures[name].error = relative_error(out, measured["stock"][0])
    served = {name: _served(models[name]) if name.startswith("ours") else {"backend": "torch"} for name in names}
    return [Row(case, figures[name], figures["stock"], served[name]) for name in names]


def _served(model: Any) -> dict[str, Any]:
    found = report(model)
    served = {"backend": "+".join(found.calls), "reason": "; ".join(found.reasons) or None}
    if densities := [layer.density for layer in found.layers if layer.density is not None]:
        precisions = {precision for layer in found.layers for precision in layer.precisions}
        return served | {"density": fmean(densities), "precision": "/".join(sorted(precisions))}
    return served
