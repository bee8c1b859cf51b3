"""A .tc file as an object whose attributes are its defs.

program = define("def f(num(N) X) -> (S) { S +=! X(i) }")
list(program), program.f   ->  ["f"], a Function
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, BinaryIO

from tcdsl.api.function import Function
from tcdsl.driver.checked_file import CheckedFile
from tcdsl.driver.origin import Origin
from tcdsl.driver.routine import Routine
from tcdsl.parser import decode
from tcdsl.support.errors import ArgumentError, Source, UnknownName
from tcdsl.support.resources import folder
from tcdsl.support.spelling import suggest
from tcdsl.support.untraced import is_compiling, once

_READ_LIMIT = 8 << 20  # well past the limit on a source, so that an endless file is refused too


class Program:
    """The defs of one file, as `program.name` or `program["name"]`. Iterating gives their names."""

    __slots__ = ("__functions", "__source", "__weakref__")

    def __init__(self, source: Source, warns: bool = True) -> None:
        file = CheckedFile(source)
        self.__source = source
        self.__functions: dict[str, Function] = {}
        for name in file.names:
            self.__functions[name] = Function(Routine(Origin(file, file.generic(name), {})))
            if warns:
                file.warn(name)

    def __getitem__(self, name: str) -> Function:
        if name not in self.__functions:
            hint = suggest(name, self.__functions, "defs")
            raise UnknownName(f"{self.__source.name} has no def {name}", hint=hint)
        return self.__functions[name]

    def __getattr__(self, name: str) -> Function:
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__functions)

    def __len__(self) -> int:
        return len(self.__functions)

    def __dir__(self) -> list[str]:
        return list(self.__functions)

    def __repr__(self) -> str:
        return f"<tcdsl.Program {self.__source.name}: {', '.join(self)}>"

    def _repr_html_(self) -> str:
        from tcdsl.parser.highlight import as_html

        return as_html(self.__source.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.__source,)


@lru_cache(maxsize=128)
def _restore(source: Source) -> Program:
    return Program(source, warns=False)


def define(source: str | bytes, name: str = "<source>") -> Program:
    """Parse and check .tc text. `name` stands for the file in error messages."""
    if not isinstance(source, str | bytes):
        message = f"tcdsl.define takes .tc text, but got a {type(source).__name__}"
        raise ArgumentError(message, hint="to read a file, use tcdsl.load")
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    return Program(decode(data, name))


def read(stream: BinaryIO, name: str) -> Program:
    return define(stream.read(_READ_LIMIT), name)


def load(path: str | os.PathLike[str]) -> Program:
    """Parse and check a .tc file."""
    if not isinstance(path, str | os.PathLike):
        message = f"tcdsl.load takes a path, but got a {type(path).__name__}"
        raise ArgumentError(message, hint="for text in memory, use tcdsl.define")
    with open(path, "rb") as stream:
        return read(stream, os.fsdecode(path))


def library_names() -> list[str]:
    return sorted(path.stem for path in folder("library").glob("*.tc"))


def library(name: str) -> Program:
    """One of the files that come with tcdsl: "conv" is library/conv.tc."""
    if is_compiling():
        return once(library, name)
    if name not in (names := library_names()):
        raise UnknownName(f"the library has no file {name}", hint=suggest(name, names, "files"))
    return _library(name)


@cache
def _library(name: str) -> Program:
    return define((folder("library") / f"{name}.tc").read_bytes(), f"library/{name}.tc")
