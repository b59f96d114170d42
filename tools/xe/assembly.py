"""Finds the usual path through the key loop in Xe assembly, as `ocloc disasm` prints it."""

import heapq
import re
from typing import NamedTuple

LABEL = re.compile(r"(L\d+):")
INSTRUCTION = re.compile(r"\s*(?:\((?P<predicate>[^)]*)\))?\s*(?P<opcode>[a-z][\w.]*)(?P<operands>.*)")
JUMPS = ("jmpi", "goto", "while", "if", "else", "break", "cont")


class Instruction(NamedTuple):
    opcode: str
    text: str
    conditional: bool

    @property
    def is_product(self) -> bool:
        """A full dpas that does useful work.

        Two kinds count as other instructions: the one-row dpas that sums probabilities, and the dummy, with
        the same register for both factors, that the compiler adds to work around a fault in DG2.
        """
        return self.opcode in ("dpas.8x8", "dpasw.8x8") and len(set(re.findall(r"\br\d+", self.text)[-2:])) == 2

    @property
    def is_load(self) -> bool:
        """Any load message: from global, local or scratch memory, prefetches included."""
        return self.opcode.startswith("send") and "load" in self.text

    @property
    def fetches_keys(self) -> bool:
        """A 2D block load, or a gather from global memory."""
        return bool(re.search(r"load_block2d|\(8\|M0\).*load\.ugm", self.text))


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the position of each label."""
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := INSTRUCTION.match(line):
            code.append(Instruction(found["opcode"], line.strip(), "f" in (found["predicate"] or "")))
    return code, labels


def usual_path(listing: str, products: int) -> list[Instruction]:
    """The shortest way from a work-group barrier back to itself that fetches keys and makes `products` dpas."""
    code, labels = parse(listing)

    def successors(at: int) -> list[int]:
        if code[at].opcode not in JUMPS:
            return [at + 1]
        # A goto names first where the other lanes wait, and last where the jumping ones go.
        target = labels[re.findall(r"\bL\d+\b", code[at].text)[-1]]
        return [target, at + 1] if code[at].conditional else [target]

    barriers = [at for at, instruction in enumerate(code) if instruction.opcode == "sync.bar"]
    frontier: list[tuple[int, int, int, bool, tuple[int, ...]]] = [(1, at + 1, 0, False, (at,)) for at in barriers]
    seen = set()
    while frontier:
        length, at, passed, fetched, path = heapq.heappop(frontier)
        if (at, passed, fetched) == (path[0], products, True):
            return [code[step] for step in path]
        state = (path[0], at, passed, fetched)
        if at < len(code) and at != path[0] and passed <= products and state not in seen:
            seen.add(state)
            progress = (passed + code[at].is_product, fetched or code[at].fetches_keys)
            for successor in successors(at):
                heapq.heappush(frontier, (length + 1, successor, *progress, (*path, at)))
    raise ValueError(f"no loop with {products} dpas")
