"""A loop kernel as a module of LLVM IR: a function for the entry, each section and each parallel loop.

print_llvm(kernel, cpu)   ->   'define i32 @"tcdsl_kernel"(ptr %call) #0 { ...'
"""

from __future__ import annotations

from tcdsl.codegen import abi, chunks
from tcdsl.codegen.llvm import clearing
from tcdsl.codegen.llvm.builder import LlvmBuilder, Module, Term, identifier, spell
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.deep_loops import hidden_levels
from tcdsl.codegen.llvm.shared_pointers import shared_pointers
from tcdsl.codegen.llvm.values import Values
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.nodes import Block, Instruction, Literal, LoopKernel, Name, Value
from tcdsl.ir.types import Type
from tcdsl.schedule.machines import Cpu
from tcdsl.support.errors import CompilerBug, Error

_EVEN_ODDS = ', !prof !{!"branch_weights", i32 1, i32 1}'


def print_llvm(kernel: LoopKernel, cpu: Cpu, entry: str = abi.ENTRY, is_standalone: bool = True) -> str:
    """`entry` is the only symbol that other objects see; `abi` says how to call it.

    A module that is not standalone only declares the functions of `chunks.py`.
    """
    module = Module(cpu)
    function = _Function(module, kernel, "", "kernel")
    function.find_private("0")
    function.block(kernel.body)
    function.b.do("ret i32 0")
    if entry in module.declarations or entry.startswith(("llvm.", "tcdsl.")) or not entry or "\0" in entry:
        raise Error(f"the kernel cannot be called {entry!r}", hint="choose a name that the C library lacks")
    quoted = "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in entry.encode())
    function.b.finish(function.symbol, f'i32 @"{quoted}"(ptr %call)')
    for symbol in chunks.FUNCTIONS:
        if symbol in module.definitions and not is_standalone:
            module.definitions[symbol] = chunks.declaration(symbol)
    return module.text(kernel.name)


class _Function:
    def __init__(self, module: Module, kernel: LoopKernel, kind: str, title: str) -> None:
        self.module = module
        self.kernel = kernel
        self.title = title
        self.symbol = f"tcdsl.{identifier(title)}{kind}.{len(module.definitions)}"
        module.definitions[self.symbol] = ""  # callers come before their callees in the text
        self.b = LlvmBuilder(module)
        self.values = Values(self.b, len(kernel.arguments))
        self.can_fail = False
        self.is_worker = False
        self.depth = 0  # of the loops around the present instruction
        self.hidden_levels = 0  # how many of them, from the outermost, LLVM is not to follow

    def find_private(self, worker: str) -> None:
        scratch = self.values.word(abi.SCRATCH, "scratch")
        start, size = (
            self.values.extent(abi.padded(n)) for n in (self.kernel.workspace_bytes, self.kernel.private_bytes)
        )
        first = self.b.at_entry("first", f"getelementptr i8, ptr {scratch}, {start.typed}")
        if size.number is None:
            worker = self.b.at_entry("own", f"mul {size.typed}, {worker}")
        self.b.prologue.append(
            f"  %private = getelementptr [{1 if size.number is None else size.text} x i8], ptr {first}, i64 {worker}"
        )

    def block(self, block: Block) -> None:
        with self.values.scope(shared_pointers(block, self.depth)):
            self.instructions(block)

    def instructions(self, block: Block) -> None:
        for instruction in block:
            self.values.shared.clear()
            self.b.stem = "t"
            self.instruction(instruction)

    def instruction(self, instruction: Instruction) -> None:
        b, values = self.b, self.values
        match instruction:
            case loops.Let(name, value):
                values.terms[name.name] = self.named(name, value)
            case loops.Assign(name, value):
                b.do(f"store {self.named(name, value).typed}, ptr {values.slots[name.name]}")
            case loops.Store(address, value, mask):
                values.store(address, value, mask)
            case loops.Declare(name, value):
                slot = b.at_entry(identifier(name.name), f"alloca {spell(name.type, name.lanes)}")
                b.do(f"store {self.named(name, value).typed}, ptr {slot}")
                values.slots[name.name] = slot
            case loops.Clear(address, count):
                self.module.definitions[clearing.SYMBOL] = clearing.DEFINITION
                self.module.declarations[clearing.FENCE] = f"declare void @{clearing.FENCE}()"
                size = b.binary("mul", values.term(count), address.buffer.type.bytes)
                b.do(f"call void @{clearing.SYMBOL}(ptr {values.pointer(address)}, {size.typed})")
            case loops.Prefetch(address, write):
                hints = [("i32", str(int(write))), ("i32", "2"), ("i32", "1")]  # the second level; data, not code
                b.do(b.external("llvm.prefetch.p0", "void", [("ptr", values.pointer(address)), *hints]))
            case loops.For():
                self.loop(instruction)
            case loops.Bind(turn, value):
                values.bind(turn, values.term(value))
            case loops.If():
                self.branch(instruction)
            case loops.Parallel():
                self.parallel(instruction)
            case loops.Poll():
                self.leave_unless_zero(self.poll("null"))
            case loops.Fail():
                self.fail(instruction)
            case loops.Section():
                self.section(instruction)

    def named(self, name: Name, value: Value) -> Term:
        self.b.stem = identifier(name.name)
        term = self.values.term(value)
        if term.type is not name.type or term.lanes != name.lanes:
            raise CompilerBug(f"{name} is given {term.lanes} x {term.type.value}")
        return term

    def loop(self, loop: loops.For) -> None:
        b = self.b
        start, stop = self.values.term(loop.start), self.values.term(loop.stop)
        self.values.work_out_sizes(loop.body)
        stem = b.fresh(identifier(loop.variable.name))
        before, body, latch, after = b.block, f"{stem}.loop", f"{stem}.again", f"{stem}.done"
        if start.number is None or stop.number is None:
            b.do(f"br {b.compare('slt', start, stop).typed}, label %{body}, label %{after}")
        elif start.number < stop.number:
            b.do(f"br label %{body}")
        else:
            return
        b.start(body)
        b.do(f"%{stem} = phi i64 [ {start.text}, %{before} ], [ %{stem}.next, %{latch} ]")
        variable = Term(f"%{stem}", Type.INT64, 1)
        self.hidden_levels = self.hidden_levels if self.depth else hidden_levels(loop)
        if self.depth < self.hidden_levels:  # LLVM would take a `freeze` of the counter itself out of the loop
            variable = b.unary("freeze", b.binary("xor", variable, 0))
        self.values.terms[loop.variable.name] = variable
        self.depth += 1
        self.block(loop.body)
        self.depth -= 1
        b.do(f"br label %{latch}")
        b.start(latch)
        b.do(f"%{stem}.next = add nsw i64 %{stem}, {loop.step}")
        b.do(f"%{stem}.more = icmp slt i64 %{stem}.next, {stop.text}")
        b.do(f"br i1 %{stem}.more, label %{body}, label %{after}{_EVEN_ODDS * loop.is_short}")
        b.start(after)

    def branch(self, branch: loops.If) -> None:
        otherwise = (lambda: self.block(branch.otherwise)) if branch.otherwise else None
        self.b.branch(self.values.term(branch.condition), lambda: self.block(branch.then), otherwise)

    def fail(self, fail: loops.Fail) -> None:
        if len(fail.details) > abi.MAX_DETAILS:
            raise CompilerBug(f"a failure has {len(fail.details)} details")
        b = self.b
        details = [cast(b, self.values.term(detail), Type.INT64).text for detail in fail.details]
        error = self.values.word(abi.ERROR, "error")
        for place, word in enumerate([fail.site, len(details), *details]):
            b.do(f"store i64 {word}, ptr {b.register(f'getelementptr i64, ptr {error}, i64 {place}')}")
        self.give_up(b.fresh("unreached"))

    def give_up(self, following: str) -> None:
        self.b.do("ret i32 1")
        self.b.start(following)
        self.can_fail = True

    def section(self, section: loops.Section) -> None:
        inner = _Function(self.module, self.kernel, "", section.title)
        inner.block(section.body)
        inner.b.do("ret i32 0")
        signature = f"i32 @{inner.symbol}(ptr %call, ptr %private)"
        inner.b.finish(inner.symbol, f"internal {signature}")
        status = self.b.emit(f"call {signature}", Type.INT32, 1)
        if inner.can_fail and self.is_worker:
            raise CompilerBug("a parallel loop can fail")
        if inner.can_fail:
            self.leave_unless_zero(status)

    def poll(self, job: str) -> Term:
        self.module.definitions["tcdsl.poll"] = chunks.POLL
        return self.b.emit(f"call i32 @tcdsl.poll(ptr %call, ptr {job})", Type.INT32, 1)

    def leave_unless_zero(self, status: Term) -> None:
        b = self.b
        failed, passed = "leave" if self.is_worker else b.fresh("failed"), b.fresh("passed")
        b.do(f"br {b.compare('eq', status, 0).typed}, label %{passed}, label %{failed}")
        if self.is_worker:
            b.start(passed)
        else:
            b.start(failed)
            self.give_up(passed)

    def parallel(self, loop: loops.Parallel) -> None:
        if loop.chunks == 1:
            self.block((*loop.setup, loops.Let(loop.variable, Literal(0, Type.INT64)), *loop.body))
        elif loop.chunks:
            worker = _Function(self.module, self.kernel, ".worker", self.title)
            worker.work(loop)
            self.module.definitions.update({"tcdsl.run": chunks.RUN, "tcdsl.claim": chunks.CLAIM})
            self.b.do(f"call void @tcdsl.run(ptr %call, ptr @{worker.symbol}, {self.values.extent(loop.chunks).typed})")

    def work(self, loop: loops.Parallel) -> None:
        """A worker claims its first chunk before the setup, which a latecomer then skips."""
        b, self.is_worker = self.b, True
        b.prologue.append(chunks.ARRIVE)
        self.find_private("%worker")
        b.do("br i1 %needed, label %arrive, label %leave")
        b.start("arrive")
        self.claim("%chunk.first", "setup")
        b.start("setup")
        self.instructions(loop.setup)
        before, variable = b.block, f"%{b.fresh(identifier(loop.variable.name))}"
        b.do("br label %chunk")
        b.start("chunk")
        b.do(f"{variable} = phi i64 [ %chunk.first, %{before} ], [ %chunk.next, %again ]")
        self.values.terms[loop.variable.name] = Term(variable, Type.INT64, 1)
        self.block(loop.body)
        b.do("br label %again")
        b.start("again")
        self.claim("%chunk.next", "chunk")
        b.start("leave")
        if loop.has_long_chunks:
            self.poll("%job")
        b.do("ret void")
        if self.can_fail:
            raise CompilerBug("a parallel loop can fail")
        b.finish(self.symbol, f"internal void @{self.symbol}(ptr %job)")

    def claim(self, chunk: str, following: str) -> None:
        self.b.do(f"{chunk} = {chunks.NEXT_CHUNK}")
        self.b.do(f"{chunk}.found = icmp sge i64 {chunk}, 0")
        self.b.do(f"br i1 {chunk}.found, label %{following}, label %leave")
