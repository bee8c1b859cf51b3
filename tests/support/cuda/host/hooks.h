// The calls that a kernel's headers make into the simulator's runtime.
#pragma once

namespace sim {
struct Index { unsigned x, y, z; };
enum Shuffle { PICK, UP, DOWN, XOR };
enum Factor { f16, bf16, tf32 };
}  // namespace sim

extern "C" {
int sim_barrier(int vote);  // gives the number of votes
void sim_warp_barrier(unsigned mask);
unsigned sim_ballot(unsigned mask, int vote);
void sim_shuffle(unsigned mask, void* value, int size, sim::Shuffle mode, int lane, int width);
unsigned sim_shared_address(const void* pointer);
// These stand for inline PTX: see inline_ptx.py.
void sim_start_copy(unsigned shared, unsigned long global, unsigned size, unsigned read);
void sim_commit_copies();
void sim_await_copies(unsigned pending);
void sim_load_matrices(unsigned* x0, unsigned* x1, unsigned* x2, unsigned* x3, unsigned shared, bool transposed);
void sim_multiply(sim::Factor type, int depth, float* d0, float* d1, float* d2, float* d3, ...);  // a's and b's words
unsigned sim_round_tf32(float x);
void sim_atomic_begin(void* address, void* old, int size);
void sim_atomic_end(void* address, const void* updated, int size);
[[noreturn]] void sim_trap();
void* sim_memcpy(void* to, const void* from, unsigned long size);
// To and from a 16-bit float with this many bits of fraction.
unsigned short sim_narrow(long double x, int fraction);
float sim_widen(unsigned short bits, int fraction);
}
