"""Which noise levels the steps visit, and which solver goes from one to the next."""

import inspect
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from lightx2v_xpu.errors import UserError

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("FlowMatchEulerDiscreteScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", FLOW),
    "dpm++": ("DPMSolverMultistepScheduler", FLOW),
    "lcm": ("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
}
"""diffusers' class for each, and its configuration."""
HIGHEST_FOR_MULTISTEP = 1 - 1e-6
"""These solvers take the logarithm of 1 - sigma."""


def is_flow(scheduler: Any) -> bool:
    """Whether the model predicts the straight line from a picture to its noise."""
    return "Flow" in type(scheduler).__name__ or scheduler.config.get("prediction_type") == "flow_prediction"


def check_replaceable(scheduler: Any) -> None:
    name = type(scheduler).__name__
    known = any(name == each for each, _ in SCHEDULERS.values())
    if not (known and is_flow(scheduler)) or scheduler.config.get("invert_sigmas"):
        raise UserError(f"This model needs its own scheduler ({name}), so you cannot set the scheduler or the sigmas.")


def shifted(scheduler: Any, shift: float) -> Any:
    """A copy whose schedule leans by `shift` towards the noisy steps."""
    config = scheduler.config
    key = next((key for key in ("flow_shift", "shift") if key in inspect.signature(type(scheduler)).parameters), None)
    overrides = ("use_dynamic_shifting", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
    if key is None or any(map(config.get, overrides)) or (key == "flow_shift" and not config.get("use_flow_sigmas")):
        raise UserError(f"This model's scheduler ({type(scheduler).__name__}) has no fixed shift to set.")
    check_shift(shift)
    return type(scheduler).from_config(config, **{key: shift})


def check_shift(shift: Any) -> None:
    if not (isinstance(shift, Real) and 0 < float(shift) < math.inf):
        raise UserError(f"The shift must be above 0; got {shift}.")


def solver(own: Any, name: str | None, levels: Sequence[float] | None) -> Any:
    """The scheduler `name`, or one like `own`, that visits exactly `levels`, or else those that `own` would."""
    import diffusers

    if name:
        base, config = getattr(diffusers, SCHEDULERS[name][0]), SCHEDULERS[name][1]
    else:
        base, config = type(own), {key: own.config[key] for key in inspect.signature(type(own)).parameters}
        config |= {"use_dynamic_shifting": False}
    highest = HIGHEST_FOR_MULTISTEP if "Multistep" in base.__name__ else 1.0

    class Solver(base):  # type: ignore[misc, valid-type]
        def set_timesteps(
            self,
            num_inference_steps: int | None = None,
            device: Any = None,
            sigmas: Any = None,
            mu: float | None = None,
            timesteps: Any = None,
        ) -> None:
            if levels is None:
                asked = {"sigmas": sigmas, "mu": mu, "timesteps": timesteps}
                own.set_timesteps(num_inference_steps, **{key: each for key, each in asked.items() if each is not None})
            visited = own.sigmas[:-1].tolist() if levels is None else levels
            super().set_timesteps(len(visited), device)  # for its state, dtypes and devices
            exact = torch.tensor([*visited, 0], dtype=torch.float64).clamp(max=highest)
            self.sigmas: torch.Tensor = exact.to(self.sigmas)
            self.timesteps: torch.Tensor = (exact[:-1] * self.config.num_train_timesteps).to(self.timesteps)

    Solver.__name__ = base.__name__
    made = Solver(**config | {"num_train_timesteps": own.config.num_train_timesteps})
    # Pipelines work their shift out from entries of the scheduler's configuration.
    read = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    made.register_to_config(**{key: own.config[key] for key in read if key in own.config})
    return made
