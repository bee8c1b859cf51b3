; What Python does around a call, for a program that has none: checks, the thread count and scratch memory.
; cpu.py joins this to the kernel and the thread pool, and fills in the constants.

@once = internal global [2 x i64] [i64 $once_signature, i64 0]
@threads = internal global i64 0  ; 0 until `start` has run, and -1 for a bad TCDSL_NUM_THREADS
@key = internal global i64 0  ; to each thread's scratch block
@has_key = internal global i1 false

@own_variable = private constant [18 x i8] c"TCDSL_NUM_THREADS\00"
@openmp_variable = private constant [16 x i8] c"OMP_NUM_THREADS\00"
@dlopen_name = private constant [7 x i8] c"dlopen\00"
@number_format = private constant [8 x i8] c"%9ld %c\00"

; `%call` has its arguments filled in. Gives the status.
define i32 @launch(ptr %call, ptr %bytes, ptr %alignments, ptr %statuses,
                   i64 %inputs, i64 %count, i64 %shared, i64 %private, i64 %chunks) nounwind {
entry:
  %record = alloca [$ERROR_WORDS x i64]
  %pointers = getelementptr ptr, ptr %call, i64 $ARGUMENTS
  %usable = call i1 @are_usable(ptr %pointers, ptr %bytes, ptr %alignments, i64 %inputs, i64 %count)
  br i1 %usable, label %begin, label %leave
begin:
  call i32 @pthread_once(ptr @once, ptr @start)
  %threads = load i64, ptr @threads
  %counted = icmp sgt i64 %threads, 0
  br i1 %counted, label %allocate, label %leave
allocate:
  %workers = call i64 @llvm.umin.i64(i64 %threads, i64 %chunks)
  %privates = mul i64 %private, %workers
  %size = add i64 %shared, %privates
  %block = call ptr @reserve(i64 %size)
  %missing = icmp eq ptr %block, null
  br i1 %missing, label %leave, label %run
run:
  %scratch = getelementptr i8, ptr %block, i64 4096
  %scratch.at = getelementptr ptr, ptr %call, i64 $SCRATCH
  store ptr %scratch, ptr %scratch.at
  %record.at = getelementptr ptr, ptr %call, i64 $ERROR
  store ptr %record, ptr %record.at
  %pool.at = getelementptr ptr, ptr %call, i64 $PARALLEL_FOR
  store ptr @tcdsl_parallel_for, ptr %pool.at
  %threads.at = getelementptr ptr, ptr %call, i64 $THREADS
  store i64 %threads, ptr %threads.at
  %result = call i32 @$ENTRY(ptr %call)
  call void @release(ptr %block)
  %passed = icmp eq i32 %result, 0
  br i1 %passed, label %leave, label %failed
failed:  ; see Interface.status_table
  %site = load i64, ptr %record
  %first.at = getelementptr [2 x i64], ptr %statuses, i64 %site, i64 0
  %first = load i64, ptr %first.at
  %place.at = getelementptr [2 x i64], ptr %statuses, i64 %site, i64 1
  %place = load i64, ptr %place.at
  %fault.at = getelementptr i64, ptr %record, i64 %place
  %fault = load i64, ptr %fault.at
  %row = add i64 %first, %fault
  %code.at = getelementptr i64, ptr %statuses, i64 %row
  %code.wide = load i64, ptr %code.at
  %code = trunc i64 %code.wide to i32
  br label %leave
leave:
  %status = phi i32 [ $ERROR_POINTER, %entry ], [ $ERROR_THREADS, %begin ], [ $ERROR_MEMORY, %allocate ],
                    [ $OK, %run ], [ %code, %failed ]
  ret i32 %status
}

; No array with elements is null or misaligned, and no output overlaps an argument before it.
define i1 @are_usable(ptr %pointers, ptr %bytes, ptr %alignments, i64 %inputs, i64 %count) nounwind {
entry:
  br label %argument
argument:
  %k = phi i64 [ 0, %entry ], [ %k.next, %next ]
  %start.at = getelementptr i64, ptr %pointers, i64 %k
  %start = load i64, ptr %start.at
  %size.at = getelementptr i64, ptr %bytes, i64 %k
  %size = load i64, ptr %size.at
  %empty = icmp eq i64 %size, 0
  br i1 %empty, label %next, label %alone
alone:
  %alignment.at = getelementptr i64, ptr %alignments, i64 %k
  %alignment = load i64, ptr %alignment.at
  %low.mask = sub i64 %alignment, 1
  %low = and i64 %start, %low.mask
  %misaligned = icmp ne i64 %low, 0
  %null = icmp eq i64 %start, 0
  %bad = or i1 %misaligned, %null
  %end = add i64 %start, %size
  %is_output = icmp uge i64 %k, %inputs
  %others = select i1 %is_output, i64 %k, i64 0
  br i1 %bad, label %no, label %other
other:
  %j = phi i64 [ 0, %alone ], [ %j.next, %compare ]
  %left = icmp ult i64 %j, %others
  br i1 %left, label %compare, label %next
compare:
  %other.start.at = getelementptr i64, ptr %pointers, i64 %j
  %other.start = load i64, ptr %other.start.at
  %other.size.at = getelementptr i64, ptr %bytes, i64 %j
  %other.size = load i64, ptr %other.size.at
  %other.end = add i64 %other.start, %other.size
  %common.start = call i64 @llvm.umax.i64(i64 %start, i64 %other.start)
  %common.end = call i64 @llvm.umin.i64(i64 %end, i64 %other.end)
  %overlap = icmp ult i64 %common.start, %common.end
  %j.next = add i64 %j, 1
  br i1 %overlap, label %no, label %other
next:
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, %count
  br i1 %more, label %argument, label %yes
yes:
  ret i1 true
no:
  ret i1 false
}

define void @start() nounwind {
  call void @tcdsl_reset_pool()
  call i32 @pthread_atfork(ptr null, ptr null, ptr @tcdsl_reset_pool)
  %refused = call i32 @pthread_key_create(ptr @key, ptr @free)
  %has_key = icmp eq i32 %refused, 0
  store i1 %has_key, ptr @has_key
  %threads = call i64 @count_threads()
  store i64 %threads, ptr @threads
  call void @stay_loaded()
  ret void
}

; The pool's threads never end, so a shared library that holds their code must survive dlclose.
define void @stay_loaded() nounwind {
entry:
  %info = alloca [4 x ptr]
  %can_find = icmp ne ptr @dladdr, null
  %can_open = icmp ne ptr @dlsym, null
  %dynamic = and i1 %can_find, %can_open
  br i1 %dynamic, label %find, label %done
find:
  %found = call i32 @dladdr(ptr @threads, ptr %info)
  %known = icmp ne i32 %found, 0
  br i1 %known, label %look, label %done
look:  ; by name, as a static link warns of any reference to it
  %dlopen = call ptr @dlsym(ptr inttoptr (i64 $any_library to ptr), ptr @dlopen_name)
  %present = icmp ne ptr %dlopen, null
  br i1 %present, label %pin, label %done
pin:
  %path = load ptr, ptr %info
  call ptr %dlopen(ptr %path, i32 $keep_loaded)
  call ptr @dlerror()  ; it fails for a program, which needs no pinning
  br label %done
done:
  ret void
}

; The same rule as in runtime/threads.py: only a bad value of our own variable is an error.
define i64 @count_threads() nounwind {
entry:
  %mask = alloca i1024
  %own = call i64 @read_count(ptr @own_variable, i1 false)
  %unset = icmp eq i64 %own, 0
  br i1 %unset, label %openmp, label %given
given:
  %fits = icmp sle i64 %own, $MAX_THREADS
  %checked = select i1 %fits, i64 %own, i64 -1
  ret i64 %checked
openmp:
  %theirs = call i64 @read_count(ptr @openmp_variable, i1 true)
  %valid = icmp sgt i64 %theirs, 0
  br i1 %valid, label %limit, label %affinity
affinity:
  store i1024 0, ptr %mask
  %refused = $get_affinity
  %bits = load i1024, ptr %mask
  %usable.wide = call i1024 @llvm.ctpop.i1024(i1024 %bits)
  %usable = trunc i1024 %usable.wide to i64
  %known = icmp eq i32 %refused, 0
  br i1 %known, label %ration, label %online
online:
  %all = call i64 @sysconf(i32 $online_cores)
  br label %ration
ration:
  %cores = phi i64 [ %usable, %affinity ], [ %all, %online ]
  %quota = call i64 @quota_cores()
  %allowed = call i64 @llvm.umin.i64(i64 %cores, i64 %quota)
  br label %limit
limit:
  %count = phi i64 [ %theirs, %openmp ], [ %allowed, %ration ]
  %positive = call i64 @llvm.smax.i64(i64 %count, i64 1)
  %limited = call i64 @llvm.umin.i64(i64 %positive, i64 $MAX_THREADS)
  ret i64 %limited
}

; The positive number that a variable holds; 0 if it is unset or blank, and otherwise -1.
define i64 @read_count(ptr %variable, i1 %may_be_list) nounwind {
entry:
  %number.at = alloca i64
  %after.at = alloca i8
  %text = call ptr @getenv(ptr %variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %none, label %scan
scan:
  store i64 0, ptr %number.at
  store i8 0, ptr %after.at
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %text, ptr @number_format, ptr %number.at, ptr %after.at)
  %blank = icmp slt i32 %fields, 0
  br i1 %blank, label %none, label %judge
judge:
  %number = load i64, ptr %number.at
  %after = load i8, ptr %after.at
  %whole = icmp eq i8 %after, 0
  %comma = icmp eq i8 %after, 44
  %listed = and i1 %comma, %may_be_list
  %ends = or i1 %whole, %listed
  %positive = icmp sgt i64 %number, 0
  %good = and i1 %ends, %positive
  %count = select i1 %good, i64 %number, i64 -1
  ret i64 %count
none:
  ret i64 0
}

; A block is a page that holds its size and whether its thread keeps it, then that many bytes.
; Fresh pages are slow, so a thread keeps its largest block, within a limit, until it ends.
define ptr @reserve(i64 %size) nounwind {
entry:
  %block.at = alloca ptr
  %has_key = load i1, ptr @has_key
  %key = load i64, ptr @key
  %modest = icmp ule i64 %size, $MAX_KEPT_BYTES
  %keepable = and i1 %has_key, %modest
  br i1 %keepable, label %look, label %allocate
look:
  %old = call ptr @pthread_getspecific(i64 %key)
  %first = icmp eq ptr %old, null
  br i1 %first, label %allocate, label %measure
measure:
  %old.size = load i64, ptr %old
  %enough = icmp uge i64 %old.size, %size
  br i1 %enough, label %reuse, label %discard
reuse:
  ret ptr %old
discard:
  call i32 @pthread_setspecific(i64 %key, ptr null)
  call void @free(ptr %old)
  br label %allocate
allocate:
  %total = add i64 %size, 4096
  %large = icmp uge i64 %total, 2097152
  %alignment = select i1 %large, i64 2097152, i64 4096
  %refused = call i32 @posix_memalign(ptr %block.at, i64 %alignment, i64 %total)
  %allocated = icmp eq i32 %refused, 0
  br i1 %allocated, label %place, label %fail
fail:
  ret ptr null
place:
  %block = load ptr, ptr %block.at
  br i1 %large, label %advise, label %label
advise:
  call i32 @madvise(ptr %block, i64 %total, i32 $huge_pages)
  br label %label
label:
  store i64 %size, ptr %block
  %kept.at = getelementptr i64, ptr %block, i64 1
  store i1 false, ptr %kept.at
  br i1 %keepable, label %keep, label %done
keep:
  %unset = call i32 @pthread_setspecific(i64 %key, ptr %block)
  %kept = icmp eq i32 %unset, 0
  store i1 %kept, ptr %kept.at
  br label %done
done:
  ret ptr %block
}

define void @release(ptr %block) nounwind {
  %kept.at = getelementptr i64, ptr %block, i64 1
  %kept = load i1, ptr %kept.at
  br i1 %kept, label %done, label %discard
discard:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

declare extern_weak i32 @dladdr(ptr, ptr)
declare extern_weak ptr @dlerror()
declare extern_weak ptr @dlsym(ptr, ptr)
declare void @free(ptr)
declare ptr @getenv(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sscanf(ptr, ptr, ...)
declare i64 @sysconf(i32)
