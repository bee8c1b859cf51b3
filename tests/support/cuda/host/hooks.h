// The calls that a kernel's headers make into the simulator's runtime.
#pragma once

namespace sim {
struct Index { unsigned x, y, z; };
enum Shuffle { PICK, UP, DOWN, XOR };
struct Fragment { void* elements; int rows, columns, fraction; };  // `fraction` is 0 for float
}  // namespace sim

extern "C" {
int sim_barrier(int vote);  // gives the number of votes
void sim_warp_barrier(unsigned mask);
unsigned sim_ballot(unsigned mask, int vote);
void sim_shuffle(unsigned mask, void* value, int size, sim::Shuffle mode, int lane, int width);
void sim_move_matrix(sim::Fragment fragment, void* memory, unsigned stride, bool by_columns, bool store);
void sim_multiply(sim::Fragment d, sim::Fragment a, sim::Fragment b, sim::Fragment c);
void sim_atomic_begin(void* address, void* old, int size);
void sim_atomic_end(void* address, const void* updated, int size);
[[noreturn]] void sim_trap();
void* sim_memcpy(void* to, const void* from, unsigned long size);
// To and from a 16-bit float with this many bits of fraction.
unsigned short sim_narrow(long double x, int fraction);
float sim_widen(unsigned short bits, int fraction);
}
