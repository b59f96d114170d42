"""The output folder. It is the gallery's only store, so a restart loses nothing and a deleted file is gone."""

import io
import itertools
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import av

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import (
    Comparison,
    Settings,
    Video,
    check_output,
    free_name,
    read_record,
    record_path,
    save_video,
)
from lightx2v_xpu.generation.files import write_whole
from lightx2v_xpu.generation.records import portable
from lightx2v_xpu.generation.settings import IMAGES

STOCK, ACCELERATED = "_stock.mp4", "_accelerated.mp4"
LONGEST_SLUG = 40
POSTER_SIDE = 480


@dataclass(frozen=True)
class Entry:
    path: Path
    record: dict[str, Any]
    saved: float
    seconds: dict[str, float]
    """By stage."""

    @cached_property
    def poster(self) -> bytes:
        with self.path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            picture = next(container.decode(video=0)).to_image()
        picture.thumbnail((POSTER_SIDE, POSTER_SIDE))
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        return jpeg.getvalue()


class Gallery:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.rescue = self.folder / "latents.safetensors"
        self._added = 0
        try:
            self._make_folder()
        except OSError as error:
            raise UserError(f"Cannot keep videos in {self.folder}: {error.strerror}.") from None
        check_output(free_name(self.folder / "video.mp4"))

    @property
    def revision(self) -> str:
        """Changes when a file comes or goes."""
        with suppress(OSError):
            return f"{self._added}-{self.folder.stat().st_mtime_ns}"
        return ""

    def entries(self) -> list[Entry]:
        """The newest first. A comparison is listed once, as its accelerated side."""
        found = {path.name: entry for path in self.folder.glob("*.mp4") if (entry := _entry(path))}
        stocks = set(map(_stock_name, found))
        return sorted((found[name] for name in found.keys() - stocks), key=lambda entry: -entry.saved)

    def find(self, name: str) -> Entry | None:
        """Only a file that the folder lists, whatever `name` is."""
        return next((_entry(path) for path in self.folder.glob("*.mp4") if path.name == name), None)

    def stock_of(self, entry: Entry) -> Entry | None:
        return self.find(_stock_name(entry.path.name))

    def add(self, video: Video, given: Settings, report: str, both: Comparison | None) -> str:
        """Save a video, with the stock one if it was compared. Returns its name."""
        with suppress(OSError):  # If this fails, `save_video` finds another place.
            self._make_folder()
        stem = self._free_stem(_stem(video.metadata))
        paths = self._keep_images(given, stem)

        def save(video: Video, ending: str, **more: Any) -> str:
            record = video.metadata | more | {"paths": video.metadata.get("paths", {}) | paths}
            return save_video(replace(video, metadata=record), self.folder / f"{stem}{ending}").name

        try:
            if not both:
                return save(video, ".mp4", report=report)
            try:
                save(both.stock, STOCK)
            finally:  # Each is rescued, if need be. JSON has no infinity, so identical videos have no PSNR.
                name = save(video, ACCELERATED, report=report, psnr=None if math.isinf(psnr := both.psnr) else psnr)
            return name
        finally:
            self._added += 1

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _free_stem(self, stem: str) -> str:
        """One that no file starts with, so that a video's files all get the same number."""
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([stem], numbered) if not any(self.folder.glob(f"{each}[._]*")))

    def _keep_images(self, given: Settings, stem: str) -> dict[str, str]:
        """Uploads go when the server stops, and the record must name files that stay."""
        paths = {}
        for name, ending in zip(IMAGES, ("first", "last"), strict=True):
            if image := getattr(given, name):
                with suppress(UserError):  # The video matters more, and saving it will say what is wrong.
                    write = partial(image.save, format="PNG", compress_level=1)
                    paths[name] = portable(write_whole(self.folder / f"{stem}_{ending}.png", write))
        return paths


@contextmanager
def private_files() -> Iterator[None]:
    """Files made meanwhile are for their owner alone, even in a folder that others may read."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def _stem(record: dict[str, Any]) -> str:
    words = "-".join(re.findall(r"[^\W_]+", record["prompt"].lower()))
    words = words if len(words) <= LONGEST_SLUG else words[:LONGEST_SLUG].rsplit("-", 1)[0]
    return "_".join(filter(None, [time.strftime("%Y-%m-%d_%H%M%S"), words, f"seed{record['seed']}"]))


def _stock_name(name: str) -> str:
    return name.removesuffix(ACCELERATED) + STOCK if name.endswith(ACCELERATED) else ""


def _entry(path: Path) -> Entry | None:
    """None for a file that is not one of ours, or is not whole yet."""
    try:
        record = record_path(path)
        return _read(path, path.stat().st_mtime, record.exists() and (record.stat().st_mtime, record.stat().st_size))
    except (OSError, UserError):
        return None


@lru_cache(maxsize=4096)
def _read(path: Path, saved: float, _version_of_record: object) -> Entry | None:
    record = read_record(path)
    seconds = record.get("seconds", {})
    if not (isinstance(seconds, dict) and all(isinstance(each, int | float) for each in seconds.values())):
        return None
    return Entry(path, record, saved, seconds)
