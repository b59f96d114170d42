"""Which videos `generate` has to make, and under which names. A batch is numbered from NAME-001.mp4."""

import argparse
import itertools
import logging
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightx2v_xpu.errors import UserError
from lightx2v_xpu.generation import Settings, read_record
from lightx2v_xpu.generation.files import check_output, taken
from lightx2v_xpu.generation.inputs import digest
from lightx2v_xpu.generation.records import Record
from lightx2v_xpu.generation.settings import IMAGES

log = logging.getLogger(__name__)

MAX_VIDEOS = 10_000


def plan(args: argparse.Namespace, shared: Settings, prompts: list[str], output: Path) -> dict[Path, Settings]:
    """The settings of each video still to make, by its file. Each prompt gets --count seeds, from `shared`'s on."""
    if (total := len(prompts) * args.count) > MAX_VIDEOS:
        raise UserError(f"A batch may have {MAX_VIDEOS:,} videos; this one has {total:,}.")
    check_output(output, overwrite=True)
    seeds = range(shared.seed, shared.seed + args.count)
    wanted = dict(enumerate(itertools.product(prompts, seeds), 1))

    def name(number: int) -> Path:
        return output.with_stem(f"{output.stem}-{number:03}")

    if args.resume:
        wanted = _left(wanted, _made(output, shared), any_seed=not isinstance(args.seed, int))
        log.info("Videos left to make: %d of %d", len(wanted), total)
    in_the_way = {number: file for number in wanted if not args.overwrite and (file := taken(name(number)))}
    if in_the_way and not args.resume and (args.prompts or args.output):
        file = next(iter(in_the_way.values()))
        raise UserError(f"{file} exists. Pass --resume to continue that batch, --overwrite, or another --output.")
    spare = (number for number in itertools.count(1) if number not in wanted and not taken(name(number)))
    jobs = {
        name(next(spare) if number in in_the_way else number): replace(shared, prompt=prompt, seed=seed)
        for number, (prompt, seed) in wanted.items()
    }
    for file in jobs:
        check_output(file, args.overwrite)
    return jobs


def _made(output: Path, shared: Settings) -> list[Record]:
    """The records of the batch's videos that have the settings now asked for."""
    pattern, made = re.compile(rf"{re.escape(output.stem)}-\d{{3,}}(-\d+)?"), []
    asked = {
        name: value for name, value in vars(shared).items() if name not in ("prompt", "seed") and value is not None
    }
    digests = {name: digest(asked.pop(name)) for name in IMAGES if name in asked}
    for file in sorted(output.parent.iterdir()):
        if file.suffix.lower() != ".mp4" or not pattern.fullmatch(file.stem):
            continue
        try:
            record = read_record(file)
        except UserError as error:
            log.warning("%s It does not count as made.", error)
            continue
        other = [name for name, value in asked.items() if not _same(value, record.get(name))]
        # Version 0.1 noted only that there was an image.
        seen = record.get("digests") or {name: record.get(name) and value for name, value in digests.items()}
        other += [name for name, value in digests.items() if seen.get(name) != value]
        if not isinstance(record.get("prompt"), str):
            log.warning("%s does not count as made, since the .json file with its prompt is gone or edited.", file)
        elif other:
            log.warning("%s does not count as made, since it differs in %s.", file, ", ".join(other).replace("_", " "))
        else:
            made.append(record)
    return made


def _same(asked: Any, recorded: Any) -> bool:
    if isinstance(asked, list | tuple):  # Sigmas are recorded without their last 0.
        return recorded in (list(asked), list(asked[:-1]) if asked[-1] == 0 else asked)
    return (asked or None) == (recorded or None)


def _left(wanted: dict[int, tuple[str, int]], made: list[Record], any_seed: bool) -> dict[int, tuple[str, int]]:
    """Each video that is made stands for one that is wanted: of its own seed, or with `any_seed` of another."""
    seeds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in made:
        seeds[record["prompt"]][str(record.get("seed"))] += 1
    left = dict(wanted)
    for exactly in (True, False) if any_seed else (True,):
        for number, (prompt, seed) in list(left.items()):
            if found := next((each for each in +seeds[prompt] if each == str(seed) or not exactly), None):
                seeds[prompt][found] -= 1
                del left[number]
    return left
