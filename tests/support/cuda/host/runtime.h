// What the parts of the simulator's runtime share. The first two structs are mirrored in machine.py.
#pragma once
#include <cstdint>

#include "hooks.h"

namespace sim {

constexpr uint64_t MAX_THREADS = 1024;

enum State : uint8_t { OUTSIDE, UNSET, SET, READ_ONLY };

struct Region {
    const char* name;
    char* begin;
    uint64_t size;
    State* states;     // one for each byte; null for shared memory
    uint64_t granule;  // a power of two: the likely size of the smallest access
    uint64_t slot;     // for shared memory, its offset as a thread-local
};

struct Launch {
    void (*enter)(void**);
    void** arguments;
    Index grid, block;
    Region* regions;
    uint64_t region_count;
    char *image, *image_end;  // the kernel's library
    uint64_t seed, seconds, allow_unset;
    char message[1024];  // the finding, with @0 and @1 standing for `places`
    uint64_t places[2];  // offsets into the image
};

// A clock ticks at each block's start and at each barrier. What came before a barrier is ordered before what follows.
struct Schedule {
    uint32_t now, block_start, block_barrier, warp_barriers[32];
    int thread;
    char *stack, *stack_end;  // the running thread's
    void* place;              // where it last called the runtime
};

#pragma GCC visibility push(hidden)
extern Launch* launch;
extern Schedule schedule;

// End the launch with a finding about the running thread.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

enum Kind { READ, WRITE, ATOMIC_READ, ATOMIC_WRITE, COPY_START, COPY_END };
void check(const void* address, uint64_t size, uint64_t alignment, Kind kind);
void start_checking();
void stop_checking();
char* shared_pointer(unsigned address);  // undoes sim_shared_address
void require_global(const char* address, uint64_t size);

// At the start and at the end of the running thread.
void start_copying();
void finish_copying();

// Wait for the lanes in `mask`; then `combine` runs once on their `offer`s, which are null for the other lanes.
void meet(unsigned mask, void* offer, void (*combine)(void** offers));
#pragma GCC visibility pop

}  // namespace sim

#define NOTE_PLACE() (sim::schedule.place = __builtin_return_address(0))
