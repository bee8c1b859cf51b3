; CUDA's part of handler.ll: a call's launches go into XLA's stream, by the driver's own functions.
;
; It does what LoadedModule.run of tcdsl/runtime/cuda/launch.py does. Nothing here waits, unless the kernel has checks.

; The record's details are a list with an item for each GPU: the next, the GPU's context, the driver's functions, the
; code of launches.py, the handles of the kernel's entries, and where in scratch memory the error record is, or -1.
%Details = type { ptr, ptr, ptr, ptr, ptr, i64 }

; One call: how it ended, the stream, the item of its GPU, the address of the error record or 0, the launches so far, a
; copy of that record, and the addresses of the arrays. After those comes that of the scratch memory.
%Call = type { i64, ptr, ptr, i64, i64, [$ERROR_WORDS x i64], [0 x i64] }

define ptr @$TARGET(ptr %frame) nounwind {
  %outcome = call ptr @handle(ptr %frame, i32 0)
  ret ptr %outcome
}

define ptr @$GRAPH_TARGET(ptr %frame) nounwind {
  %outcome = call ptr @handle(ptr %frame, i32 $HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE)
  ret ptr %outcome
}

define internal ptr @run(ptr %frame, ptr %record, i64 %arrays, ptr %details) nounwind {
entry:
  %request = alloca [$Stream_Get_Args_STRUCT_SIZE x i8], align 8
  %words = add i64 %arrays, $CALL_WORDS
  %call = alloca i64, i64 %words
  store %Call zeroinitializer, ptr %call
  %addresses = getelementptr %Call, ptr %call, i32 0, i32 6
  call void @put_arrays(ptr %addresses, ptr %frame, i64 %arrays)
  %scratch = call i64 @aligned_scratch(ptr %frame)
  %scratch.at = getelementptr i64, ptr %addresses, i64 %arrays
  store i64 %scratch, ptr %scratch.at

  store [$Stream_Get_Args_STRUCT_SIZE x i8] zeroinitializer, ptr %request
  store i64 $Stream_Get_Args_STRUCT_SIZE, ptr %request
  %execution = call ptr @field(ptr %frame, i64 $CallFrame_ctx)
  %execution.at = getelementptr i8, ptr %request, i64 $Stream_Get_Args_ctx
  store ptr %execution, ptr %execution.at
  %api = call ptr @field(ptr %frame, i64 $CallFrame_api)
  %get = call ptr @field(ptr %api, i64 $Api_XLA_FFI_Stream_Get)
  %refusal = call ptr %get(ptr %request)
  %given = icmp eq ptr %refusal, null
  br i1 %given, label %start, label %refused
refused:
  ret ptr %refusal
start:
  %stream = call ptr @field(ptr %request, i64 $Stream_Get_Args_stream)
  %stream.at = getelementptr %Call, ptr %call, i32 0, i32 1
  store ptr %stream, ptr %stream.at
  %aligned = call i1 @are_aligned(ptr %addresses, i64 %arrays)
  br i1 %aligned, label %go, label %ended
go:
  %found = call i32 @on_its_gpu(ptr %call, ptr %details, ptr %stream, i64 %scratch)
  br label %ended
ended:
  %status = phi i32 [ $UNALIGNED, %start ], [ %found, %go ]
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %fail
fail:
  %wide = sext i32 %status to i64
  store i64 %wide, ptr %call
  %failure = call ptr @failure(ptr %frame, ptr %record, ptr %call)
  ret ptr %failure
done:
  ret ptr null
}

; The code has wide loads. XLA promises what they need, and checks it for the arrays that come from outside.
define internal i1 @are_aligned(ptr %addresses, i64 %count) nounwind {
entry:
  br label %next
next:
  %n = phi i64 [ 0, %entry ], [ %following, %next ]
  %bits = phi i64 [ 0, %entry ], [ %joined, %next ]
  %address.at = getelementptr i64, ptr %addresses, i64 %n
  %address = load i64, ptr %address.at
  %joined = or i64 %bits, %address
  %following = add i64 %n, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %next, label %done
done:
  %low = and i64 %joined, 15
  %aligned = icmp eq i64 %low, 0
  ret i1 %aligned
}

; XLA need not have made any context current, so the stream says which GPU is meant. From here on, a function gives 0,
; or the driver's error, or one of the negative reasons of cuda.py.
define internal i32 @on_its_gpu(ptr %call, ptr %first, ptr %stream, i64 %scratch) nounwind {
entry:
  %context.at = alloca ptr
  %ask = call ptr @driver(ptr %first, i64 $cuStreamGetCtx)
  %asked = call i32 %ask(ptr %stream, ptr %context.at)
  %context = load ptr, ptr %context.at
  %known = icmp eq i32 %asked, 0
  br i1 %known, label %follow, label %done
follow:
  %gpu = phi ptr [ %first, %entry ], [ %next, %compare ]
  %end = icmp eq ptr %gpu, null
  br i1 %end, label %done, label %compare
compare:
  %fields = load %Details, ptr %gpu
  %next = extractvalue %Details %fields, 0
  %own = extractvalue %Details %fields, 1
  %same = icmp eq ptr %own, %context
  br i1 %same, label %enter, label %follow
enter:
  %gpu.at = getelementptr %Call, ptr %call, i32 0, i32 2
  store ptr %gpu, ptr %gpu.at
  %push = call ptr @driver(ptr %gpu, i64 $cuCtxPushCurrent_v2)
  %pushed = call i32 %push(ptr %context)
  %entered = icmp eq i32 %pushed, 0
  br i1 %entered, label %work, label %done
work:
  %worked = call i32 @launch_all(ptr %call, ptr %gpu, ptr %stream, i64 %scratch)
  %pop = call ptr @driver(ptr %gpu, i64 $cuCtxPopCurrent_v2)
  call i32 %pop(ptr %context.at)
  br label %done
done:
  %status = phi i32 [ %asked, %entry ], [ $OTHER_GPU, %follow ], [ %pushed, %enter ], [ %worked, %work ]
  ret i32 %status
}

define internal i32 @launch_all(ptr %call, ptr %gpu, ptr %stream, i64 %scratch) nounwind {
entry:
  %fields = load %Details, ptr %gpu
  %offset = extractvalue %Details %fields, 5
  %checks = icmp sge i64 %offset, 0
  br i1 %checks, label %clear, label %launch
clear:
  %error = add i64 %scratch, %offset
  %error.at = getelementptr %Call, ptr %call, i32 0, i32 3
  store i64 %error, ptr %error.at
  %set = call ptr @driver(ptr %gpu, i64 $cuMemsetD32Async)
  %quarters = mul i64 $ERROR_WORDS, 2
  %cleared = call i32 %set(i64 %error, i32 0, i64 %quarters, ptr %stream)
  %is_clear = icmp eq i32 %cleared, 0
  br i1 %is_clear, label %launch, label %done
launch:
  %launches = extractvalue %Details %fields, 3
  %addresses = getelementptr %Call, ptr %call, i32 0, i32 6
  %launched = call i32 %launches(ptr @launch, ptr %call, ptr %addresses, i64 %scratch)
  %all = icmp eq i32 %launched, 0
  %waits = and i1 %all, %checks
  br i1 %waits, label %look, label %done
look:
  %seen = call i32 @look(ptr %call)
  br label %done
done:
  %status = phi i32 [ %cleared, %clear ], [ %launched, %launch ], [ %seen, %look ]
  ret i32 %status
}

; One launch of entry `%number`, whose parameters are the `%bytes` at `%values`.
define internal i32 @launch(ptr %call, i64 %number, i64 %blocks, i32 %grid.y, i32 %grid.z, i32 %x, i32 %y, i32 %z,
                            i32 %shared, ptr %values, i64 %bytes) nounwind {
entry:
  %extra = alloca { i64, ptr, i64, ptr, i64 }
  %bytes.at = alloca i64
  %fields = load %Call, ptr %call
  %empty = icmp eq i64 %blocks, 0
  br i1 %empty, label %count, label %send
send:
  store i64 %bytes, ptr %bytes.at
  ; CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END
  %some = insertvalue { i64, ptr, i64, ptr, i64 } { i64 1, ptr null, i64 2, ptr null, i64 0 }, ptr %values, 1
  %both = insertvalue { i64, ptr, i64, ptr, i64 } %some, ptr %bytes.at, 3
  store { i64, ptr, i64, ptr, i64 } %both, ptr %extra
  %stream = extractvalue %Call %fields, 1
  %gpu = extractvalue %Call %fields, 2
  %handles.at = getelementptr %Details, ptr %gpu, i32 0, i32 4
  %handles = load ptr, ptr %handles.at
  %handle.at = getelementptr ptr, ptr %handles, i64 %number
  %handle = load ptr, ptr %handle.at
  %capped = call i64 @llvm.umin.i64(i64 %blocks, i64 4294967295)  ; so that the driver refuses too large a grid
  %grid.x = trunc i64 %capped to i32
  %start = call ptr @driver(ptr %gpu, i64 $cuLaunchKernel)
  %sent = call i32 %start(ptr %handle, i32 %grid.x, i32 %grid.y, i32 %grid.z, i32 %x, i32 %y, i32 %z, i32 %shared,
                          ptr %stream, ptr null, ptr %extra)
  %accepted = icmp eq i32 %sent, 0
  br i1 %accepted, label %count, label %done
count:
  %before = extractvalue %Call %fields, 4
  %launches = add i64 %before, 1
  %launches.at = getelementptr %Call, ptr %call, i32 0, i32 4
  store i64 %launches, ptr %launches.at
  %rest = urem i64 %launches, $LAUNCHES_PER_LOOK
  %due = icmp eq i64 %rest, 0
  %error = extractvalue %Call %fields, 3
  %checks = icmp ne i64 %error, 0
  %waits = and i1 %due, %checks
  br i1 %waits, label %look, label %done
look:
  %seen = call i32 @look(ptr %call)
  br label %done
done:
  %status = phi i32 [ %sent, %send ], [ 0, %count ], [ %seen, %look ]
  ret i32 %status
}

; At the error record, once the GPU has caught up.
define internal i32 @look(ptr %call) nounwind {
entry:
  %fields = load %Call, ptr %call
  %stream = extractvalue %Call %fields, 1
  %gpu = extractvalue %Call %fields, 2
  %error = extractvalue %Call %fields, 3
  %copy = getelementptr %Call, ptr %call, i32 0, i32 5
  %bytes = mul i64 $ERROR_WORDS, 8
  %download = call ptr @driver(ptr %gpu, i64 $cuMemcpyDtoHAsync_v2)
  %asked = call i32 %download(ptr %copy, i64 %error, i64 %bytes, ptr %stream)
  %accepted = icmp eq i32 %asked, 0
  br i1 %accepted, label %wait, label %done
wait:
  %synchronise = call ptr @driver(ptr %gpu, i64 $cuStreamSynchronize)
  %waited = call i32 %synchronise(ptr %stream)
  %arrived = icmp eq i32 %waited, 0
  br i1 %arrived, label %read, label %done
read:
  %site = load i64, ptr %copy
  %passed = icmp eq i64 %site, 0
  %verdict = select i1 %passed, i32 0, i32 $FAILED_CHECK
  br label %done
done:
  %status = phi i32 [ %asked, %entry ], [ %waited, %wait ], [ %verdict, %read ]
  ret i32 %status
}

define internal ptr @driver(ptr %gpu, i64 %number) nounwind {
  %table.at = getelementptr %Details, ptr %gpu, i32 0, i32 2
  %table = load ptr, ptr %table.at
  %function.at = getelementptr ptr, ptr %table, i64 %number
  %function = load ptr, ptr %function.at
  ret ptr %function
}
