; XLA's way into a kernel, on any platform: it finds the record for a call frame (xla/ffi/api/c_api.h).
;
; The frame has one attribute, the kernel's key. Its arguments and results are the kernel's arrays, and one more result
; is scratch memory. handler.py fills in the offsets of XLA's fields, and adds cpu.ll or cuda.ll, which defines @run.

; next in its bucket, key, number of arrays, scratch bytes, and what @run needs
%Record = type { ptr, [$KEY_LENGTH x i8], i64, i64, ptr }

@buckets = internal global [$BUCKETS x ptr] zeroinitializer
@describe = internal global ptr null
@unknown = internal constant $unknown
@failed = internal constant $failed

; One thread at a time may add. Records are never changed or removed, so readers need no lock.
define void @tcdsl_add_record(ptr %record) nounwind {
  %key = getelementptr %Record, ptr %record, i32 0, i32 1
  %bucket = call ptr @bucket(ptr %key)
  %next = load ptr, ptr %bucket
  store ptr %next, ptr %record
  store atomic ptr %record, ptr %bucket release, align 8
  ret void
}

; `describe(record, words, message)` writes why a call has failed, from the words that @run left. It may be null.
define void @tcdsl_describe_with(ptr %function) nounwind {
  store atomic ptr %function, ptr @describe release, align 8
  ret void
}

define internal ptr @handle(ptr %frame, i32 %traits) nounwind {
entry:
  %extension = call ptr @field(ptr %frame, i64 $CallFrame_extension_start)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %look, label %extended
extended:
  %type.at = getelementptr i8, ptr %extension, i64 $Extension_Base_type
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, $Extension_Metadata
  br i1 %asks, label %introduce, label %look
introduce:
  call void @introduce(ptr %extension, i32 %traits)
  ret ptr null
look:
  %record = call ptr @record_for(ptr %frame)
  %missing = icmp eq ptr %record, null
  br i1 %missing, label %refuse, label %run
refuse:
  %refusal = call ptr @error(ptr %frame, ptr @unknown)
  ret ptr %refusal
run:
  %fields = load %Record, ptr %record
  %arrays = extractvalue %Record %fields, 2
  %details = extractvalue %Record %fields, 4
  %outcome = call ptr @run(ptr %frame, ptr %record, i64 %arrays, ptr %details)
  ret ptr %outcome
}

; XLA asks for a handler's traits, and the version that it was written for, when it is registered.
define internal void @introduce(ptr %extension, i32 %traits) nounwind {
  %metadata = call ptr @field(ptr %extension, i64 $Metadata_Extension_metadata)
  %size.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_struct_size
  store i64 $Api_Version_STRUCT_SIZE, ptr %size.at
  %next.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_extension_start
  store ptr null, ptr %next.at
  %major.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_major_version
  store i32 $major, ptr %major.at
  %minor.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_minor_version
  store i32 $minor, ptr %minor.at
  %traits.at = getelementptr i8, ptr %metadata, i64 $Metadata_traits
  store i32 %traits, ptr %traits.at
  ret void
}

; Null unless the frame has a known key, and the number of buffers and the scratch memory that go with it.
define internal ptr @record_for(ptr %frame) nounwind {
entry:
  %attributes = call i64 @count(ptr %frame, i64 $CallFrame_attrs_size)
  %one = icmp eq i64 %attributes, 1
  br i1 %one, label %kind, label %none
kind:
  %types = call ptr @field(ptr %frame, i64 $CallFrame_attrs_types)
  %type = load i32, ptr %types
  %is_string = icmp eq i32 %type, $AttrType_STRING
  br i1 %is_string, label %length, label %none
length:
  %values = call ptr @field(ptr %frame, i64 $CallFrame_attrs_attrs)
  %span = load ptr, ptr %values
  %bytes = call i64 @count(ptr %span, i64 $ByteSpan_len)
  %is_key = icmp eq i64 %bytes, $KEY_LENGTH
  br i1 %is_key, label %start, label %none
start:
  %key = call ptr @field(ptr %span, i64 $ByteSpan_ptr)
  %bucket = call ptr @bucket(ptr %key)
  br label %follow
follow:
  %link = phi ptr [ %bucket, %start ], [ %record, %compare ]
  %record = load atomic ptr, ptr %link acquire, align 8
  %end = icmp eq ptr %record, null
  br i1 %end, label %none, label %compare
compare:
  %own = getelementptr %Record, ptr %record, i32 0, i32 1
  %difference = call i32 @memcmp(ptr %own, ptr %key, i64 $KEY_LENGTH)
  %same = icmp eq i32 %difference, 0
  br i1 %same, label %buffers, label %follow
buffers:
  %arguments = call i64 @count(ptr %frame, i64 $CallFrame_args_size)
  %results = call i64 @count(ptr %frame, i64 $CallFrame_rets_size)
  %outputs = sub i64 %results, 1
  %given = add i64 %arguments, %outputs
  %wanted.at = getelementptr %Record, ptr %record, i32 0, i32 2
  %wanted = load i64, ptr %wanted.at
  %all = icmp eq i64 %given, %wanted
  %some = icmp sgt i64 %results, 0
  %fits = and i1 %all, %some
  br i1 %fits, label %room, label %none
room:
  %scratch = call ptr @scratch(ptr %frame)
  %shape = call ptr @field(ptr %scratch, i64 $Buffer_dims)
  %size = load i64, ptr %shape
  %needed.at = getelementptr %Record, ptr %record, i32 0, i32 3
  %needed = load i64, ptr %needed.at
  %enough = icmp sge i64 %size, %needed
  %found = select i1 %enough, ptr %record, ptr null
  ret ptr %found
none:
  ret ptr null
}

define internal ptr @failure(ptr %frame, ptr %record, ptr %words) nounwind {
entry:
  %message = alloca [$MESSAGE_BYTES x i8]
  call ptr @strcpy(ptr %message, ptr @failed)
  %describe = load atomic ptr, ptr @describe acquire, align 8
  %silent = icmp eq ptr %describe, null
  br i1 %silent, label %done, label %ask
ask:
  call void %describe(ptr %record, ptr %words, ptr %message)
  br label %done
done:
  %error = call ptr @error(ptr %frame, ptr %message)
  ret ptr %error
}

; XLA copies the message.
define internal ptr @error(ptr %frame, ptr %message) nounwind {
  %request = alloca [$Error_Create_Args_STRUCT_SIZE x i8], align 8
  store i64 $Error_Create_Args_STRUCT_SIZE, ptr %request
  %extension.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_extension_start
  store ptr null, ptr %extension.at
  %message.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_message
  store ptr %message, ptr %message.at
  %code.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_errc
  store i32 $Error_Code_INVALID_ARGUMENT, ptr %code.at
  %api = call ptr @field(ptr %frame, i64 $CallFrame_api)
  %create = call ptr @field(ptr %api, i64 $Api_XLA_FFI_Error_Create)
  %error = call ptr %create(ptr %request)
  ret ptr %error
}

; Those of the arguments, then of the results before the scratch memory.
define internal void @put_arrays(ptr %words, ptr %frame, i64 %arrays) nounwind {
  %inputs = call i64 @count(ptr %frame, i64 $CallFrame_args_size)
  %arguments = call ptr @field(ptr %frame, i64 $CallFrame_args_args)
  call void @put_addresses(ptr %words, ptr %arguments, i64 %inputs)
  %outputs.at = getelementptr i64, ptr %words, i64 %inputs
  %outputs = sub i64 %arrays, %inputs
  %results = call ptr @field(ptr %frame, i64 $CallFrame_rets_rets)
  call void @put_addresses(ptr %outputs.at, ptr %results, i64 %outputs)
  ret void
}

define internal void @put_addresses(ptr %words, ptr %buffers, i64 %count) nounwind {
entry:
  br label %check
check:
  %n = phi i64 [ 0, %entry ], [ %next, %put ]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %put, label %done
put:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %n
  %buffer = load ptr, ptr %buffer.at
  %data = call ptr @field(ptr %buffer, i64 $Buffer_data)
  %word = getelementptr ptr, ptr %words, i64 %n
  store ptr %data, ptr %word
  %next = add i64 %n, 1
  br label %check
done:
  ret void
}

; It has $ALIGNMENT bytes to spare.
define internal i64 @aligned_scratch(ptr %frame) nounwind {
  %scratch = call ptr @scratch(ptr %frame)
  %memory = call i64 @count(ptr %scratch, i64 $Buffer_data)
  %beyond = add i64 %memory, $ALIGNMENT
  %aligned = and i64 %beyond, -$ALIGNMENT
  ret i64 %aligned
}

; The last of the frame's results.
define internal ptr @scratch(ptr %frame) nounwind {
  %count = call i64 @count(ptr %frame, i64 $CallFrame_rets_size)
  %last = sub i64 %count, 1
  %results = call ptr @field(ptr %frame, i64 $CallFrame_rets_rets)
  %buffer.at = getelementptr ptr, ptr %results, i64 %last
  %buffer = load ptr, ptr %buffer.at
  ret ptr %buffer
}

define internal ptr @bucket(ptr %key) nounwind {
  %start = load i64, ptr %key, align 1
  %number = urem i64 %start, $BUCKETS
  %bucket = getelementptr ptr, ptr @buckets, i64 %number
  ret ptr %bucket
}

define internal ptr @field(ptr %structure, i64 %offset) nounwind {
  %at = getelementptr i8, ptr %structure, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @count(ptr %structure, i64 %offset) nounwind {
  %at = getelementptr i8, ptr %structure, i64 %offset
  %value = load i64, ptr %at
  ret i64 %value
}

declare i32 @memcmp(ptr, ptr, i64)
declare ptr @strcpy(ptr, ptr)
