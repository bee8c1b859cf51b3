"""The machine code (SASS) of a cubin, as NVIDIA's nvdisasm prints it.

main_loop(disassembled(binary.cubin)["conv_0_O"], "HMMA")   ->   ["DEPBAR.LE", "BAR.SYNC", "LDSM.16.M88.4", ...]
"""

import re
import tempfile
from importlib.metadata import files

from tests.support.cuda.toolchain import require_packages, tool

_PACKAGE = "nvidia-cuda-nvdisasm"
_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(.*?)\s*;", re.M)


def disassembled(cubin):
    """The labels and instructions of each entry, without their predicates."""
    require_packages(_PACKAGE)
    program = next(file.locate() for file in files(_PACKAGE) if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        _, *parts = re.split(r"^\.text\.(\w+):", tool(program, "--print-code", file.name), flags=re.M)
    return {name: list(map("".join, _LINE.findall(text))) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def main_loop(lines, arithmetic):
    """The opcodes of the shortest loop with a barrier and this arithmetic, or none."""
    labels, loops = {}, []
    for number, line in enumerate(lines):
        if line.startswith("."):
            labels[line] = number
        elif (jump := re.match(r"BRA.*`\((\S+)\)", line)) and jump[1] in labels:
            loops.append([each.split()[0] for each in lines[labels[jump[1]] : number + 1] if each[0] != "."])
    return min((loop for loop in loops if count(loop, "BAR") and count(loop, arithmetic)), key=len, default=[])


def count(opcodes, name):
    return sum(opcode.partition(".")[0] == name for opcode in opcodes)
