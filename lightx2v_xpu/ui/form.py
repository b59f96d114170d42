"""The page's inputs: their layout, what they ask for, and filling them from a record."""

import json
import re
from pathlib import Path
from typing import Any

import gradio as gr

from lightx2v_xpu import assets, families, presets
from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import SCHEDULERS, Settings, origin_of, random_seed, read_image, recipes_for, settings_from
from lightx2v_xpu.generation.recipes import recipe_for
from lightx2v_xpu.generation.settings import IMAGES
from lightx2v_xpu.integration.acceleration import options_of

EXAMPLES = (
    "A red fox trots through fresh snow at dawn, the camera tracking low beside it",
    "Waves roll over black volcanic sand, seen from above in slow motion",
    "A paper boat drifts down a rainy street at night, neon signs reflected in the water",
)
FRAMES = dict(zip(IMAGES, ("First frame", "Last frame"), strict=True))
NUMBERS = ("width", "height", "frames", "steps", "guidance", "fps", "seed", "shift", "sigmas")
"""Typed as text: Gradio's number fields turn an empty one into 0, and cannot hold every seed."""
PARTS = ("tolerance", "int8", "step_cache")
INSTANT: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "private"}


class Form:
    """An empty field takes the recipe's value or the model's, which it shows in grey."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._start = options_of(pipe) or presets.Options()
        self._origin = origin_of(pipe)
        self._loras = self._origin.get("loras", [])
        self.fields: dict[str, Any] = {}
        self.weights: list[Any] = []
        self._lay_out_subject()
        self.fields["preset"] = gr.Radio(
            list(presets.PRESETS),
            value=self._start.preset,
            label="Preset",
            info="Exact differs from stock by rounding only. The others trade a small, checked error for speed.",
            elem_id="preset",
        )
        with gr.Row():
            self.generate = gr.Button("Generate", variant="primary", scale=2, min_width=120)
            self.compare = gr.Button("Compare", min_width=110)
        with gr.Accordion("Settings", open=False, elem_classes="flat"):
            self._lay_out_settings()
        with gr.Accordion("Parts of the preset", open=False, elem_classes="flat"):
            self._lay_out_parts()

    @property
    def inputs(self) -> set[Any]:
        return {*self.fields.values(), *self.weights}

    def settings(self, given: dict[Any, Any]) -> Settings:
        values = {name: given[field] for name, field in self.fields.items() if name not in ("preset", *PARTS)}
        values = {name: value for name, value in values.items() if value not in (None, "")}
        values |= {name: read_image(values[name]) for name in IMAGES if name in values}
        values |= {name: _numbers(name, values[name]) for name in NUMBERS if name in values}
        if values.get("seed") is None:
            values["seed"] = random_seed()
        if self.weights:
            values["lora_weights"] = [given[field] for field in self.weights]
        return Settings(values.pop("prompt", ""), **values)

    def acceleration(self, given: dict[Any, Any]) -> dict[str, Any]:
        chosen = {name: given[self.fields[name]] for name in ("preset", *PARTS)}
        return vars(presets.resolve(**chosen, compile=self._start.compile, backend=self._start.backend))

    def fill(self, record: dict[str, Any], folder: Path) -> tuple[dict[Any, Any], list[str]]:
        """Updates for the fields, and what of `record` they cannot repeat."""
        values = {name: record.get(name) for name in self.fields}
        lost = [name for name in ("model", "transformer") if record.get(name) != self._origin.get(name)]
        if values["recipe"] not in (None, *recipes_for(self._pipe)):
            values["recipe"] = None
            lost.append("recipe")
        own = recipe_for(self._pipe, values["recipe"]).settings
        values |= {name: None for name in own if _text(values.get(name)) == _text(own[name])}
        values |= {name: _text(values[name]) for name in (*NUMBERS, "recipe", "scheduler")}
        if values["preset"] not in presets.PRESETS:
            values["preset"] = "exact"
        values |= {name: values[name] or 0 for name in PARTS} | {"int8": bool(record.get("int8_products"))}
        for name, label in FRAMES.items():
            values[name] = _kept_image(record, name, folder) if self.fields[name].visible else None
            if record.get(name) and not values[name]:
                lost.append(label.lower())
        updates = {self.fields[name]: _update(self.fields[name], value) for name, value in values.items()}
        for name, text in self._placeholders(values["recipe"]).items():
            updates[self.fields[name]]["placeholder"] = text
        loras = record.get("loras", [])
        if [_identity(lora) for lora in loras] == [_identity(lora) for lora in self._loras]:
            updates |= {field: _update(field, lora["weight"]) for field, lora in zip(self.weights, loras, strict=True)}
        else:
            lost.append("LoRAs")
        return updates, lost

    def _lay_out_subject(self) -> None:
        bundled = families.is_bundled(self._pipe)
        examples = assets.EXAMPLES[: len(EXAMPLES)] if bundled else EXAMPLES
        info = _vocabulary() if bundled else None
        prompt = self.fields["prompt"] = gr.Textbox(examples[0], label="Prompt", lines=3, info=info)
        with gr.Row(elem_id="examples"):
            for example in examples:
                button = gr.Button(example, size="sm", min_width=300)
                button.click(None, button, prompt, js="text => text")
        takes = families.takes_image(self._pipe), families.takes_last_image(self._pipe)
        with gr.Row(visible=any(takes)):
            for (name, label), visible in zip(FRAMES.items(), takes, strict=True):
                self.fields[name] = gr.Image(
                    label=label,
                    type="filepath",
                    format="png",
                    image_mode=None,
                    sources=["upload", "clipboard"],
                    buttons=[],
                    placeholder="Drop an image, or click",
                    height=180,
                    min_width=140,
                    visible=visible,
                    elem_id=name,
                )

    def _lay_out_settings(self) -> None:
        fields, recipes, hints = self.fields, recipes_for(self._pipe), self._placeholders("")
        locked = families.locked(self._pipe)

        def number(name: str, label: str | None = None) -> None:
            shown = {"label": label or name.capitalize(), "placeholder": hints[name]}
            fields[name] = gr.Textbox(**shown, interactive=name not in locked, max_lines=1, min_width=70)

        def choice(name: str, label: str, choices: Any, **options: Any) -> None:
            choices = [("default", ""), *choices]
            fields[name] = gr.Dropdown(choices, value="", label=label, filterable=False, min_width=120, **options)

        described = [(f"{name}: {recipe.description}", name) for name, recipe in recipes.items()]
        choice("recipe", "Recipe", described, visible=bool(recipes))
        with gr.Row():
            number("width")
            number("height")
            number("frames")
        with gr.Row():
            number("steps")
            number("guidance")
            number("fps", "FPS")
        number("seed")
        for lora in self._loras:
            expert = {"transformer": " (high noise)", "transformer_2": " (low noise)"}.get(lora["target"], "")
            low, high = min(0, lora["weight"]), max(2, lora["weight"])
            self.weights.append(gr.Slider(low, high, lora["weight"], step=0.05, label=f"{lora['source']}{expert}"))
        fields["negative_prompt"] = gr.Textbox(
            label="Negative prompt", info="It needs guidance above 1.", visible="negative_prompt" not in locked
        )
        with gr.Row():
            choice("scheduler", "Scheduler", list(SCHEDULERS))
            number("shift")
        number("sigmas")

        def show_defaults(recipe: str) -> dict[Any, Any]:
            return {fields[name]: gr.update(placeholder=text) for name, text in self._placeholders(recipe).items()}

        fields["recipe"].input(show_defaults, fields["recipe"], [fields[name] for name in hints], **INSTANT)

    def _lay_out_parts(self) -> None:
        fields, start = self.fields, self._start

        def slider(name: str, label: str, info: str) -> None:
            value = getattr(start, name)
            fields[name] = gr.Slider(0, max(0.2, value), value, step=0.01, label=label, info=info, buttons=[])

        def int8(options: presets.Options) -> bool:
            return bool(self._origin.get("int8") if options.int8 is None else options.int8)

        slider("tolerance", "Tolerance", "Relative error allowed in each attention call.")
        slider("step_cache", "Step cache", "Relative error allowed at a skipped step.")
        fields["int8"] = gr.Checkbox(int8(start), label="8-bit products in the linear layers")
        # In the browser, so that a click on Generate cannot come between a preset and its parts.
        parts = {name: [each.tolerance, int8(each), each.step_cache] for name, each in presets.PRESETS.items()}
        script = f"name => ({json.dumps(parts)})[name]"
        fields["preset"].input(None, fields["preset"], [fields[name] for name in PARTS], js=script)

    def _placeholders(self, recipe: str | None) -> dict[str, str]:
        own: dict[str, Any] = families.defaults(self._pipe) | {
            "shift": self._origin.get("shift"),
            "seed": "a new one each time",
        }
        own |= recipe_for(self._pipe, recipe or None).settings
        if "sigmas" in own:
            own["steps"] = len(own["sigmas"])
        if families.takes_image(self._pipe):
            own |= {"width": "auto", "height": "auto"}
        return {name: _text(own.get(name)) or "default" for name in NUMBERS}


def _update(field: Any, value: Any) -> dict[str, Any]:
    """A slider refuses a value beyond its ends, which the command line may have been given."""
    if isinstance(field, gr.Slider):
        return gr.update(value=value, minimum=min(field.minimum, value), maximum=max(field.maximum, value))
    return gr.update(value=value)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    return "" if value is None else str(value).removesuffix(".0")


def _numbers(name: str, text: str) -> Any:
    """None, one number, or a list of them. Whether they suit the setting is for `resolve` to say."""
    if re.fullmatch(r"\s*\d+,\d+\s*", text):
        raise UserError(f"{name.capitalize()} {text} is ambiguous. Write a fraction as 3.5, and two numbers as 3, 5.")
    try:
        numbers = [int(each) if each.isdecimal() else float(each) for each in re.findall(r"[^\s,]+", text)]
    except ValueError:
        raise UserError(f"{name.capitalize()} must be a number, or empty; got {text!r}.") from None
    return numbers[0] if len(numbers) == 1 and name != "sigmas" else numbers or None


def _identity(lora: dict[str, Any]) -> tuple[str, str | None]:
    return lora["source"], lora.get("target")


def _kept_image(record: dict[str, Any], name: str, folder: Path) -> Any:
    others = {other: None for other in IMAGES if other != name}
    try:
        return getattr(settings_from(record, folder, prompt="", **others), name)
    except UserError:
        return None


def _vocabulary() -> str:
    kinds = {"Colours": assets.COLOURS, "Shapes": assets.SHAPES, "Moving": assets.DIRECTIONS, "Over": assets.PLACES}
    return "\n".join(f"**{kind}:** {', '.join(words)}" for kind, words in kinds.items())
