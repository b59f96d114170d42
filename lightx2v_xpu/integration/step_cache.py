"""Skipped steps: a hook around each denoiser's forward, which follows the pipeline call under way."""

import inspect
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightx2v_xpu.integration import private, running
from lightx2v_xpu.integration.hooks import Hook, attach, detach, find
from lightx2v_xpu.integration.part import PartReport
from lightx2v_xpu.integration.targets import denoisers
from lightx2v_xpu.presets import Options
from lightx2v_xpu.steps import Skipper, Tally

# By diffusers' conventions, the arguments that move with the steps. All the others are conditioning.
MOVING = re.compile(r".*(timestep|sigma).*|(audio_)?hidden_states|sample|x")
UNSEEN = "no pass seen yet; it needs a pipeline's call, without gradients, of a model that is not compiled whole"


class StepCache(Hook):
    depth = -10

    def __init__(self, model: nn.Module, limit: float) -> None:
        self.limit = limit
        self.tally, self.started = Tally(obstacle=UNSEEN), 0.0
        """Of the latest video."""
        self._parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]

    def around(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compute = partial(inner, *args, **kwargs)
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or (run := running.current()) is None:
            return compute()
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if given.get("timestep") is None or not run.steps:
            return compute()
        timestep = torch.as_tensor(given["timestep"])
        run.advance(timestep)
        if self not in run.state:
            self.tally, self.started = run.state.setdefault(Tally, Tally()), time.time()
            agree = partial(_all_ranks, private.context_group(module), timestep.device)
            run.state[self] = Skipper(_levels(run), self.limit, self.tally, agree)
        conditioning = {name: _shapes(x) if MOVING.fullmatch(name) else x for name, x in given.items()}
        return run.state[self](run.index, conditioning, compute)


def enable(target: Any, options: Options) -> None:
    disable(target)
    for model in denoisers(target).values() if options.step_cache else ():
        attach(model, StepCache(model, options.step_cache))


def disable(target: Any) -> None:
    for model in denoisers(target).values():
        detach(model, StepCache)


def describe(target: Any) -> PartReport | None:
    hooks = [hook for model in denoisers(target).values() if (hook := find(model, StepCache))]
    if not hooks:
        return None
    latest = max(hooks, key=lambda hook: hook.started)
    tally, limit = latest.tally, latest.limit
    skipped, steps = sorted(set(tally.skipped)), len({*tally.computed, *tally.skipped})
    details: dict[str, Any] = {"limit": limit, "steps": steps, "skipped": skipped, "passes": len(tally.computed)}
    if not skipped:
        return PartReport(False, tally.obstacle or f"none of the last video's steps was within {limit:g}", details)
    summary = f"skipped {len(skipped)} of the last video's {steps} steps"
    if tally.errors:
        details |= {"median_error": statistics.median(tally.errors), "worst_error": max(tally.errors)}
        summary += ", with a measured error of {median_error:.3f} (worst {worst_error:.3f})".format(**details)
    return PartReport(True, f"{summary}; the limit is {limit:g}", details)


def _levels(run: running.Run) -> list[float]:
    """Of the steps that the pipeline takes: from a video, it starts partway through the scheduler's."""
    sigmas = getattr(run.scheduler, "sigmas", None)
    whole = sigmas is not None and len(sigmas) == run.steps + 1
    levels = sigmas.tolist() if whole else [*run.scheduler.timesteps.tolist(), -1]  # type: ignore[union-attr]
    return levels[-1 - (getattr(run.pipeline, "num_timesteps", None) or run.steps) :]


def _shapes(argument: Any) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in private.leaves(argument) if isinstance(x, Tensor)]


def _all_ranks(group: Any, device: torch.device, wish: bool) -> bool:
    """A rank that skipped alone would leave the others waiting for it inside the model."""
    if group is None:
        return wish
    vote = torch.tensor(int(wish), device=device)
    dist.all_reduce(vote, dist.ReduceOp.MIN, group)
    return bool(vote)
