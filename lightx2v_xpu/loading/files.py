"""The single files that a user gives in place of a model's own components."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.loading import checkpoint, sources
from lightx2v_xpu.loading.checkpoint import Checkpoint

type Source = str | Path
"""A path, or owner/repository/file on the Hub."""


@dataclass(frozen=True)
class Files:
    transformers: tuple[Source, ...] = ()
    others: dict[str, Source] = field(default_factory=dict)
    _opened: dict[Source, Checkpoint] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def find(
        cls,
        transformer: Source | Sequence[Source] | None = (),
        text_encoder: Source | None = None,
        vae: Source | None = None,
        image_encoder: Source | None = None,
    ) -> Self:
        experts = (transformer,) if isinstance(transformer, str | Path) else tuple(transformer or ())
        # Wan 2.2's experts have the same shapes, so only their names tell them apart.
        levels = [re.findall(r"(?<![a-z])(high|low)(?:noise|(?![a-z]))", Path(each).name.lower()) for each in experts]
        if levels == [["low"], ["high"]]:
            raise UserError(f"Give the high-noise expert first: {experts[1]}, and then {experts[0]}.")
        others = {"text_encoder": text_encoder, "vae": vae, "image_encoder": image_encoder}
        return cls(experts, {name: source for name, source in others.items() if source is not None})

    def names(self) -> dict[str, Any]:
        """For a video's record: without the folders."""
        experts = {"transformer": [Path(each).name for each in self.transformers]} if self.transformers else {}
        return experts | {name: Path(source).name for name, source in self.others.items()}

    def open(self, source: Source) -> Checkpoint:
        """Once only, since a GGUF file's vocabulary takes seconds to read."""
        if source not in self._opened:
            self._opened[source] = checkpoint.read(sources.weights_file(source))
        return self._opened[source]
