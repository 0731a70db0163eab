"""Checks that the engine's included files depend downwards only, and say what they depend on.

Each names, in a comment that starts with "Needs:", exactly the files whose names it uses. Those
come before it in compiled.pyx, whose folders stand in the order of LAYERS.
"""

import re
import sys
from pathlib import Path

ENGINE = Path(__file__).parents[2] / "bpfast/engine"
LAYERS = ["platform", "matmul", "rows", "ops", "losses.pyx", "solvers.pyx", "schedule", "api"]

NOT_CODE = re.compile(r'""".*?"""|"[^"\n]*"|#[^\n]*', re.DOTALL)
DEFINITION = re.compile(
    r"^(?:cdef (?:struct|enum|class) (\w+)|ctypedef fused (\w+)|ctypedef \w+ \(\*(\w+)\)"
    r"|(?:cdef|def) [^=(\n]*?(\w+)(?:\(| =|$)|(\w+) =)",
    re.MULTILINE,
)
ENUM = re.compile(r"^cdef enum.*:\n((?:    .*\n)+)", re.MULTILINE)
CONSTANTS = re.compile(r"^cdef double (.*=.*)", re.MULTILINE)


def defined_names(code: str) -> set[str]:
    names = {match[match.lastindex] for match in DEFINITION.finditer(code)}
    for members in ENUM.findall(code) + CONSTANTS.findall(code):
        names.update(re.findall(r"(?:^|,)\s*([A-Z]\w*)", members, re.MULTILINE))
    return names


def used_names(code: str) -> set[str]:
    """Types, constants, calls and compound names. A plain word is taken for a local variable."""
    code = re.sub(r"^from .* c?import (\([^)]*\)|.*)|^ +def \w+", "", code, flags=re.MULTILINE)
    patterns = (r"(?<![.\w])([A-Z]\w*)", r"(?<![.\w])(\w+)\(", r"(?<![.\w])(\w+_\w+)")
    return {name for pattern in patterns for name in re.findall(pattern, code)}


def stated_needs(text: str) -> set[str]:
    comment = re.search(r"^# Needs: (.*(?:\n#     .*)*)", text, re.MULTILINE)
    return set(re.findall(r"[\w/]+", comment[1])) if comment else set()


def real_needs(texts: dict[str, str]) -> dict[str, set[str]]:
    codes = {name: NOT_CODE.sub("", text) for name, text in texts.items()}
    defined = {name: defined_names(code) for name, code in codes.items()}
    used = {name: used_names(code) - defined[name] for name, code in codes.items()}
    return {name: {other for other in codes if defined[other] & used[name]} for name in codes}


def included_texts(engine: Path) -> dict[str, str]:
    names = re.findall(r'^include "(.*)\.pyx"', (engine / "compiled.pyx").read_text(), re.MULTILINE)
    return {name: (engine / f"{name}.pyx").read_text() for name in names}


def faults(engine: Path) -> list[str]:
    texts, found = included_texts(engine), []
    order = list(texts)
    layers = [LAYERS.index(f"{name}.pyx".split("/")[0]) for name in order]
    if layers != sorted(layers):
        found.append(f"compiled.pyx must include its folders in the order {LAYERS}.")
    for name, needs in real_needs(texts).items():
        for other in sorted(needs - set(order[: order.index(name)])):
            found.append(f"{name}.pyx uses {other}.pyx, which is included after it.")
        if stated_needs(texts[name]) != needs:
            found.append(
                f"{name}.pyx must say: # Needs: {', '.join(sorted(needs, key=order.index))}"
            )
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(ENGINE)) or None)
