// Checks every access for bounds, alignment, races and unset memory. g++'s sanitizers put in the calls.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "runtime.h"

namespace sim {
namespace {

constexpr uint16_t SEVERAL = 0xffff;
struct Access { uint32_t time, place; uint16_t thread; bool atomic, in_flight; };
// Two reads are enough: if several threads or warps have read, one of the two is not the next writer's.
struct Cell { Access write, reads[2]; };
struct Tracked : Region { Cell* cells; int shift; };

Tracked* regions;
Tracked* recent;
const char* const VERBS[] = {"read", "write", "volatile read", "atomic update", "copy", "arrival"};
constexpr int REGION_SHIFT = 24;  // an address in shared memory is a region's number, and then an offset

uint64_t cell_bytes(const Tracked& region) { return ((region.size >> region.shift) + 1) * sizeof(Cell); }

// Pages are made when touched, so a view that spans gigabytes costs only its elements.
void refine(Tracked& region, int shift) {
    Tracked old = region;
    region.shift = shift;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* cells = mmap(nullptr, cell_bytes(region), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (cells == MAP_FAILED) region = old, fail("the simulator has no memory to track %s", region.name);
    region.cells = (Cell*)cells;
    if (!old.cells) return;
    for (uint64_t i = 0; i <= region.size >> shift; i++) region.cells[i] = old.cells[i >> (old.shift - shift)];
    munmap(old.cells, cell_bytes(old));
}

bool is_ordered(const Access& earlier) {
    if (earlier.time < schedule.block_start) return earlier.time == 0;
    if (earlier.time < schedule.block_barrier || earlier.thread == schedule.thread) return true;
    int warp = schedule.thread / 32;
    return earlier.thread / 32 == warp && earlier.time < schedule.warp_barriers[warp];
}

[[noreturn]] void race(const Tracked& region, uint64_t offset, Kind kind, const Access& earlier, const char* verb) {
    launch->places[1] = earlier.place;
    const char* other = earlier.time < schedule.block_start ? "another block" : "another thread of the block";
    fail("race: %s of byte %lu of %s, which %s %s at @1", VERBS[kind], offset, region.name, other, verb);
}

Tracked* find(const char* address, uint64_t size, Kind kind) {
    Tracked* nearest = nullptr;
    uint64_t least = ~0ul;
    for (Tracked* region = regions; region < regions + launch->region_count; region++) {
        uint64_t offset = address - region->begin;
        if (offset < region->size && size <= region->size - offset) return recent = region;
        uint64_t distance = address < region->begin ? -offset : offset < region->size ? 0 : offset - region->size;
        if (distance < least) least = distance, nearest = region;
    }
    if (kind == READ && address >= launch->image && address < launch->image_end) return nullptr;  // a constant
    if (!nearest) fail("out of bounds: %s of %lu bytes at %p", VERBS[kind], size, address);
    fail("out of bounds: %s of %lu bytes at byte %ld of %s, which has %lu", VERBS[kind], size,
         address - nearest->begin, nearest->name, nearest->size);
}

void track(Tracked& region, uint64_t offset, Kind kind) {
    Cell& cell = region.cells[offset >> region.shift];
    bool shared = !region.states, atomic = kind == ATOMIC_READ || kind == ATOMIC_WRITE;
    if (shared && cell.write.time < schedule.block_start) cell = {};  // each block has its own
    if (cell.write.in_flight && kind != COPY_END) {
        launch->places[1] = cell.write.place;
        fail("in flight: %s of byte %lu of %s, before the wait for its copy at @1", VERBS[kind], offset, region.name);
    }
    bool set = shared ? cell.write.time != 0 : region.states[offset] == SET;
    if (!set && kind != WRITE && kind != COPY_START && !launch->allow_unset)
        fail("uninitialised: %s of byte %lu of %s, which nothing has written", VERBS[kind], offset, region.name);

    Access access = {schedule.now, uint32_t((char*)schedule.place - launch->image), uint16_t(schedule.thread), atomic};
    access.in_flight = kind == COPY_START;
    bool contended = !is_ordered(cell.write);
    if (contended && !(atomic && cell.write.atomic)) race(region, offset, kind, cell.write, "wrote");
    if (kind == ATOMIC_READ) return;
    if (kind == READ) {
        Access* reads = cell.reads;
        if (is_ordered(reads[0])) reads[0] = access;
        else if (is_ordered(reads[1]) || reads[1].thread / 32 == reads[0].thread / 32) reads[1] = access;
        return;
    }
    for (const Access& read : cell.reads)
        if (!is_ordered(read)) race(region, offset, kind, read, "read");
    if (contended) access.thread = SEVERAL;
    if (!contended || cell.write.time >= schedule.block_start) cell.write = access;
    if (!shared && !set) memset(region.states + offset, SET, 1 << region.shift);
}

}  // namespace

void check(const void* pointer, uint64_t size, uint64_t alignment, Kind kind) {
    const char* address = (const char*)pointer;
    if (address >= schedule.stack && address < schedule.stack_end) return;
    Tracked* region = recent;
    uint64_t offset = address - region->begin;
    if (offset >= region->size || size > region->size - offset) {
        if (!(region = find(address, size, kind))) return;
        offset = address - region->begin;
    }
    if (uint64_t(address) & (alignment - 1))
        fail("misaligned: %s at byte %lu of %s needs a multiple of %lu", VERBS[kind], offset, region->name, alignment);
    int shift = __builtin_ctzl(offset | size | 1ul << region->shift);
    if (shift < region->shift) refine(*region, shift);
    for (uint64_t at = offset; at < offset + size; at += 1 << shift) {
        State state = region->states ? region->states[at] : SET;
        if (state == OUTSIDE)
            fail("out of bounds: %s of byte %lu of %s, which is between its elements", VERBS[kind], at, region->name);
        if (state != READ_ONLY) track(*region, at, kind);
        else if (kind == WRITE || kind == ATOMIC_WRITE) fail("read-only: write to byte %lu of %s", at, region->name);
    }
}

char* shared_pointer(unsigned address) {
    unsigned number = (address >> REGION_SHIFT) - 1;
    if (number >= launch->region_count || regions[number].states) fail("out of bounds: not an address in shared memory");
    return regions[number].begin + (address & ((1 << REGION_SHIFT) - 1));
}

void require_global(const char* address, uint64_t size) {
    const Tracked* region = find(address, size, READ);
    if (!region || !region->states) fail("out of bounds: not an address in global memory");
}

void start_checking() {
    recent = regions = (Tracked*)calloc(launch->region_count + 1, sizeof(Tracked));
    for (uint64_t i = 0; i < launch->region_count; i++) {
        static_cast<Region&>(regions[i]) = launch->regions[i];
        refine(regions[i], __builtin_ctzl(regions[i].granule));
    }
}

void stop_checking() {
    for (Tracked* region = regions; region->cells; region++) munmap(region->cells, cell_bytes(*region));
    free(regions);
}

extern "C" {

// The caller does not align the stack for this call.
__attribute__((force_align_arg_pointer)) void* __wrap___tls_get_addr(const uint64_t* module_and_offset) {
    for (Tracked* region = regions; region->cells; region++)
        if (!region->states && region->slot == module_and_offset[1]) return region->begin;
    return launch->image;  // g++'s guard for a constructor: any byte but 0 says that it has run
}

unsigned sim_shared_address(const void* pointer) {
    NOTE_PLACE();
    const Tracked* region = find((const char*)pointer, 1, WRITE);
    return (region - regions + 1) << REGION_SHIFT | ((const char*)pointer - region->begin);
}

void sim_trap() { NOTE_PLACE(), fail("trap"); }

void sim_atomic_begin(void* address, void* old, int size) {
    NOTE_PLACE();
    check(address, size, size, ATOMIC_WRITE);
    memcpy(old, address, size);
}

void sim_atomic_end(void* address, const void* updated, int size) { memcpy(address, updated, size); }

void* sim_memcpy(void* to, const void* from, unsigned long size) {
    NOTE_PLACE();
    check(from, size, 1, READ);
    check(to, size, 1, WRITE);
    return memmove(to, from, size);
}

#define HOOK(name, size, alignment, kind) \
    void __tsan_##name##size(void* address) { NOTE_PLACE(), check(address, size, alignment, kind); }
#define HOOKS(size)                                                                        \
    HOOK(read, size, size, READ) HOOK(write, size, size, WRITE)                            \
    HOOK(volatile_read, size, size, ATOMIC_READ) HOOK(volatile_write, size, size, WRITE)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, uint64_t size) { NOTE_PLACE(), check(address, size, 1, READ); }
void __tsan_write_range(void* address, uint64_t size) { NOTE_PLACE(), check(address, size, 1, WRITE); }
void __tsan_init() {}

#define UNDEFINED(name, what) void __ubsan_handle_##name() { NOTE_PLACE(), fail(what); }
UNDEFINED(add_overflow, "undefined: a signed sum overflows")
UNDEFINED(sub_overflow, "undefined: a signed difference overflows")
UNDEFINED(mul_overflow, "undefined: a signed product overflows")
UNDEFINED(negate_overflow, "undefined: a negation overflows")
UNDEFINED(divrem_overflow, "undefined: an integer division is by zero or overflows")
UNDEFINED(shift_out_of_bounds, "undefined: a shift is too long")
UNDEFINED(float_cast_overflow, "undefined: a float does not fit the integer that it is cast to")
UNDEFINED(load_invalid_value, "undefined: a bool is neither 0 nor 1")
UNDEFINED(missing_return, "undefined: a function returns no value")
UNDEFINED(builtin_unreachable, "undefined: an assumption is false")
UNDEFINED(out_of_bounds, "out of bounds: a subscript is outside its array")
UNDEFINED(type_mismatch_v1, "misaligned: a pointer is not aligned for its type")

}  // extern "C"
}  // namespace sim
