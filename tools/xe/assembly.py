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
    """The shortest way from a work-group barrier back to itself that passes `products` dpas."""
    code, labels = parse(listing)

    def successors(at: int) -> list[int]:
        if code[at].opcode not in JUMPS:
            return [at + 1]
        # A goto names first where the other lanes wait, and last where the jumping ones go.
        target = labels[re.findall(r"\bL\d+\b", code[at].text)[-1]]
        return [target, at + 1] if code[at].conditional else [target]

    barriers = [at for at, instruction in enumerate(code) if instruction.opcode == "sync.bar"]
    frontier = [(1, at + 1, 0, (at,)) for at in barriers]
    seen = set()
    while frontier:
        length, at, passed, path = heapq.heappop(frontier)
        if at == path[0] and passed == products:
            return [code[step] for step in path]
        if at < len(code) and at not in barriers and passed <= products and (path[0], at, passed) not in seen:
            seen.add((path[0], at, passed))
            for successor in successors(at):
                heapq.heappush(frontier, (length + 1, successor, passed + code[at].is_product, (*path, at)))
    raise ValueError(f"no loop with {products} dpas")
