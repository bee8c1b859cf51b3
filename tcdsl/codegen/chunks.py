"""Fixed LLVM functions that deal a parallel loop's chunks (its iterations) to the workers, with work stealing.

Each worker takes an id, works through its own *share*, a run of consecutive chunks, and then helps with the others'
shares. So the loop completes however many workers turn up, and however late.

An exported kernel holds these functions. Those that run in this process share one copy, as compiling them would take
a tenth of LLVM's time for each.
"""

from __future__ import annotations

from tcdsl.codegen import abi
from tcdsl.schedule.machines import Cpu

# A job is the words {workers, call, shares, arrivals, departures}. A share is {next, end}, on a cache line of its own.

RUN = f"""\
define internal void @tcdsl.run(ptr %call, ptr %work, i64 %chunks) #0 {{
entry:
  %job = alloca [5 x i64], align 64
  %threads.at = getelementptr i64, ptr %call, i64 {abi.THREADS}
  %threads = load i64, ptr %threads.at
  %enough = icmp ult i64 %threads, %chunks
  %workers = select i1 %enough, i64 %threads, i64 %chunks
  %shares = alloca [16 x i64], i64 %workers, align 64
  store i64 %workers, ptr %job
  %call.at = getelementptr i64, ptr %job, i64 1
  store ptr %call, ptr %call.at
  %shares.at = getelementptr i64, ptr %job, i64 2
  store ptr %shares, ptr %shares.at
  %arrivals = getelementptr i64, ptr %job, i64 {abi.ARRIVALS}
  store i64 0, ptr %arrivals
  %departures = getelementptr i64, ptr %job, i64 {abi.DEPARTURES}
  store i64 0, ptr %departures
  br label %divide
divide:
  %share = phi i64 [ 0, %entry ], [ %following, %divide ]
  %start = phi i64 [ 0, %entry ], [ %end, %divide ]
  %chunks.left = sub i64 %chunks, %start
  %workers.left = sub i64 %workers, %share
  %size = udiv i64 %chunks.left, %workers.left
  %end = add i64 %start, %size
  %next.at = getelementptr [16 x i64], ptr %shares, i64 %share
  store i64 %start, ptr %next.at
  %end.at = getelementptr i64, ptr %next.at, i64 1
  store i64 %end, ptr %end.at
  %following = add i64 %share, 1
  %more = icmp ult i64 %following, %workers
  br i1 %more, label %divide, label %divided
divided:
  %single = icmp eq i64 %workers, 1
  br i1 %single, label %alone, label %together
alone:
  call void %work(ptr %job)
  ret void
together:
  %parallel_for.at = getelementptr ptr, ptr %call, i64 {abi.PARALLEL_FOR}
  %parallel_for = load ptr, ptr %parallel_for.at
  ; Always all threads: OpenMP ends and restarts its threads when a team's size changes.
  %team = trunc i64 %threads to i32
  call void %parallel_for(ptr %work, ptr %job, i32 %team, i32 0)
  ret void
}}"""

# Gives a chunk, or -1 when none is left. `%place` holds the share that this worker has got to.
CLAIM = """\
define internal i64 @tcdsl.claim(ptr %shares, i64 %workers, i64 %worker, ptr %place) #0 {
entry:
  %last = load i64, ptr %place
  br label %try
try:
  %share = phi i64 [ %last, %entry ], [ %following, %empty ]
  %next.at = getelementptr [16 x i64], ptr %shares, i64 %share
  %chunk = atomicrmw add ptr %next.at, i64 1 monotonic
  %end.at = getelementptr i64, ptr %next.at, i64 1
  %end = load i64, ptr %end.at
  %inside = icmp slt i64 %chunk, %end
  br i1 %inside, label %found, label %empty
found:
  store i64 %share, ptr %place
  ret i64 %chunk
empty:
  %after = add i64 %share, 1
  %wraps = icmp eq i64 %after, %workers
  %following = select i1 %wraps, i64 0, i64 %after
  %home = icmp eq i64 %following, %worker
  br i1 %home, label %none, label %try
none:
  ret i64 -1
}"""

# The start of a worker's function, which takes `%job`.
ARRIVE = f"""\
  %place = alloca i64
  %workers = load i64, ptr %job
  %call.at = getelementptr i64, ptr %job, i64 1
  %call = load ptr, ptr %call.at
  %shares.at = getelementptr i64, ptr %job, i64 2
  %shares = load ptr, ptr %shares.at
  %arrivals = getelementptr i64, ptr %job, i64 {abi.ARRIVALS}
  %worker = atomicrmw add ptr %arrivals, i64 1 monotonic
  store i64 %worker, ptr %place
  %needed = icmp ult i64 %worker, %workers"""

NEXT_CHUNK = "call i64 @tcdsl.claim(ptr %shares, i64 %workers, i64 %worker, ptr %place)"

# Gives whether to stop. Being cold, it costs its callers no registers on their usual paths.
POLL = f"""\
define internal i32 @tcdsl.poll(ptr %call, ptr %job) cold #0 {{
entry:
  %record.at = getelementptr ptr, ptr %call, i64 {abi.ERROR}
  %record = load ptr, ptr %record.at
  %watch.at = getelementptr ptr, ptr %record, i64 {abi.WATCH}
  %watch = load ptr, ptr %watch.at
  %unwatched = icmp eq ptr %watch, null
  br i1 %unwatched, label %proceed, label %ask
ask:
  %look = load ptr, ptr %watch
  %stop = call i32 %look(ptr %watch, ptr %job)
  ret i32 %stop
proceed:
  ret i32 0
}}"""


FUNCTIONS = {"tcdsl.run": RUN, "tcdsl.claim": CLAIM, "tcdsl.poll": POLL}


def declaration(symbol: str) -> str:
    """For a kernel that leaves one of `FUNCTIONS` to the shared copy."""
    return FUNCTIONS[symbol].partition(" {\n")[0].replace("define internal", "declare")


def shared_llvm(cpu: Cpu) -> str:
    """A module that exports all of `FUNCTIONS`."""
    functions = (text.replace("define internal", "define") for text in FUNCTIONS.values())
    return "\n\n".join([f'target triple = "{cpu.triple}"', *functions, "attributes #0 = { nounwind }\n"])
