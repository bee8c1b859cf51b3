; A pool of persistent threads behind `tcdsl_parallel_for`, whose contract is in tcdsl/codegen/abi.py.
;
; The caller offers seats, does the job too, withdraws the seats that are left and waits for the workers that
; took one. So a worker that wakes late, or could not be started, delays nobody.
; pool.py fills in the clock and the spin-loop hint, which depend on the platform.

%Event = type { [16 x i64], [16 x i64], i64 }  ; room for a mutex and a condition; how many sleep on it

@busy = internal global i64 0, align 128
@started = internal global i64 0
@state = internal global i64 0, align 128  ; low half: seats on offer; high half: workers in the job
@function = internal global ptr null
@job = internal global ptr null
@offered = internal global %Event zeroinitializer, align 128
@finished = internal global %Event zeroinitializer, align 128

; Called once after loading, and again in a forked child, which has none of the threads.
define void @tcdsl_reset_pool() nounwind {
  store i64 0, ptr @busy
  store i64 0, ptr @started
  store i64 0, ptr @state
  call void @initialise(ptr @offered)
  call void @initialise(ptr @finished)
  ret void
}

define void @tcdsl_parallel_for(ptr %function, ptr %job, i32 %threads, i32 %flags) nounwind {
entry:
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %was_busy, 0
  br i1 %free, label %offer, label %alone
alone:
  call void %function(ptr %job)
  ret void
offer:
  %useful = load i64, ptr %job
  %seats = sub i64 %useful, 1
  call void @grow(i64 %seats)
  store ptr %function, ptr @function
  store ptr %job, ptr @job
  store atomic i64 %seats, ptr @state seq_cst, align 8
  call void @wake(ptr @offered, i64 %seats)
  call void %function(ptr %job)
  atomicrmw and ptr @state, i64 -4294967296 seq_cst
  call void @await(ptr @finished, i64 -1, i1 false, i64 1000000)
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

define internal ptr @worker(ptr %unused) nounwind {
entry:
  br label %idle
idle:
  call void @await(ptr @offered, i64 4294967295, i1 true, i64 200000)
  %state = load atomic i64, ptr @state monotonic, align 8
  %seats = and i64 %state, 4294967295
  %none = icmp eq i64 %seats, 0
  br i1 %none, label %idle, label %sit
sit:
  %seated = add i64 %state, 4294967295  ; one more worker, one seat fewer
  %exchange = cmpxchg ptr @state, i64 %state, i64 %seated acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %work, label %idle
work:
  %function = load ptr, ptr @function
  %job = load ptr, ptr @job
  call void %function(ptr %job)
  %before = atomicrmw sub ptr @state, i64 4294967296 seq_cst
  %last = icmp eq i64 %before, 4294967296
  br i1 %last, label %report, label %idle
report:
  call void @wake(ptr @finished, i64 1)
  br label %idle
}

; Starts threads until there are `%wanted`, or the system refuses one.
define internal void @grow(i64 %wanted) nounwind {
entry:
  %thread = alloca i64
  %attributes = alloca [16 x i64]
  br label %check
check:
  %started = load i64, ptr @started
  %few = icmp ult i64 %started, %wanted
  br i1 %few, label %start, label %done
start:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %status = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @worker, ptr null)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %running = icmp eq i32 %status, 0
  br i1 %running, label %count, label %done
count:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  %more = add i64 %started, 1
  store i64 %more, ptr @started
  br label %check
done:
  ret void
}

define internal void @initialise(ptr %event) nounwind {
  %condition = getelementptr %Event, ptr %event, i32 0, i32 1
  %sleepers = getelementptr %Event, ptr %event, i32 0, i32 2
  call i32 @pthread_mutex_init(ptr %event, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  store i64 0, ptr %sleepers
  ret void
}

; Returns once "any of `%bits` is set in the state" equals `%wanted`. Spins for `%patience` ns, then sleeps.
define internal void @await(ptr %event, i64 %bits, i1 %wanted, i64 %patience) nounwind {
entry:
  %time = alloca { i64, i64 }
  %condition = getelementptr %Event, ptr %event, i32 0, i32 1
  %sleepers = getelementptr %Event, ptr %event, i32 0, i32 2
  br label %spin
spin:
  %spins = phi i64 [ 0, %entry ], [ %spun, %pause ], [ %spun, %yield ], [ 0, %rise ]
  %deadline = phi i64 [ 0, %entry ], [ %deadline, %pause ], [ %limit, %yield ], [ 0, %rise ]
  %state = load atomic i64, ptr @state acquire, align 8
  %masked = and i64 %state, %bits
  %any = icmp ne i64 %masked, 0
  %ready = icmp eq i1 %any, %wanted
  br i1 %ready, label %done, label %pause
pause:
  call void $spin_hint
  %spun = add i64 %spins, 1
  %phase = and i64 %spun, 127
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %spin
clock:
  call i32 @clock_gettime(i32 $monotonic_clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %later = add i64 %now, %patience
  %unset = icmp eq i64 %deadline, 0
  %limit = select i1 %unset, i64 %later, i64 %deadline
  %early = icmp slt i64 %now, %limit
  br i1 %early, label %yield, label %retire
yield:
  call i32 @sched_yield()  ; the thread that we wait for may need this core
  br label %spin
retire:
  call i32 @pthread_mutex_lock(ptr %event)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %state.last = load atomic i64, ptr @state seq_cst, align 8
  %masked.last = and i64 %state.last, %bits
  %any.last = icmp ne i64 %masked.last, 0
  %ready.last = icmp eq i1 %any.last, %wanted
  br i1 %ready.last, label %rise, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %event)
  br label %rise
rise:
  ; Spin afresh: a worker that woke too late for one job is then in time for the next.
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %event)
  br label %spin
done:
  ret void
}

; Wakes up to `%count` of those that sleep on the event. The state must have changed first.
define internal void @wake(ptr %event, i64 %count) nounwind {
entry:
  %condition = getelementptr %Event, ptr %event, i32 0, i32 1
  %sleepers.at = getelementptr %Event, ptr %event, i32 0, i32 2
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %nobody = icmp eq i64 %sleepers, 0
  br i1 %nobody, label %done, label %meet
meet:
  ; Whoever holds the mutex is between its last look at the state and its sleep.
  call i32 @pthread_mutex_lock(ptr %event)
  call i32 @pthread_mutex_unlock(ptr %event)
  %everybody = icmp uge i64 %count, %sleepers
  br i1 %everybody, label %all, label %one
all:
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
one:
  %left = phi i64 [ %count, %meet ], [ %fewer, %one ]
  call i32 @pthread_cond_signal(ptr %condition)
  %fewer = sub i64 %left, 1
  %more = icmp sgt i64 %fewer, 0
  br i1 %more, label %one, label %done
done:
  ret void
}

declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_broadcast(ptr)
