"""How a CPU kernel is called: the contract between the printer and whoever runs its code.

    struct call {
        char *scratch;       // `scratch_bytes` of memory, aligned to 64
        int64_t *error;      // ERROR_WORDS; after a failure: the site, the number of details, the details
        void (*parallel_for)(void (*fn)(void *), void *job, unsigned threads, unsigned flags);
        int64_t threads;     // 1 to MAX_THREADS; with 1, parallel_for may be null
        void *arguments[];   // then an int64_t for each symbol of the run-time sizes, by its number
    };
    int entry(const struct call *);  // 0 for success

`parallel_for` (as GOMP_parallel) calls `fn(job)` at least once, from at most `threads` threads, and waits for
those calls. A job starts with an int64_t: the number of calls that can be of use.

A kernel that polls reads one more word, `error[WATCH]`. It is null, or points to

    struct watch { int (*look)(struct watch *, void *job); ... };

Any worker calls `look`, and stops unless it gives 0; once it has not, it never does. `job` is null, except from a
worker that leaves a job with long chunks. A kernel that stops has failed, and records nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent
    from tcdsl.ir.loops.nodes import Block

ENTRY = "tcdsl_kernel"
SCRATCH, ERROR, PARALLEL_FOR, THREADS, ARGUMENTS = range(5)  # the words of a call
MAX_DETAILS = 160  # a value for each of 128 indices and 16 loops, and a few for the fault
ERROR_WORDS = 2 + MAX_DETAILS
WATCH = ERROR_WORDS
ARRIVALS, DEPARTURES = 3, 4  # the words of a job that count its workers; `look` keeps the second
MAX_THREADS = 1024


def padded(size: Extent) -> Extent:
    """The room taken by the workspace or one worker's memory; prefetchers must not reach a neighbour's."""
    unit = 128 if isinstance(size, int) and size < 4096 else 4096
    return (size + unit - 1) // unit * unit


def scratch_bytes(workspace_bytes: Extent, private_bytes: Extent, workers: int) -> Extent:
    """Scratch memory holds the workspace, then each worker's private memory."""
    return padded(workspace_bytes) + workers * padded(private_bytes)


def max_chunks(block: Block) -> Extent:
    """The most workers that this code can keep busy."""
    from tcdsl.arith.extents import maximum, widest  # calling a kernel needs none of these
    from tcdsl.ir.loops.nodes import Parallel
    from tcdsl.ir.loops.traverse import instructions_in

    return maximum(1, *(widest(loop.chunks) for loop in instructions_in(block) if isinstance(loop, Parallel)))
