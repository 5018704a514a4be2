"""Compile PTX from the standard input into a shared library for the host: ptx.py OUTPUT.so

NVIDIA's assembler checks the text first, so that what a real driver would refuse is refused. The
translation to C covers integer arithmetic, loads and stores of parameters and global memory, and
predicated branches. Anything else is an error that names the instruction.

Every register is a uint64_t. An instruction casts its operands to its own type.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
BINARY = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_TYPE = re.compile(r"[usb](8|16|32|64)|pred")
_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{(.*?)\n\}", re.S)
_PARAMETER = re.compile(r"\.param\b.*?\.[usb](\d+)\b.*?(\w+)(?:\[(\d+)\])?\s*$", re.S)
_STATEMENT = re.compile(r"((?:[\w$]+:\s*)*)(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{.*?\}|[^,\s][^,]*")


class Unsupported(Exception):
    pass


def c_type(ptx_type: str) -> str:
    return {"pred": "_Bool"}.get(ptx_type) or f"{'u' * (ptx_type[0] != 's')}int{ptx_type[1:]}_t"


class Kernel:
    """Translates one entry."""

    def __init__(self, name: str, parameters: str, directives: str, body: str) -> None:
        self._name = name
        self._sizes: dict[str, int] = {}
        for declaration in filter(str.strip, parameters.split(",")):
            if not (match := _PARAMETER.search(declaration)):
                raise Unsupported(declaration.strip())
            self._sizes[match[2]] = int(match[1]) // 8 * int(match[3] or 1)
        limit = re.search(r"\.maxntid\s+([\d, ]+)", directives)
        self._max_threads = limit[1].replace(",", "*") if limit else "1024"
        self._registers: set[str] = set()
        self._lines = [self._statement(text.strip()) for text in body.split(";") if text.strip()]

    def source(self) -> str:
        sizes = "".join(f"{size}, " for size in self._sizes.values())
        return "\n".join(
            [
                f"static int run_{self._name}(const struct ptx_thread *t, void *const *p) {{",
                *(f"uint64_t {register} = 0;" for register in sorted(self._registers)),
                *self._lines,
                "return 0; }",
                f"const struct ptx_kernel ptx_{self._name} = {{run_{self._name},",
                f"    (const unsigned[]){{{sizes}0}}, {self._max_threads}}};",
            ]
        )

    def _value(self, operand: str) -> str:
        operand = operand.strip()
        if match := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
            return f"t->{match[1]}[{'xyz'.index(match[2])}]"
        if match := re.fullmatch(r"\[\s*([^+\s]+)\s*(?:\+\s*(\S+))?\s*\]", operand):
            return f"({self._value(match[1])} + {self._value(match[2] or '0')})"
        if operand in self._sizes:
            return f"(uint64_t)p[{list(self._sizes).index(operand)}]"
        if re.fullmatch(r"-?(0x[\da-fA-F]+|\d+)", operand):
            return f"({operand}ull)"
        if not re.fullmatch(r"%(?!laneid|warpid|clock)\w+", operand):
            raise Unsupported(operand)
        self._registers.add(register := f"r_{operand[1:]}")
        return register

    def _statement(self, text: str) -> str:
        labels, negated, predicate, instruction, operands = _STATEMENT.fullmatch(text).groups()
        if instruction in (".reg", ".pragma"):
            return ""
        name, *suffixes = instruction.split(".")
        try:
            code = self._instruction(name, suffixes, _OPERAND.findall(operands))
        except Unsupported as error:
            raise Unsupported(f"{error} in `{text}`") from None
        condition = f"if ({negated}{self._value(predicate)}) " if predicate else ""
        marks = "".join(f"l_{label}: " for label in re.findall(r"[\w$]+", labels))
        return f"{marks}{condition}{{ {code} }}"

    def _instruction(self, name: str, suffixes: list[str], operands: list[str]) -> str:
        if name in ("ret", "exit"):
            return "return 0;"
        if name == "bra":
            return f"goto l_{operands[0].strip()};"
        types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        modifiers = [suffix for suffix in suffixes if suffix not in types]
        if not types:
            raise Unsupported(name)
        if name in ("ld", "st"):
            return self._access(name == "st", modifiers, types[0], operands)
        target, *sources = map(self._value, operands)
        result = self._arithmetic(".".join([name, *modifiers]), types, sources)
        return f"{target} = {result};"

    def _arithmetic(self, operation: str, types: list[str], sources: list[str]) -> str:
        result_type = c_type(types[0])
        a, b, *_ = (f"(({c_type(types[-1])}){source})" for source in [*sources, "0"])
        name, _, modifier = operation.partition(".")
        if name == "setp" and modifier in COMPARISONS:
            return f"{a} {COMPARISONS[modifier]} {b}"
        if name in ("mul", "mad") and modifier in ("lo", "wide"):
            product = f"(uint64_t){a} * (uint64_t){b} + {sources[2] if name == 'mad' else 0}"
            return product if modifier == "wide" else f"({result_type})({product})"
        expressions = {
            **{name: f"(uint64_t){a} {sign} (uint64_t){b}" for name, sign in BINARY.items()},
            **dict.fromkeys(["mov", "cvt", "cvta.to.global", "cvta.global"], a),
            "not": f"!{a}" if types[0] == "pred" else f"~{a}",
            "div": f"{a} / {b}",
            "rem": f"{a} % {b}",
            "min": f"{a} < {b} ? {a} : {b}",
            "max": f"{a} > {b} ? {a} : {b}",
            "shl": f"(uint32_t){b} < 64 ? (uint64_t){a} << {b} : 0",
            "shr": f"(__int128){a} >> ((uint32_t){b} < 64 ? {b} : 64)",
            "selp": f"{sources[-1]} ? {a} : {b}",
        }
        if operation not in expressions:
            raise Unsupported(operation)
        return f"({result_type})({expressions[operation]})"

    def _access(self, write: bool, modifiers: list[str], ptx_type: str, operands: list[str]) -> str:
        if unknown := {*modifiers} - {"global", "param", "v2", "v4", "nc", "cs", "cg", "volatile"}:
            raise Unsupported(unknown.pop())
        place, values = operands if write else reversed(operands)
        registers = [self._value(value) for value in values.strip("{} ").split(",")]
        lines = [f"{c_type(ptx_type)} *at = (void *){self._value(place)};"]
        if "param" not in modifiers:
            lines += [
                f"int error = t->check((uint64_t)at, {len(registers)} * sizeof *at, {write:d});",
                "if (error) return error;",
            ]
        for index, register in enumerate(registers):
            lines.append(f"at[{index}] = {register};" if write else f"{register} = at[{index}];")
        return " ".join(lines)


def translate(ptx: str) -> str:
    ptx = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.S)
    kernels = [Kernel(*match.groups()).source() for match in _ENTRY.finditer(ptx)]
    return "\n".join(['#include "kernel_abi.h"', *kernels])


def main() -> None:
    output, ptx = sys.argv[1], sys.stdin.read()
    unfinished = f"{output}.{os.getpid()}"
    assemble = [HERE / "ptxas", "--gpu-name=sm_90", "-o", os.devnull, "--input-as-string", ptx]
    if subprocess.run(assemble).returncode:
        sys.exit(1)
    try:
        source = translate(ptx)
    except Unsupported as error:
        sys.exit(f"CUDA stand-in: ptx.py cannot translate {error}")
    flags = ["-O2", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{HERE}"]
    subprocess.run(["gcc", *flags, "-xc", "-", "-o", unfinished], input=source.encode(), check=True)
    os.replace(unfinished, output)


if __name__ == "__main__":
    main()
