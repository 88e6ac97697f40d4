"""Reading the text of a PTX module with one kernel, as Triton writes it."""

import re
from typing import NamedTuple

ENTRY = re.compile(
    r"\.entry\s+(?P<name>[\w$]+)\s*\((?P<parameters>.*?)\)(?P<directives>.*?)\{(?P<body>.*?)^\}", re.S | re.M
)
# Debugging lines and comments
NOISE = re.compile(r"^\s*\.loc\b.*|//.*", re.M)
LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
STATEMENT = re.compile(r"[\s{}]*(?:@(!?)(\S+)\s+)?([\w.:]+)(.*)", re.S)
OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


class InvalidPtx(Exception):
    """The text is not PTX, or uses something that the simulator does not know."""


class Statement(NamedTuple):
    labels: list[str]
    guard: str | None  # the predicate register after @
    negated: bool
    opcode: str  # with its modifiers, such as ld.global.v2.b32
    operands: list[list[str]]  # A vector {a, b} or a pair p|q has several names, and any other operand one.
    text: str


class Module(NamedTuple):
    target: str  # such as 87 or 90a
    name: str
    parameters: dict[str, int]  # the size of each, in bytes
    threads: int | None  # the block size that the kernel requires
    shared_name: str | None  # the symbol of its dynamic shared memory
    statements: list[Statement]


def parse(text):
    text = NOISE.sub("", text)
    entry, target = ENTRY.search(text), re.search(r"\.target\s+sm_(\w+)", text)
    if not entry or not target:
        raise InvalidPtx("The module has no kernel or no target.")
    parameters = re.findall(r"\.param\s+\.[a-z](\d+)[^,]*?([\w$]+)\s*(?:,|$)", entry["parameters"])
    threads = re.search(r"\.reqntid\s+(\d+)", entry["directives"])
    shared = re.search(r"\.extern\s+\.shared.*?([\w$]+)\[\]", text)
    return Module(
        target=target[1],
        name=entry["name"],
        parameters={name: int(bits) // 8 for bits, name in parameters},
        threads=int(threads[1]) if threads else None,
        shared_name=shared[1] if shared else None,
        # A kernel may end in a label, or without `ret`.
        statements=[_statement(part) for part in f"{entry['body']} ret".split(";")],
    )


def _statement(text):
    labels = []
    while label := LABEL.match(text):
        labels.append(label[1])
        text = text[label.end() :]
    if not (match := STATEMENT.match(text)):
        raise InvalidPtx(f"`{text.strip()}` is not a statement.")
    negated, guard, opcode, rest = match.groups()
    operands = [re.split("[,|]", "".join(operand.split()).strip("{}")) for operand in OPERAND.findall(rest)]
    return Statement(labels, guard, bool(negated), opcode, operands, " ".join(text.split()))
