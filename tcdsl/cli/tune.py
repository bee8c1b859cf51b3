"""Search for a faster schedule of a def at these sizes, and keep it for later runs.

tcdsl tune conv conv2d --size N=8,C=64,IY=56,IX=56,M=64,KY=3,KX=3,pad=1 --seconds 60 --target cuda
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from tcdsl.api.autotune import MAX_SECONDS, check_seconds, start_session
from tcdsl.cli import options
from tcdsl.cli.bench import duration

if TYPE_CHECKING:
    from tcdsl.tuning.search import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_sized(parser)
    options.add_measured_target(parser)
    parser.add_argument("--seconds", metavar="S", type=_seconds, default=30, help="the time to take (default: 30)")


def _seconds(text: str) -> float:
    try:
        return check_seconds(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to {MAX_SECONDS:,.0f}, but got {text!r}") from None


def run(arguments: argparse.Namespace) -> None:
    sized = options.open_sized(arguments)
    session = start_session(sized.function, tuple(sized.specs), {}, arguments.seconds, arguments.target)
    precision = session.call.origin.precision.value
    heading = f"{sized.function.name}({options.describe(sized.sizes)}), {precision} precision"
    if gpu := session.subject.machine.get("gpu"):
        heading += f", for {gpu} on {session.subject.machine['measured_on']}"
    try:
        session.run()
    except KeyboardInterrupt:
        _report(f"{heading}, interrupted", session.outcome)
        raise
    _report(heading, session.outcome)


def _report(heading: str, outcome: Outcome) -> None:
    print(heading)
    if outcome.default_seconds is None or not (outcome.tried or outcome.is_exhausted):
        print("  there was no time to try a schedule; give more --seconds")
        return
    dropped = f", {outcome.wrong} dropped for other values" if outcome.wrong else ""
    dropped += f", {outcome.unfit} that spill or cannot run" if outcome.unfit else ""
    print(f"  tried    {outcome.tried:8} schedule{'s' * (outcome.tried != 1)}{dropped}")
    print(f"  default  {duration(outcome.default_seconds)}")
    if outcome.plans:
        print(f"  tuned    {duration(outcome.default_seconds * outcome.share)}, {1 / outcome.share:.2f} times as fast")
    else:
        print("  none was measurably faster")
