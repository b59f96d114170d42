"""The node as ComfyUI lists it: a model and a tolerance in, a model out."""

from typing import Any

from lightx2v_xpu.attention.checks import check_tolerance
from lightx2v_xpu.comfyui.override import KEY, Override

HOOK = "optimized_attention_override"
AROUND_SAMPLING = "outer_sample"


class AttentionNode:
    CATEGORY = "model/patch"
    DESCRIPTION = (
        "Runs the model's attention on the fastest kernel that passes its check on this device. "
        "After each sampling, the log says what ran."
    )
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "Relative error allowed in each attention call. 0 is exact; 0.05 to 0.1 is faster on long videos."
        tolerance = {"default": 0.0, "min": 0.0, "max": 0.99, "step": 0.01, "tooltip": tooltip}
        return {"required": {"model": ("MODEL",), "tolerance": ("FLOAT", tolerance)}}

    def patch(self, model: Any, tolerance: float) -> tuple[Any]:
        check_tolerance(tolerance)
        patched = model.clone()
        options = patched.model_options["transformer_options"]
        options[HOOK] = options[KEY] = override = Override(model.model, tolerance, options.get(HOOK))
        patched.remove_wrappers_with_key(AROUND_SAMPLING, KEY)
        patched.add_wrapper_with_key(AROUND_SAMPLING, KEY, override.sample)
        return (patched,)
