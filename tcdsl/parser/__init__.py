"""Text to a syntax tree.

file = parse(Source("f.tc", "def f(float(N) X) -> (Y) { Y(i) = X(i) }"))
file.defs["f"].body[0].op   ->   "="
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from tcdsl.parser.text import MAX_LOOP_DEPTH, check_limits, decode, loops_too_deep
from tcdsl.support import resources
from tcdsl.support.errors import Source, SourceError, Span

if TYPE_CHECKING:
    import lark

    from tcdsl.parser import syntax

__all__ = ["decode", "parse", "without_mark"]

_LONG_SOURCE = 16 << 10  # characters: below this, the checker finds every limit soon enough


@functools.cache
def _parser() -> lark.Lark:
    import lark

    from tcdsl.parser.builder import SyntaxBuilder

    grammar = (resources.folder("grammars") / "tc.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", transformer=SyntaxBuilder(), maybe_placeholders=False)


def without_mark(source: Source) -> Source:
    """The source that spans refer to."""
    return Source(source.name, source.text.removeprefix("\ufeff"))


def parse(source: Source) -> syntax.File:
    # Imported here, as a process that finds its defs in the disk cache never parses.
    from tcdsl.parser import syntax
    from tcdsl.parser.skim import skim

    source = without_mark(source)
    check_limits(source)
    if len(source.text) > _LONG_SOURCE:
        skim(source)
    defs: dict[str, syntax.Def] = {}
    for name, parameters, outputs, body, start, end in _run_parser(source):
        if name.name in defs:
            raise SourceError(
                f"there is already a def named {name.name}, on line {defs[name.name].span.line}",
                Span(source, name.start, name.end),
                hint="rename one of them",
            )
        loops = [item for item in body if isinstance(item, syntax.Loop)]
        for _ in range(MAX_LOOP_DEPTH):
            loops = [item for loop in loops for item in loop.body if isinstance(item, syntax.Loop)]
        if loops:
            raise loops_too_deep(Span(source, loops[0].start, loops[0].end))
        defs[name.name] = syntax.Def(name, parameters, outputs, body, Span(source, start, end))
    return syntax.File(source, defs)


def _run_parser(source: Source) -> Any:
    from lark.exceptions import UnexpectedCharacters, UnexpectedToken

    from tcdsl.parser.mistakes import syntax_error

    try:
        return _parser().parse(source.text)
    except (UnexpectedCharacters, UnexpectedToken) as error:
        at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        position = None if at_end else error.pos_in_stream
        stopped: Any = error.interactive_parser
        raise syntax_error(source, position, stopped.accepts()) from None
