"""The header of an exported kernel: its formula, sizes, shapes and failures as comments, then its declarations.

header(interface, "haswell", usage, failures, declarations)   ->   '/* conv2d, exported by tcdsl for haswell ...'
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence

from tcdsl.arith.extents import as_expr, spelled_out
from tcdsl.arith.sizes import all_tensors
from tcdsl.export.interface import Interface, Status, parameter_name, size_name
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.printer import print_def
from tcdsl.lower.bounds.faults import Fault, OutOfBounds
from tcdsl.support.precision import Precision

_WIDTH = 112
_SHAPES = "/* Each writes an output's dimensions to `shape`, or nothing if it gives TCDSL_ERROR_SIZE. */"
_PRECISIONS = {
    Precision.STRICT: "Precision: strict.",
    Precision.FAST: "Precision: fast. Errors are small beside the largest output, and subnormals may count as 0.",
}


def header(interface: Interface, target: str, usage: str, failures: Mapping[Status, str], declarations: str) -> bytes:
    """`failures` has the causes of the statuses that the target adds."""
    guard = f"TCDSL_EXPORTED_{interface.name}_H"
    sizes = ", ".join(f"{name}={value}" for name, value in interface.call.signature.sizes if isinstance(value, int))
    paragraphs = [
        f"{interface.name}, exported by tcdsl for {target}. Export it again rather than edit it.",
        textwrap.indent(_formula(interface).strip("\n"), "    "),
        textwrap.fill(f"Fixed sizes and static scalars: {sizes or 'none'}.", _WIDTH),
        _PRECISIONS[interface.call.origin.precision],
        _introduce_arrays(interface) + _table([_describe(interface, array) for array in interface.arrays]),
        "The result is TCDSL_OK, which is 0, or one of these, after which the outputs may hold anything:\n"
        + _table(_failure_rows(interface, failures))
        + "\nOnly TCDSL_ERROR_SIZE is sure to leave them as they were." * bool(interface.symbols),
        textwrap.fill(" ".join(usage.split()), _WIDTH),
    ]
    statuses = [status for status in Status if interface.symbols or status is not Status.ERROR_SIZE]
    if interface.symbols:
        shapes = "\n".join(f"{shape_prototype(interface, array)};" for array in interface.outputs)
        declarations += f"\n\n{_SHAPES}\n{shapes}"
    parts = [
        comment("\n\n".join(paragraphs)),
        f"#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <stdint.h>",
        "\n".join(f"#define TCDSL_{status.name} {status.value}" for status in statuses),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        declarations,
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(parts).encode("ascii")


def _formula(interface: Interface) -> str:
    """The source of a derivative holds only where `num` is real."""
    call = interface.call
    return (
        print_def(call.definition) if call.origin.is_gradient and call.signature.num.is_complex else call.origin.source
    )


def prototype(name: str, parameters: Sequence[str]) -> str:
    line = f"int {name}({', '.join(parameters)})"
    return line if len(line) <= _WIDTH else f"int {name}(\n    " + ",\n    ".join(parameters) + ")"


def shape_prototype(interface: Interface, output: Array) -> str:
    shape = f"int64_t shape[{len(output.shape)}]" if output.shape else "int64_t *shape"  # C has no empty arrays
    return prototype(interface.shape_function(output), [*interface.size_parameters(), shape])


def comment(text: str) -> str:
    """Any text as an ASCII comment that no compiler warns of."""
    lines = []
    for line in text.split("\n"):
        line = re.sub(r"[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), line.expandtabs().rstrip())
        line = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?\?)(?=[=/'()!<>-])", " ", line)  # delimiters and trigraphs
        lines.append(f" * {line}{'.' * line.endswith(chr(92))}".rstrip())  # a last backslash would join two lines
    return "\n".join(["/*", *lines, " */"])


def _introduce_arrays(interface: Interface) -> str:
    if not interface.symbols:
        return "Each argument points at a dense row-major array:\n"
    rows = [
        (size_name(s), f"{s.name}, from {s.least} to {s.most}", f"planned for {s.typical}") for s in interface.symbols
    ]
    return (
        f"The first arguments are run-time sizes:\n{_table(rows)}\n\n"
        "Each other one points at a dense row-major array, and may be NULL if that is empty. / and % round down:\n"
    )


def _describe(interface: Interface, array: Array) -> tuple[str, ...]:
    definition = interface.call.definition
    default = next((p.default for p in definition.parameters if p.name == array.name), None)
    declared = next(tensor.type for tensor in all_tensors(definition) if tensor.name == array.name)
    notes = {
        f"{declared.value}, as real and imaginary parts": declared.is_complex,
        "each element's bits in a uint16_t": array.type.is_float and array.type.bits == 16,
        "empty, so it may be NULL": array.size == 0,
        f"the formula's default is {str(default).lower()}": default is not None,
        "accumulates onto the values that it holds": array.role is Role.UPDATED,
    }
    shape = "".join(f"[{brief(spelled_out(as_expr(size)))}]" for size in array.shape) or "one value"
    return parameter_name(array), array.type.value, shape, "; ".join(note for note, holds in notes.items() if holds)


def _failure_rows(interface: Interface, failures: Mapping[Status, str]) -> list[tuple[str, ...]]:
    checks = [(interface.status_of(site, fault), _cause(fault)) for site in interface.sites for fault in site.faults]
    pointer = Status.ERROR_POINTER, "a pointer is NULL or misaligned, or an output overlaps another argument"
    if interface.symbols:
        checks.append((Status.ERROR_SIZE, "the sizes do not fit the formula or their limits"))
    return [(f"TCDSL_{status.name}", cause) for status, cause in sorted({*checks, pointer, *failures.items()})]


def _cause(fault: Fault) -> str:
    if isinstance(fault, OutOfBounds):
        return f"{fault.access} {fault.verb} outside {fault.where}"
    return f"{fault.division} divides an integer by zero"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("    " + "  ".join(map(str.ljust, row, widths)) for row in rows)
