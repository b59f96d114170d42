from pathlib import Path

from tests import tiny


def command(*arguments, family="wan"):
    return ["generate", "--model", str(tiny.folder(family)), "--device", "cpu", "--dtype", "bfloat16", *arguments]


def files():
    return sorted(each.name for each in Path().iterdir())
