"""From PTX statements to the interpreter's table. An instruction that does several things becomes several rows."""

import re

import numpy as np

from tests.simulator.ptx.opcodes import SOURCES, decode
from tests.simulator.ptx.syntax import InvalidPtx
from tests.simulator.ptx.table import NONE, ROW, SPECIAL, Kind, Op

LAUNCH_SIZES = ("%ntid.x", "%nctaid.x", "%nctaid.y", "%nctaid.z")


def literal(name):
    """The bits of a number, as a signed 64-bit integer; None for any other name."""
    if name[:2] in ("0f", "0d"):
        value = int(name[2:], 16)
    elif re.match(r"-?\d", name):
        value = int(name.rstrip("U"), 0)
    else:
        return None
    return (value + 2**63) % 2**64 - 2**63


def _is_plain(code, first, others):
    """Whether an instruction has just the operands that the interpreter reads. It knows only barrier 0."""
    if code.op == Op.BRA or (code.op == Op.BAR and first != ["0"]):
        return False
    return len(others) == SOURCES.get(code.op, 2) and (len(first) <= 1 or code.op == Op.SHFL)


class Assembly:
    """A kernel's table, with the register of each name and the value of each register that holds a literal."""

    def __init__(self, module):
        self.module, self.constants, self._rows = module, {}, []
        self.registers = {name: index for index, name in enumerate((*SPECIAL, *LAUNCH_SIZES, *module.parameters))}
        self._declared, self._labels, self._branches = {"%low", "%high", "%half", "_"}, {}, []
        self._lists = {s.labels[-1]: s.operands for s in module.statements if s.opcode == ".branchtargets"}
        for self._index, statement in enumerate(module.statements):
            self._labels |= dict.fromkeys(statement.labels, len(self._rows))
            if statement.opcode == ".reg":
                self._declared.update(re.findall(r"(?<![.\w])[%a-z_]\w*", statement.text))
            # LLVM may declare local memory that it never uses. Any use of it is refused.
            elif statement.opcode not in (".branchtargets", ".pragma", ".local"):
                self._translate(statement)
        self.table = np.array(self._rows, ROW)
        self.table["counted"] = np.diff(self.table["statement"], prepend=-1) > 0
        for row, label in self._branches:
            self.table["offset"][row] = self._labels[label]

    def _register(self, name):
        if name is None:
            return NONE
        if name not in self.registers:
            value = 0 if name == self.module.shared_name else literal(name)
            if value is not None:
                self.constants[len(self.registers)] = value
            elif name not in self._declared and name.rstrip("0123456789") not in self._declared:
                raise InvalidPtx(f"The simulator does not know the operand {name}.")
            self.registers[name] = len(self.registers)
        return self.registers[name]

    def _emit(self, code, targets=(), sources=(), count=0, address=None):
        base, _, offset = address.strip("[]").partition("+") if address else (None, "", "")
        shared = not code.words.isdisjoint(("shared", "shared::cta"))
        operands = ([*map(self._register, names), NONE, NONE, NONE, NONE][:4] for names in (targets, sources))
        place = (shared, self._register(base), int(offset or 0))
        self._rows.append((*code[:6], *self._guard, *operands, count, *place, self._index, 0))

    def _translate(self, statement):
        code, operands = decode(statement.opcode), statement.operands
        self._guard = self._register(statement.guard), statement.negated
        first, others = operands[0] if operands else [], [name for operand in operands[1:] for name in operand]
        if "brx" in code.words and not statement.guard:
            self._jump_table(first[0], self._lists[others[0]])
        elif "bra" in code.words:
            self._branch(first[0])
        elif code.op == Op.LD and not code.words.isdisjoint(("param", "param::entry")):
            self._emit(code._replace(op=Op.MOV, kind=Kind.UNSIGNED), first, [others[0].strip("[]")])
        elif code.op in (Op.LD, Op.LDMATRIX, Op.ATOM) and "red" not in code.words:
            self._emit(code, first, others[1:], len(first), others[0])
        elif code.op in (Op.ST, Op.STMATRIX, Op.ATOM):
            self._emit(code, ["_"], others, len(others), first[0])
        elif code.op == Op.MOV and len(first) > 1:
            self._unpack(first, others[0], code.bits)
        elif code.op == Op.MOV and len(others) > 1:
            self._emit(code._replace(op=Op.PACK), first, others, len(others))
        elif code.op in (Op.ADD, Op.SUB) and code.bits != code.result_bits:  # Only the first source is a float16.
            self._emit(decode("cvt.f32.f16"), ["%half"], others[:1])
            self._emit(code._replace(bits=32), first, ["%half", others[1]])
        elif code.op in (Op.MIN, Op.MAX) and len(others) == 3 and not code.paired:
            self._emit(code, ["%low"], others[:2])
            self._emit(code, first, ["%low", others[2]])
        elif code.paired and len(others) <= 2:
            self._pair(code, first, others)
        elif _is_plain(code, first, others):
            self._emit(code, first, others)
        else:
            raise InvalidPtx(f"The simulator does not know this form: {statement.text}.")

    def _branch(self, label):
        self._branches.append((len(self._rows), label))
        self._emit(decode("bra"))

    def _jump_table(self, index, labels):
        for number, (label,) in enumerate(labels):
            self._guard = NONE, False
            self._emit(decode("setp.eq.u32"), ["%low"], [index, str(number)])
            self._guard = self._register("%low"), False
            self._branch(label)

    def _unpack(self, targets, source, bits):
        width = bits // len(targets)
        for index, target in enumerate(targets):
            self._emit(decode(f"bfe.u{bits}"), [target], [source, str(index * width), str(width)])

    def _pair(self, code, targets, sources):
        """An instruction on two packed values is one on each half."""
        halves = targets if code.op == Op.SETP else ["%low", "%high"]
        for index, half in enumerate(halves):
            if code.op == Op.CVT:  # Its first source becomes the upper half.
                parts = [sources[1 - index]]
            else:
                parts = [half if code.op != Op.SETP else "%low", "%half"][: len(sources)]
                for part, source in zip(parts, sources, strict=True):
                    self._emit(decode("shr.u64"), [part], [source, str(index * code.bits)])
            self._emit(code, [half], parts)
        if code.op != Op.SETP:
            self._emit(decode(f"mov.b{2 * code.result_bits}")._replace(op=Op.PACK), targets, halves, 2)
