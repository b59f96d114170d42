"""The training loop: Muon for hidden weights and Adam for the rest, each step one CUDA graph."""

import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

Loss = Callable[[], Tensor]
"""Draws a batch and returns a vector of terms to be summed. On a GPU it must not touch the host."""

WARM_UP, COOL_DOWN = 0.02, 0.6  # shares of a stage
REPORT_EVERY = 50
THIN = 48  # Muon takes weights with more inputs than this, and Adam the rest


class Length(NamedTuple):
    """A stage ends after this many steps or seconds, whichever comes first."""

    steps: float = math.inf
    seconds: float = math.inf


class Optimiser:
    """Muon (Jordan et al., 2024), orthogonalising all the weights of one shape in one batch."""

    def __init__(self, model: nn.Module, muon_rate: float, adam_rate: float) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.groups: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for p in self.parameters:
            shape = len(p), p.numel() // len(p)
            (self.groups[shape] if shape[0] > 1 and shape[1] > THIN else others).append(p)
        device = self.parameters[0].device
        self.momenta = {shape: torch.zeros(len(group), *shape, device=device) for shape, group in self.groups.items()}
        self.rate = torch.zeros((), device=device)
        self.adam_rate, self.muon_ratio = adam_rate, muon_rate / adam_rate
        self.adam = torch.optim.Adam(others, self.rate, (0.9, 0.99), fused=True, capturable=self.rate.is_cuda)

    def set_progress(self, progress: float) -> None:
        self.rate.fill_(self.adam_rate * min(progress / WARM_UP, 1, (1 - progress) / COOL_DOWN))

    def step(self, loss: Loss) -> Tensor:
        terms = loss()
        terms.sum().backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
            self.adam.step()
            for (rows, columns), group in self.groups.items():
                gradient = torch.stack([p.grad.flatten(1) for p in group if p.grad is not None])
                momentum = self.momenta[rows, columns].lerp_(gradient, 0.05)
                update = _orthogonalise(gradient.lerp_(momentum, 0.95)).float() * max(1, rows / columns) ** 0.5
                update += 0.02 * torch.stack([p.flatten(1) for p in group])  # weight decay
                update = (update * (self.muon_ratio * self.rate)).contiguous()
                torch._foreach_sub_(group, [u.view_as(p) for u, p in zip(update, group, strict=True)])
        for p in self.parameters:
            p.grad = None
        return terms.detach()

    def prepare(self, loss: Loss) -> Callable[[], Tensor]:
        """A function that takes one step on `loss`. Call this while the rate is still zero."""
        if not self.rate.is_cuda:
            return lambda: self.step(loss)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # compilation and cuDNN's search cannot be captured
                self.step(loss)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            terms = self.step(loss)

        def replay() -> Tensor:
            graph.replay()
            return terms

        return replay

    def run(self, steps: Iterator[Tensor], length: Length) -> None:
        """Advance `steps`, which takes a step and yields its loss, through one rise and fall of the rate."""
        start, recent = time.monotonic(), []
        for step in itertools.count(1):
            elapsed = time.monotonic() - start
            progress = max(step / (length.steps + 1), elapsed / length.seconds)
            if progress >= 1:
                break
            self.set_progress(progress)
            recent.append(next(steps).clone())
            if step % REPORT_EVERY == 0:
                mean = torch.stack(recent[-4 * REPORT_EVERY :]).mean(0)
                if not mean.isfinite().all():
                    raise FloatingPointError(f"the loss is {mean.tolist()} at step {step}")
                if step % (10 * REPORT_EVERY) == 0:
                    log.info("step %d, %.0f s, loss %s", step, elapsed, " ".join(f"{x:.4f}" for x in mean.tolist()))
        log.info("done: %d steps in %.0f s", step - 1, elapsed)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1, by Muon's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
