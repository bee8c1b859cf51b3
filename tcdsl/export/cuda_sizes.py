"""The part of a CUDA launcher that deals with run-time sizes, as C++ made from `steps.cu` and `sizes.cu`.

sizes = HostSizes(interface, table)
sizes.measuring      the statements that make the array `sizes` from a function's parameters, or return a status
sizes.text(4 * n)    ->  "sizes[1]"
sizes.text(t + 1)    ->  "tcdsl_step(turn_t, '+', 1)", in a loop over t
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from string import Template

from tcdsl.arith.extents import Extent, Symbol, Turn
from tcdsl.codegen.cuda.names import Identifiers
from tcdsl.export.header import prototype, shape_prototype
from tcdsl.export.interface import Interface, size_name
from tcdsl.export.size_table import UNFIT, SizeTable

_SIGNS = {"min": "<", "max": ">"}


def step_function() -> str:
    return Path(__file__).with_name("steps.cu").read_text(encoding="utf-8").rstrip()


def _step(op: str, a: str, b: str) -> str:
    return f"tcdsl_step({a}, '{_SIGNS.get(op, op)}', {b})"


class HostSizes:
    """The array `sizes` holds the function's own, and then the table."""

    def __init__(self, interface: Interface, table: SizeTable) -> None:
        self._interface, self._table, self._symbols = interface, table, interface.symbols
        self._count = len(self._symbols) + len(table.formulas)
        self._names = Identifiers()
        self._turns: dict[Turn, str] = {}

    def text(self, value: Extent | Symbol) -> str:
        if isinstance(value, int):
            return "INT64_MIN" if value == UNFIT else str(value)
        if isinstance(value, Turn):
            if value not in self._turns:
                self._turns[value] = self._names.new(f"turn_{value.name}")
            return self._turns[value]
        if isinstance(value, Symbol):
            return f"sizes[{self._symbols.index(value)}]"
        if value not in self._table.formulas:  # it may change from turn to turn, or be below 0
            return value.fold(self.text, self.text, _step)
        return f"sizes[{len(self._symbols) + self._table.place(value)}]"

    @property
    def byte_counts(self) -> list[str]:
        return [f"sizes[{len(self._symbols) + k}]" for k in range(len(self._interface.arrays))]

    @property
    def measuring(self) -> list[str]:
        return [
            f"int64_t sizes[{self._count}] = {{{', '.join(map(size_name, self._symbols))}}};",
            "if (!tcdsl_measure(sizes)) return TCDSL_ERROR_SIZE;",
        ]

    @property
    def workspace_prototype(self) -> str:
        interface = self._interface
        return prototype(f"{interface.name}_workspace_bytes", [*interface.size_parameters(), "int64_t *bytes"])

    def definitions(self, workspace_bytes: Extent) -> Iterator[str]:
        """`tcdsl_measure`, and the functions that give its results to the caller."""
        yield step_function()
        yield self._measure()
        yield self._query(self.workspace_prototype, "bytes", (workspace_bytes,))
        for array in self._interface.outputs:
            yield self._query(shape_prototype(self._interface, array), "shape", array.shape)

    def _measure(self) -> str:
        lines: list[str] = []

        def step(op: str, a: str, b: str) -> str:
            name = f"t{len(lines)}"
            lines.append(f"  const int64_t {name} = {_step(op, a, b)};")
            return name

        values, given = self._table.fold(self.text, self.text, step), len(self._symbols)
        lines += [f"  sizes[{place}] = {value};" for place, value in enumerate(values, given)]
        template = Template(Path(__file__).with_name("sizes.cu").read_text(encoding="utf-8").rstrip())
        return template.substitute(steps="\n".join(lines), given=given, count=self._count)

    def _query(self, head: str, result: str, values: tuple[Extent, ...]) -> str:
        lines = [*self.measuring, f"if (!{result}) return TCDSL_ERROR_POINTER;" if values else f"(void){result};"]
        lines += [f"{result}[{k}] = {self.text(value)};" for k, value in enumerate(values)]
        return "\n  ".join([f"{head} {{", *lines, "return TCDSL_OK;"]) + "\n}"
