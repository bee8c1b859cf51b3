"""A random def's body as text, with its loops or with their statements written out. The compiler has no part in it.

loop = For("t", "0", "2", body=[Line("Y(t) = X(t)")])
looped([loop])                 ->  ["for t in 0:2 {", "  Y(t) = X(t)", "}"]
written_out([loop], {})        ->  ["Y((0)) = X((0))", "Y((1)) = X((1))"]
"""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Line:
    text: str
    meaning: tuple = ()  # the lines that say the same outside a loop, if it does not itself


@dataclass
class For:
    turn: str
    start: str
    stop: str
    is_reversed: bool = False
    dim: str = ""  # the size that `turn` stays below
    margin: int = 0  # how far back a read may go from the first turn
    body: list = field(default_factory=list)
    locals: list = field(default_factory=list)  # names that are new in each turn


def looped(body):
    lines = []
    for item in body:
        if isinstance(item, Line):
            lines.append(item.text)
        else:
            turns = f"{item.start}:{item.stop}"
            head = f"for {item.turn} in {f'reversed({turns})' if item.is_reversed else turns} {{"
            lines += [head, *(f"  {line}" for line in looped(item.body)), "}"]
    return lines


def written_out(body, values):
    """`values` holds the sizes, and the turns of the loops around `body`."""
    lines = []
    for item in body:
        if isinstance(item, Line):
            lines += item.meaning or [item.text]
            continue
        turns = range(*(eval(bound.replace("/", "//"), dict(values)) for bound in (item.start, item.stop)))
        for turn in reversed(turns) if item.is_reversed else turns:
            for line in written_out(item.body, values | {item.turn: turn}):
                line = re.sub(rf"\b{item.turn}\b", f"({turn})", line)
                lines.append(re.sub(rf"\b({'|'.join(item.locals) or '(?!)'})(_\w+)?\b", rf"\g<0>_{turn}", line))
    return lines
