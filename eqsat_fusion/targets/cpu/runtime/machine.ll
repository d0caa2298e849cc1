; The machine that runs a plan, and all that Halide's kernels ask of a runtime.
;
; Registers are 64-bit words. An instruction is five register numbers (f, to, a, b, c), and means
; to = f(a, b, c), where f holds the address of one of the functions below, or of a kernel.
; Register 0 is the number of the next instruction. The machine stops once register 1 is not zero.
; Saved programs call these functions by name, so their meanings must stay.

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memmove(ptr, ptr, i64)
declare i32 @advise(ptr, i64, i32)
declare i32 @yield()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

define void @run(ptr %registers, ptr %code, i1 zeroext %is_single_step) {
entry:
  %status = getelementptr i64, ptr %registers, i64 1
  store i64 0, ptr %status
  br label %step
step:
  %at = load i64, ptr %registers
  %next = add i64 %at, 1
  store i64 %next, ptr %registers
  %instruction = getelementptr [5 x i32], ptr %code, i64 %at
  %f.register = call ptr @register(ptr %registers, ptr %instruction, i64 0)
  %to = call ptr @register(ptr %registers, ptr %instruction, i64 1)
  %a.register = call ptr @register(ptr %registers, ptr %instruction, i64 2)
  %b.register = call ptr @register(ptr %registers, ptr %instruction, i64 3)
  %c.register = call ptr @register(ptr %registers, ptr %instruction, i64 4)
  %f = load ptr, ptr %f.register
  %a = load i64, ptr %a.register
  %b = load i64, ptr %b.register
  %c = load i64, ptr %c.register
  %result = call i64 %f(i64 %a, i64 %b, i64 %c)
  store i64 %result, ptr %to
  %outcome = load i64, ptr %status
  %is_stopped = icmp ne i64 %outcome, 0
  %ends = or i1 %is_stopped, %is_single_step
  br i1 %ends, label %end, label %step
end:
  ret void
}

define internal ptr @register(ptr %registers, ptr %instruction, i64 %field) {
  %place = getelementptr i32, ptr %instruction, i64 %field
  %number = load i32, ptr %place
  %register = getelementptr i64, ptr %registers, i32 %number
  ret ptr %register
}

; ---- Sizes. They saturate, so that an overflow cannot pass a check.

define i64 @multiply_add(i64 %a, i64 %b, i64 %c) {
  %product = call i64 @llvm.smul.fix.sat.i64(i64 %a, i64 %b, i32 0)
  %sum = call i64 @llvm.sadd.sat.i64(i64 %product, i64 %c)
  ret i64 %sum
}

; As in Python, but 0 for a divisor of 0.
define i64 @floordiv(i64 %a, i64 %b) {
  %is_zero = icmp eq i64 %b, 0
  %above_least = call i64 @llvm.smax.i64(i64 %a, i64 -9223372036854775807)
  %dividend = select i1 %is_zero, i64 0, i64 %above_least
  %divisor = select i1 %is_zero, i64 1, i64 %b
  %quotient = sdiv i64 %dividend, %divisor
  %rest = srem i64 %dividend, %divisor
  %signs = xor i64 %rest, %divisor
  %is_opposite = icmp slt i64 %signs, 0
  %has_rest = icmp ne i64 %rest, 0
  %is_too_high = and i1 %is_opposite, %has_rest
  %excess = zext i1 %is_too_high to i64
  %result = sub i64 %quotient, %excess
  ret i64 %result
}

define i64 @min(i64 %a, i64 %b) {
  %result = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %result
}

define i64 @max(i64 %a, i64 %b) {
  %result = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %result
}

; With register 0 as its target, this is a branch.
define i64 @select(i64 %condition, i64 %a, i64 %b) {
  %holds = icmp ne i64 %condition, 0
  %result = select i1 %holds, i64 %a, i64 %b
  ret i64 %result
}

define i64 @launch(ptr %kernel, ptr %arguments) {
  %status = call i32 %kernel(ptr %arguments)
  %result = sext i32 %status to i64
  ret i64 %result
}

; ---- Memory

define i64 @copy(ptr %to, ptr %from, i64 %bytes) {
  call ptr @memmove(ptr %to, ptr %from, i64 %bytes)
  ret i64 0
}

; The first of these int64 indices that lies outside [-size, size), or else null.
define ptr @outside(ptr %indices, i64 %count, i64 %size) {
entry:
  %twice = shl i64 %size, 1
  br label %test
test:
  %at = phi i64 [0, %entry], [%next, %read]
  %is_done = icmp sge i64 %at, %count
  br i1 %is_done, label %none, label %read
read:
  %place = getelementptr i64, ptr %indices, i64 %at
  %index = load i64, ptr %place
  %shifted = add i64 %index, %size
  %is_inside = icmp ult i64 %shifted, %twice
  %next = add i64 %at, 1
  br i1 %is_inside, label %test, label %found
found:
  ret ptr %place
none:
  ret ptr null
}

; Aligned to 64 bytes, and from 2 MiB on to a huge page. The word before it is what malloc gave.
define ptr @halide_malloc(ptr %team, i64 %bytes) {
entry:
  %is_huge = icmp uge i64 %bytes, 2097152
  %alignment = select i1 %is_huge, i64 2097152, i64 64
  %spare = add i64 %alignment, 64
  %total = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 %spare)
  %raw = call ptr @malloc(i64 %total)
  %has_failed = icmp eq ptr %raw, null
  br i1 %has_failed, label %failed, label %align
align:
  %beyond = getelementptr i8, ptr %raw, i64 %alignment
  %mask = sub i64 0, %alignment
  %memory = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 %mask)
  %before = getelementptr ptr, ptr %memory, i64 -1
  store ptr %raw, ptr %before
  br i1 %is_huge, label %huge, label %done
huge:
  call i32 @advise(ptr %memory, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  br label %done
done:
  ret ptr %memory
failed:
  ret ptr null
}

define void @halide_free(ptr %team, ptr %memory) {
entry:
  %is_null = icmp eq ptr %memory, null
  br i1 %is_null, label %done, label %release
release:
  %before = getelementptr ptr, ptr %memory, i64 -1
  %raw = load ptr, ptr %before
  call void @free(ptr %raw)
  br label %done
done:
  ret void
}

; A slot is two registers: memory and its capacity. This gives memory for `bytes`, whose first
; `kept` are as they were, or null. Growing by half keeps a rising size from moving each time.
define ptr @reserve(ptr %slot, i64 %bytes, i64 %kept) {
entry:
  %capacity.place = getelementptr i64, ptr %slot, i64 1
  %old = load ptr, ptr %slot
  %capacity = load i64, ptr %capacity.place
  %wanted = call i64 @llvm.smax.i64(i64 %bytes, i64 64)
  %fits = icmp sle i64 %wanted, %capacity
  br i1 %fits, label %same, label %grow
same:
  ret ptr %old
grow:
  %half = lshr i64 %capacity, 1
  %ample = add i64 %capacity, %half
  %size = call i64 @llvm.smax.i64(i64 %wanted, i64 %ample)
  %new = call ptr @halide_malloc(ptr null, i64 %size)
  %has_failed = icmp eq ptr %new, null
  br i1 %has_failed, label %done, label %move
move:
  call ptr @memmove(ptr %new, ptr %old, i64 %kept)
  call void @halide_free(ptr null, ptr %old)
  store ptr %new, ptr %slot
  store i64 %size, ptr %capacity.place
  br label %done
done:
  ret ptr %new
}

; Stands for each of Halide's error handlers.
define i32 @failure() {
  ret i32 -1
}

; ---- Threads. A team serves one caller at a time, who takes any task that no worker has claimed.

%Team = type {
  i64,  ; 0: tasks not yet claimed
  i64,  ; 1: tasks not yet finished
  i64,  ; 2: not zero if one has failed
  ptr,  ; 3: their function
  ptr,  ; 4: its closure
  i64,  ; 5: the number after the last task's
  i64,  ; 6: the number of workers
  [0 x %Worker]
}
%Worker = type {
  ptr,  ; 0: its team
  i64,  ; 1: not zero while it sleeps
  ptr   ; 2: the lock that it sleeps on
}

; Runs one task, if there is one.
define internal i1 @help(ptr %team) {
entry:
  br label %look
look:
  %left = load atomic i64, ptr %team acquire, align 8
  %is_idle = icmp sle i64 %left, 0
  br i1 %is_idle, label %idle, label %claim
claim:
  %fewer = sub i64 %left, 1
  %attempt = cmpxchg ptr %team, i64 %left, i64 %fewer seq_cst seq_cst
  %is_claimed = extractvalue {i64, i1} %attempt, 1
  br i1 %is_claimed, label %work, label %look
work:
  %unfinished = getelementptr %Team, ptr %team, i64 0, i32 1
  %failed = getelementptr %Team, ptr %team, i64 0, i32 2
  %function.place = getelementptr %Team, ptr %team, i64 0, i32 3
  %closure.place = getelementptr %Team, ptr %team, i64 0, i32 4
  %end.place = getelementptr %Team, ptr %team, i64 0, i32 5
  %function = load ptr, ptr %function.place
  %closure = load ptr, ptr %closure.place
  %end = load i64, ptr %end.place
  %number = sub i64 %end, %left
  %task = trunc i64 %number to i32
  %status = call i32 %function(ptr %team, i32 %task, ptr %closure)
  %wide = sext i32 %status to i64
  atomicrmw or ptr %failed, i64 %wide seq_cst
  atomicrmw sub ptr %unfinished, i64 1 seq_cst
  ret i1 true
idle:
  ret i1 false
}

define i32 @halide_do_par_for(ptr %team, ptr %function, i32 %first, i32 %count, ptr %closure) {
entry:
  %is_single = icmp eq i32 %count, 1
  br i1 %is_single, label %alone, label %publish
alone:
  %own = call i32 %function(ptr %team, i32 %first, ptr %closure)
  ret i32 %own
publish:
  %unfinished = getelementptr %Team, ptr %team, i64 0, i32 1
  %failed = getelementptr %Team, ptr %team, i64 0, i32 2
  %function.place = getelementptr %Team, ptr %team, i64 0, i32 3
  %closure.place = getelementptr %Team, ptr %team, i64 0, i32 4
  %end.place = getelementptr %Team, ptr %team, i64 0, i32 5
  %workers.place = getelementptr %Team, ptr %team, i64 0, i32 6
  %tasks = sext i32 %count to i64
  %start = sext i32 %first to i64
  %end = add i64 %start, %tasks
  %workers = load i64, ptr %workers.place
  store i64 %tasks, ptr %unfinished
  store i64 0, ptr %failed
  store ptr %function, ptr %function.place
  store ptr %closure, ptr %closure.place
  store i64 %end, ptr %end.place
  store atomic i64 %tasks, ptr %team seq_cst, align 8
  br label %round
round:
  %at = phi i64 [0, %publish], [%next, %rouse], [%next, %wake]
  %is_through = icmp sge i64 %at, %workers
  br i1 %is_through, label %work, label %rouse
rouse:
  %next = add i64 %at, 1
  %asleep = getelementptr %Team, ptr %team, i64 0, i32 7, i64 %at, i32 1
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %sleeps = icmp ne i64 %was, 0
  br i1 %sleeps, label %wake, label %round
wake:
  %lock.place = getelementptr %Team, ptr %team, i64 0, i32 7, i64 %at, i32 2
  %lock = load ptr, ptr %lock.place
  call void @PyThread_release_lock(ptr %lock)
  br label %round
work:
  %has_helped = call i1 @help(ptr %team)
  br i1 %has_helped, label %work, label %wait
wait:
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %is_finished = icmp sle i64 %left, 0
  br i1 %is_finished, label %done, label %pause
pause:
  call i32 @yield()
  br label %wait
done:
  %outcome = load i64, ptr %failed
  %status = trunc i64 %outcome to i32
  ret i32 %status
}

; A worker looks for tasks for about a millisecond, giving way to other threads, and then sleeps.
define void @work(ptr %worker) {
entry:
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %lock.place = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %team = load ptr, ptr %worker
  %lock = load ptr, ptr %lock.place
  br label %look
look:
  %tries = phi i64 [0, %entry], [0, %look], [%more, %pause], [0, %sleep]
  %has_helped = call i1 @help(ptr %team)
  br i1 %has_helped, label %look, label %pause
pause:
  call i32 @yield()
  %more = add i64 %tries, 1
  %is_patient = icmp slt i64 %more, 3000
  br i1 %is_patient, label %look, label %sleep
sleep:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %look
}
