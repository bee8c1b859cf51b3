; The CPU quota of the process's control groups, by the rules of runtime/quota.py. cpu.py fills in the paths.
; Each function gives a number of cores. No quota is -1, the largest unsigned number.

@groups_path = private constant $groups_path
@mounts_path = private constant $mounts_path
@usual_v1 = private constant $usual_v1
@usual_v2 = private constant $usual_v2

@reading = private constant [3 x i8] c"re\00"
@v1_line = private constant [23 x i8] c"%*d:%255[^:]:%4095[^\0A]\00"
@v2_line = private constant [15 x i8] c"%*d::%4095[^\0A]\00"
@mount_line = private constant [26 x i8] c"%*s %*s %*s %4095s %4095s\00"
@v1_type = private constant [11 x i8] c" - cgroup \00"
@v2_type = private constant [12 x i8] c" - cgroup2 \00"
@in_commas = private constant [5 x i8] c",%s,\00"
@controller = private constant [6 x i8] c",cpu,\00"
@joined = private constant [5 x i8] c"%s%s\00"
@two_numbers = private constant [8 x i8] c"%ld %ld\00"
@v1_quota = private constant [18 x i8] c"/cpu.cfs_quota_us\00"
@v1_period = private constant [19 x i8] c"/cpu.cfs_period_us\00"
@v2_limit = private constant [9 x i8] c"/cpu.max\00"

define i64 @quota_cores() nounwind {
entry:
  %line = alloca [4096 x i8]
  %path = alloca [4096 x i8]
  %names = alloca [256 x i8]
  %list = alloca [258 x i8]
  %file = call ptr @fopen(ptr @groups_path, ptr @reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %none, label %next
next:
  %least = phi i64 [ -1, %entry ], [ %least, %old ], [ %least, %listed ], [ %less, %measure ]
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %ended = icmp eq ptr %read, null
  br i1 %ended, label %done, label %new
new:
  %v2.fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v2_line, ptr %path)
  %is_v2 = icmp eq i32 %v2.fields, 1
  br i1 %is_v2, label %measure, label %old
old:
  %v1.fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @v1_line, ptr %names, ptr %path)
  %is_v1 = icmp eq i32 %v1.fields, 2
  br i1 %is_v1, label %listed, label %next
listed:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %list, i64 258, ptr @in_commas, ptr %names)
  %cpu = call ptr @strstr(ptr %list, ptr @controller)
  %other = icmp eq ptr %cpu, null
  br i1 %other, label %next, label %measure
measure:
  %type = select i1 %is_v2, ptr @v2_type, ptr @v1_type
  %usual = select i1 %is_v2, ptr @usual_v2, ptr @usual_v1
  %cores = call i64 @hierarchy_cores(ptr %path, ptr %type, ptr %usual)
  %less = call i64 @llvm.umin.i64(i64 %least, i64 %cores)
  br label %next
done:
  call i32 @fclose(ptr %file)
  ret i64 %least
none:
  ret i64 -1
}

; For the group at `%path`, under its usual mount and each listed one of its type whose root holds it.
define i64 @hierarchy_cores(ptr %path, ptr %type, ptr %usual) nounwind {
entry:
  %line = alloca [4096 x i8]
  %root = alloca [4096 x i8]
  %mount = alloca [4096 x i8]
  %first = call i64 @lineage_cores(ptr %usual, ptr %path)
  %file = call ptr @fopen(ptr @mounts_path, ptr @reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %unlisted, label %next
next:
  %least = phi i64 [ %first, %entry ], [ %least, %scan ], [ %least, %compare ], [ %least, %boundary ],
                   [ %less, %measure ]
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %ended = icmp eq ptr %read, null
  br i1 %ended, label %done, label %scan
scan:
  %typed = call ptr @strstr(ptr %line, ptr %type)
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @mount_line, ptr %root, ptr %mount)
  %has_type = icmp ne ptr %typed, null
  %has_fields = icmp eq i32 %fields, 2
  %suits = and i1 %has_type, %has_fields
  br i1 %suits, label %compare, label %next
compare:
  %length = call i64 @strlen(ptr %root)
  %is_top = icmp eq i64 %length, 1
  %skipped = select i1 %is_top, i64 0, i64 %length
  %order = call i32 @strncmp(ptr %path, ptr %root, i64 %skipped)
  %begins = icmp eq i32 %order, 0
  br i1 %begins, label %boundary, label %next
boundary:
  %inner = getelementptr i8, ptr %path, i64 %skipped
  %after = load i8, ptr %inner
  switch i8 %after, label %next [ i8 0, label %measure  i8 47, label %measure ]
measure:
  %cores = call i64 @lineage_cores(ptr %mount, ptr %inner)
  %less = call i64 @llvm.umin.i64(i64 %least, i64 %cores)
  br label %next
done:
  call i32 @fclose(ptr %file)
  ret i64 %least
unlisted:
  ret i64 %first
}

; For the folder `%inner` of a mount, and each above it up to the mount.
define i64 @lineage_cores(ptr %mount, ptr %inner) nounwind {
entry:
  %group = alloca [8192 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %group, i64 8192, ptr @joined, ptr %mount, ptr %inner)
  %length = call i64 @strlen(ptr %mount)
  %below = getelementptr i8, ptr %group, i64 %length
  br label %measure
measure:
  %least = phi i64 [ -1, %entry ], [ %less, %climb ]
  %cores = call i64 @group_cores(ptr %group)
  %less = call i64 @llvm.umin.i64(i64 %least, i64 %cores)
  %slash = call ptr @strrchr(ptr %below, i32 47)
  %at_mount = icmp eq ptr %slash, null
  br i1 %at_mount, label %done, label %climb
climb:
  store i8 0, ptr %slash
  br label %measure
done:
  ret i64 %less
}

define i64 @group_cores(ptr %group) nounwind {
entry:
  %quota.at = alloca i64
  %period.at = alloca i64
  %unused = alloca i64
  store i64 0, ptr %quota.at
  store i64 0, ptr %period.at
  call void @read_numbers(ptr %group, ptr @v2_limit, ptr %quota.at, ptr %period.at)
  call void @read_numbers(ptr %group, ptr @v1_quota, ptr %quota.at, ptr %unused)
  call void @read_numbers(ptr %group, ptr @v1_period, ptr %period.at, ptr %unused)
  %quota = load i64, ptr %quota.at
  %period = load i64, ptr %period.at
  %smaller = call i64 @llvm.smin.i64(i64 %quota, i64 %period)
  %limited = icmp sgt i64 %smaller, 0
  br i1 %limited, label %divide, label %none
divide:
  %short = sub i64 %quota, 1
  %whole = udiv i64 %short, %period
  %cores = add i64 %whole, 1
  ret i64 %cores
none:
  ret i64 -1
}

; Stores the numbers that the file begins with, if there is such a file.
define void @read_numbers(ptr %group, ptr %name, ptr %first, ptr %second) nounwind {
entry:
  %path = alloca [4096 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 4096, ptr @joined, ptr %group, ptr %name)
  %file = call ptr @fopen(ptr %path, ptr @reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %scan
scan:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two_numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

declare i32 @fclose(ptr)
declare ptr @fgets(ptr, i32, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i64 @strlen(ptr)
declare i32 @strncmp(ptr, ptr, i64)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)
