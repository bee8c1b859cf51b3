; Runs a kernel from Python's main thread, which takes the GIL now and then to run the handlers of pending signals.
; If one raises, the kernel stops. The contract of `look` is in tcdsl/codegen/abi.py; signals.py fills in the constants.

; `look`, whether to stop, the main thread, its process, its Python state, and the period of its last look.
%Watch = type { ptr, i64, i64, i32, ptr, i64 }

@forked = private constant [53 x i8] c"a signal handler forked, and the kernel cannot go on\00"
@PyExc_RuntimeError = external global ptr

; Called with the GIL. A handler's exception is left set.
define i32 @tcdsl_run_watched(ptr %kernel, ptr %call) nounwind {
  %watch = alloca %Watch, align 128
  %thread = call i64 @pthread_self()
  %process = call i32 @getpid()
  %python = call ptr @PyEval_SaveThread()
  %with.thread = insertvalue %Watch { ptr @look, i64 0, i64 0, i32 0, ptr null, i64 0 }, i64 %thread, 2
  %with.process = insertvalue %Watch %with.thread, i32 %process, 3
  %with.python = insertvalue %Watch %with.process, ptr %python, 4
  store %Watch %with.python, ptr %watch
  %record.at = getelementptr ptr, ptr %call, i64 $ERROR
  %record = load ptr, ptr %record.at
  %watch.at = getelementptr ptr, ptr %record, i64 $WATCH
  store ptr %watch, ptr %watch.at
  call i1 @run_handlers_if_due(ptr %watch)  ; the first call only notes the time
  %status = call i32 %kernel(ptr %call)
  store ptr null, ptr %watch.at
  call void @PyEval_RestoreThread(ptr %python)
  ret i32 %status
}

define internal i32 @look(ptr %watch, ptr %job) nounwind {
entry:
  %stop.at = getelementptr %Watch, ptr %watch, i32 0, i32 1
  %main.at = getelementptr %Watch, ptr %watch, i32 0, i32 2
  %arrivals.at = getelementptr i64, ptr %job, i64 $ARRIVALS
  %departures.at = getelementptr i64, ptr %job, i64 $DEPARTURES
  %main = load i64, ptr %main.at
  %thread = call i64 @pthread_self()
  %is_main = icmp eq i64 %thread, %main
  %leaving = icmp ne ptr %job, null
  br i1 %leaving, label %depart, label %check
depart:
  atomicrmw add ptr %departures.at, i64 1 seq_cst
  br label %check
check:
  %round = phi i32 [ 0, %entry ], [ 0, %depart ], [ %following, %yield ], [ %capped, %nap ]
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %stopped = icmp ne i64 %stop, 0
  br i1 %stopped, label %halt, label %running
running:
  br i1 %is_main, label %serve, label %proceed
serve:
  %raised = call i1 @run_handlers_if_due(ptr %watch)
  br i1 %raised, label %announce, label %served
served:
  br i1 %leaving, label %count, label %proceed
count:  ; Once the main thread is in the pool's or OpenMP's barrier, it serves no signals.
  %departures = load atomic i64, ptr %departures.at seq_cst, align 8
  %arrivals = load atomic i64, ptr %arrivals.at seq_cst, align 8
  %all_gone = icmp eq i64 %departures, %arrivals
  br i1 %all_gone, label %proceed, label %wait
wait:
  %following = add i32 %round, 1
  %microseconds = sub i32 %following, $YIELDS
  %patient = icmp sle i32 %microseconds, 0
  br i1 %patient, label %yield, label %nap
yield:
  call i32 @sched_yield()
  br label %check
nap:  ; Each is a microsecond longer, so the last is a small part of the whole wait.
  call i32 @usleep(i32 %microseconds)
  %capped = call i32 @llvm.umin.i32(i32 %following, i32 $MAX_ROUND)
  br label %check
announce:
  store atomic i64 1, ptr %stop.at monotonic, align 8
  br label %halt
halt:
  ret i32 1
proceed:
  ret i32 0
}

; Gives whether an exception is set.
define internal i1 @run_handlers_if_due(ptr %watch) nounwind {
entry:
  %time = alloca { i64, i64 }
  %process.at = getelementptr %Watch, ptr %watch, i32 0, i32 3
  %python.at = getelementptr %Watch, ptr %watch, i32 0, i32 4
  %period.at = getelementptr %Watch, ptr %watch, i32 0, i32 5
  call i32 @clock_gettime(i32 $coarse_clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %period = udiv i64 %now, $PERIOD
  %last = load i64, ptr %period.at
  store i64 %period, ptr %period.at
  %same = icmp eq i64 %period, %last
  %first = icmp eq i64 %last, 0
  %early = or i1 %same, %first
  br i1 %early, label %later, label %handle
later:
  ret i1 false
handle:
  %python = load ptr, ptr %python.at
  call void @PyEval_RestoreThread(ptr %python)
  %status = call i32 @PyErr_CheckSignals()
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %done, label %identify
identify:  ; A child has none of the workers, whose chunks would be left undone.
  %process = load i32, ptr %process.at
  %current = call i32 @getpid()
  %is_child = icmp ne i32 %current, %process
  br i1 %is_child, label %refuse, label %done
refuse:
  %type = load ptr, ptr @PyExc_RuntimeError
  call void @PyErr_SetString(ptr %type, ptr @forked)
  br label %done
done:
  %failed = phi i1 [ true, %handle ], [ false, %identify ], [ true, %refuse ]
  call ptr @PyEval_SaveThread()
  ret i1 %failed
}

declare i32 @PyErr_CheckSignals()
declare void @PyErr_SetString(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare i32 @clock_gettime(i32, ptr)
declare i32 @getpid()
declare i64 @pthread_self()
declare i32 @sched_yield()
declare i32 @usleep(i32)
