// Asynchronous copies to shared memory. Each lands only when its thread waits for it, and until then its target is taboo.
#include <cstring>

#include "runtime.h"

namespace sim {
namespace {

constexpr uint32_t MAX_COPIES = 1024;  // of one thread, in flight
struct Copy { char *target, bytes[16]; uint32_t size, batch; };
struct Queue { uint32_t first, end, batches; Copy copies[MAX_COPIES]; };
Queue queues[MAX_THREADS];

}  // namespace

void start_copying() {
    Queue& queue = queues[schedule.thread];
    queue.first = queue.end = queue.batches = 0;
}

void finish_copying() {
    const Queue& queue = queues[schedule.thread];
    if (queue.first != queue.end) fail("in flight: the thread returns without waiting for all of its copies");
}

extern "C" {

void sim_start_copy(unsigned shared, unsigned long global, unsigned size, unsigned read) {
    NOTE_PLACE();
    Queue& queue = queues[schedule.thread];
    if (queue.end - queue.first == MAX_COPIES) fail("the simulator has no room for so many copies in flight");
    if (read > size) fail("undefined: a copy of %u bytes reads %u", size, read);
    if (global % size) fail("misaligned: the source of a copy needs a multiple of %u", size);
    Copy& copy = queue.copies[queue.end++ % MAX_COPIES] = {shared_pointer(shared), {}, size, queue.batches};
    if (read) {
        require_global((const char*)global, read);
        check((const void*)global, read, size, READ);
        memcpy(copy.bytes, (const void*)global, read);
    }
    check(copy.target, size, size, COPY_START);
}

void sim_commit_copies() { queues[schedule.thread].batches++; }

void sim_await_copies(unsigned pending) {
    NOTE_PLACE();
    Queue& queue = queues[schedule.thread];
    for (; queue.first != queue.end; queue.first++) {
        const Copy& copy = queue.copies[queue.first % MAX_COPIES];
        if (copy.batch + pending >= queue.batches) break;
        check(copy.target, copy.size, copy.size, COPY_END);
        memcpy(copy.target, copy.bytes, copy.size);
    }
}

}  // extern "C"
}  // namespace sim
