// Runs a launch: blocks in a random order, and each block's threads as fibers, in a new order after every wait.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "runtime.h"

extern "C" {
sim::Index threadIdx, blockIdx, blockDim, gridDim;
__attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);
}

// swapcontext would make a system call at each switch.
asm(R"(
    .pushsection .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace sim {

Launch* launch;
Schedule schedule;

namespace {

constexpr uint64_t STACK_BYTES = 1 << 20, PAGE = 4096;
enum Status { READY, AT_BARRIER, AT_WARP, DONE };

struct Fiber {
    void *stack_pointer, *place, *offer;
    Status status;
    Index index;
    unsigned mask;
    void (*combine)(void**);
};

Fiber fibers[MAX_THREADS];
int thread_count, votes, counted_votes;
char* stacks;
void* scheduler;
sigjmp_buf finish;
uint64_t random_state;
pid_t host_thread;

uint64_t random_below(uint64_t bound) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 16) % bound;
}

uint64_t gcd(uint64_t a, uint64_t b) { return b ? gcd(b, a % b) : a; }

// Visits 0:count from a random start by a random step.
template <class Visit> void permuted(uint64_t count, Visit visit) {
    uint64_t at = random_below(count), step = random_below(count);
    while (gcd(step, count) != 1) step++;
    step %= count;
    for (uint64_t i = 0; i < count; i++, at += step, at -= at >= count ? count : 0) visit(at);
}

Index unravel(uint64_t n, Index size) {
    return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

void select(int thread) {
    schedule.thread = thread;
    schedule.place = fibers[thread].place;
    schedule.stack = stacks + thread * STACK_BYTES;
    schedule.stack_end = schedule.stack + STACK_BYTES;
    threadIdx = fibers[thread].index;
}

void pause_as(Status status) {
    Fiber& fiber = fibers[schedule.thread];
    fiber.status = status;
    fiber.place = schedule.place;
    switch_stack(&fiber.stack_pointer, scheduler);
}

void start() {
    start_copying();
    launch->enter(launch->arguments);
    finish_copying();
    pause_as(DONE);
}

bool release_warp(int thread) {
    const Fiber first = fibers[thread];
    int base = thread / 32 * 32;
    void* offers[32] = {};
    for (int lane = 0; lane < 32 && base + lane < thread_count; lane++) {
        Fiber& other = fibers[base + lane];
        if (!(first.mask >> lane & 1) || other.status == DONE) continue;
        if (other.status != AT_WARP || other.mask != first.mask || other.place != first.place) return false;
        offers[lane] = other.offer;
    }
    select(thread);
    first.combine(offers);
    for (int lane = 0; lane < 32; lane++)
        if (offers[lane]) fibers[base + lane].status = READY;
    return true;
}

// Lets waiting threads go on. False when all have returned.
bool release() {
    bool released = false;
    int waiting = -1;
    for (int thread = 0; thread < thread_count; thread++) {
        if (fibers[thread].status == AT_WARP) released |= release_warp(thread);
        if (fibers[thread].status == AT_WARP || (fibers[thread].status == AT_BARRIER && waiting < 0)) waiting = thread;
    }
    if (released || waiting < 0) return released;
    select(waiting);
    if (fibers[waiting].status == AT_WARP) fail("divergence: some lanes of the mask do not come to this warp function");
    for (int thread = 0; thread < thread_count; thread++) {
        Fiber& fiber = fibers[thread];
        if (fiber.status == DONE) fail("divergence: thread %d returned without coming to this barrier", thread);
        if (fiber.place != schedule.place) {
            launch->places[1] = (char*)fiber.place - launch->image;
            fail("divergence: thread %d waits at another barrier, at @1", thread);
        }
        fiber.status = READY;
    }
    schedule.block_barrier = ++schedule.now;
    counted_votes = votes, votes = 0;
    return true;
}

void run_block(uint64_t block) {
    blockIdx = unravel(block, gridDim);
    schedule.block_start = ++schedule.now;
    for (int thread = 0; thread < thread_count; thread++) {
        // Stacks start at different offsets so that they do not all share one set of the cache.
        void** top = (void**)(stacks + (thread + 1) * STACK_BYTES - thread % 32 * 64);
        top[-1] = nullptr, top[-2] = (void*)start;
        fibers[thread].stack_pointer = top - 8;
        fibers[thread].status = READY;
    }
    do {
        permuted(thread_count, [](int thread) {
            if (fibers[thread].status != READY) return;
            select(thread);
            switch_stack(&scheduler, fibers[thread].stack_pointer);
        });
    } while (release());
}

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};
struct sigaction old_actions[NSIG];

void on_signal(int number, siginfo_t*, void* context) {
    if (gettid() != host_thread) {  // not the kernel's fault: it recurs under the old handler
        sigaction(number, &old_actions[number], nullptr);
        return;
    }
    char* place = (char*)((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP];
    if (place >= launch->image && place < launch->image_end) schedule.place = place + 1;
    if (number == SIGVTALRM) fail("hang: still running after %lu s", launch->seconds);
    fail("crash: %s", strsignal(number));
}

}  // namespace

void fail(const char* format, ...) {
    char* end = launch->message + sizeof launch->message;
    char* text = launch->message + sprintf(launch->message, "@0, block (%u, %u, %u), thread (%u, %u, %u): ", blockIdx.x,
                                           blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    va_list values;
    va_start(values, format);
    vsnprintf(text, end - text, format, values);
    va_end(values);
    launch->places[0] = (char*)schedule.place - launch->image;
    siglongjmp(finish, 1);
}

void meet(unsigned mask, void* offer, void (*combine)(void**)) {
    if (!(mask >> schedule.thread % 32 & 1)) fail("divergence: this lane is not in its own mask");
    Fiber& fiber = fibers[schedule.thread];
    fiber.mask = mask, fiber.offer = offer, fiber.combine = combine;
    pause_as(AT_WARP);
}

extern "C" int sim_barrier(int vote) {
    NOTE_PLACE();
    votes += vote != 0;
    pause_as(AT_BARRIER);
    return counted_votes;
}

// Not reentrant. A finding is left in the launch's message.
extern "C" void sim_launch(Launch* given) {
    if (!stacks) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        stacks = (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
        for (uint64_t i = 0; i < MAX_THREADS; i++) mprotect(stacks + i * STACK_BYTES, PAGE, PROT_NONE);
    }
    launch = given, schedule = {}, votes = 0, random_state = launch->seed, host_thread = gettid();
    gridDim = launch->grid, blockDim = launch->block;
    thread_count = blockDim.x * blockDim.y * blockDim.z;
    for (int thread = 0; thread < thread_count; thread++) fibers[thread].index = unravel(thread, blockDim);

    static char signal_stack[1 << 17];
    stack_t own_stack = {signal_stack, 0, sizeof signal_stack}, old_stack;
    sigaltstack(&own_stack, &old_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : SIGNALS) sigaction(number, &action, &old_actions[number]);
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM, event._sigev_un._tid = host_thread;
    timer_t timer;
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
    itimerspec limit = {{}, {time_t(launch->seconds), 0}};

    if (!sigsetjmp(finish, true)) {
        start_checking();
        timer_settime(timer, 0, &limit, nullptr);
        permuted(uint64_t(gridDim.x) * gridDim.y * gridDim.z, run_block);
    }
    timer_delete(timer);
    stop_checking();
    for (int number : SIGNALS) sigaction(number, &old_actions[number], nullptr);
    sigaltstack(&old_stack, nullptr);
}

}  // namespace sim
