; The CPU's part of handler.ll: XLA's call frame becomes the argument block of tcdsl/codegen/abi.py.

; entry, parallel_for, threads, number of symbols, symbols, and for each result the bytes that are to have huge pages
%Details = type { ptr, ptr, i64, i64, ptr, ptr }

define ptr @tcdsl(ptr %frame) nounwind {
  %outcome = call ptr @handle(ptr %frame, i32 0)
  ret ptr %outcome
}

define internal ptr @run(ptr %frame, ptr %record, i64 %arrays, ptr %details) nounwind {
entry:
  %error = alloca { [$WATCH x i64], ptr }
  %fields = load %Details, ptr %details
  %kernel = extractvalue %Details %fields, 0
  %pool = extractvalue %Details %fields, 1
  %threads = extractvalue %Details %fields, 2
  %symbol_count = extractvalue %Details %fields, 3
  %symbols = extractvalue %Details %fields, 4
  %values = add i64 %arrays, %symbol_count
  %words = add i64 %values, $ARGUMENTS
  %call = alloca i64, i64 %words

  %aligned = call i64 @aligned_scratch(ptr %frame)
  %scratch.at = getelementptr i64, ptr %call, i64 $SCRATCH
  store i64 %aligned, ptr %scratch.at
  %watch.at = getelementptr i64, ptr %error, i64 $WATCH
  store ptr null, ptr %watch.at
  %error.at = getelementptr i64, ptr %call, i64 $ERROR
  store ptr %error, ptr %error.at
  %pool.at = getelementptr i64, ptr %call, i64 $PARALLEL_FOR
  store ptr %pool, ptr %pool.at
  %threads.at = getelementptr i64, ptr %call, i64 $THREADS
  store i64 %threads, ptr %threads.at

  %inputs.at = getelementptr i64, ptr %call, i64 $ARGUMENTS
  call void @put_arrays(ptr %inputs.at, ptr %frame, i64 %arrays)
  %symbols.at = getelementptr i64, ptr %inputs.at, i64 %arrays
  %symbol_bytes = mul i64 %symbol_count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %symbols.at, ptr %symbols, i64 %symbol_bytes, i1 false)
  %large = extractvalue %Details %fields, 5
  %inputs = call i64 @count(ptr %frame, i64 $CallFrame_args_size)
  %outputs = sub i64 %arrays, %inputs
  %results = call ptr @field(ptr %frame, i64 $CallFrame_rets_rets)
  call void @ask_for_huge_pages(ptr %results, ptr %large, i64 %outputs)

  ; XLA's threads flush subnormal numbers to zero. The pool's do not, unless they inherit that when they are started.
  %mode = call i64 @float_mode()
  %flushing = and i64 %mode, $FLUSHING
  %exact = xor i64 %mode, %flushing
  call void @set_float_mode(i64 %exact)
  %status = call i32 %kernel(ptr %call)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %fail
fail:
  %failure = call ptr @failure(ptr %frame, ptr %record, ptr %inputs.at)
  br label %done
done:
  %outcome = phi ptr [ null, %entry ], [ %failure, %fail ]
  call void @set_float_mode(i64 %mode)
  ret ptr %outcome
}

; For the buffers 0 to `%last`. It is only advice, which a system may not take.
define internal void @ask_for_huge_pages(ptr %buffers, ptr %sizes, i64 %last) nounwind {
entry:
  br label %look
look:
  %n = phi i64 [ 0, %entry ], [ %next, %step ]
  %size.at = getelementptr i64, ptr %sizes, i64 %n
  %size = load i64, ptr %size.at
  %small = icmp eq i64 %size, 0
  br i1 %small, label %step, label %ask
ask:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %n
  %buffer = load ptr, ptr %buffer.at
  %start = call i64 @count(ptr %buffer, i64 $Buffer_data)
  %stop = add i64 %start, %size
  %beyond = add i64 %start, $PAGE
  %first = and i64 %beyond, -$PAGE
  %end = and i64 %stop, -$PAGE
  %length = sub i64 %end, %first
  call i32 @madvise(i64 %first, i64 %length, i32 $MADV_HUGEPAGE)
  br label %step
step:
  %next = add i64 %n, 1
  %more = icmp slt i64 %n, %last
  br i1 %more, label %look, label %done
done:
  ret void
}

$float_mode

declare i32 @madvise(i64, i64, i32)
