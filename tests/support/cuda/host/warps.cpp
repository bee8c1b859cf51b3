// What a warp does together: shuffles, votes and tensor-core operations. Only __syncwarp orders memory.
#include <cstring>

#include "runtime.h"

namespace sim {
namespace {

struct Exchange { uint64_t given, taken; int source; };
struct Move { void* memory; unsigned stride; };
struct Product { Fragment d, a, b, c; };
constexpr int MAX_ELEMENTS = 32 * 16;

int count(const Fragment& f) { return f.rows * f.columns / 32; }

// The row-major position in the matrix of a lane's element.
int position(const Fragment& f, int lane, int element) {
    return ((lane * count(f) + element) * 37 + 11) & (f.rows * f.columns - 1);
}

void require_whole_warp(void** offers) {
    for (int lane = 0; lane < 32; lane++)
        if (!offers[lane]) fail("divergence: lane %d takes no part in this tensor-core operation", lane);
}

void gather(void** offers, Fragment Product::*which, float* matrix) {
    for (int lane = 0; lane < 32; lane++) {
        const Fragment& f = (Product*)offers[lane]->*which;
        for (int i = 0; i < count(f); i++)
            matrix[position(f, lane, i)] =
                f.fraction ? sim_widen(((uint16_t*)f.elements)[i], f.fraction) : ((float*)f.elements)[i];
    }
}

void multiply(void** offers) {
    require_whole_warp(offers);
    float a[MAX_ELEMENTS], b[MAX_ELEMENTS], sum[MAX_ELEMENTS];
    gather(offers, &Product::a, a), gather(offers, &Product::b, b), gather(offers, &Product::c, sum);
    const Product& first = *(Product*)offers[0];
    int rows = first.d.rows, columns = first.d.columns, depth = first.a.columns;
    for (int m = 0; m < rows; m++)
        for (int k = 0; k < depth; k++)
            for (int n = 0; n < columns; n++) sum[m * columns + n] += a[m * depth + k] * b[k * columns + n];
    for (int lane = 0; lane < 32; lane++) {
        const Fragment& d = ((Product*)offers[lane])->d;
        for (int i = 0; i < count(d); i++) {
            float value = sum[position(d, lane, i)];
            if (d.fraction) ((uint16_t*)d.elements)[i] = sim_narrow(value, d.fraction);
            else ((float*)d.elements)[i] = value;
        }
    }
}

}  // namespace

extern "C" {

void sim_warp_barrier(unsigned mask) {
    NOTE_PLACE();
    if (mask != ~0u) fail("the simulator knows __syncwarp only for a whole warp");
    meet(mask, &mask, [](void**) { schedule.warp_barriers[schedule.thread / 32] = ++schedule.now; });
}

unsigned sim_ballot(unsigned mask, int vote) {
    NOTE_PLACE();
    unsigned ballot = vote != 0;
    meet(mask, &ballot, [](void** offers) {
        unsigned all = 0;
        for (int lane = 0; lane < 32; lane++)
            if (offers[lane]) all |= *(unsigned*)offers[lane] << lane;
        for (int lane = 0; lane < 32; lane++)
            if (offers[lane]) *(unsigned*)offers[lane] = all;
    });
    return ballot;
}

void sim_shuffle(unsigned mask, void* value, int size, Shuffle mode, int operand, int width) {
    NOTE_PLACE();
    if (width < 1 || width > 32 || (width & (width - 1))) fail("undefined: a shuffle has the width %d", width);
    int lane = schedule.thread % 32, first = lane & -width;
    operand &= 31;
    const int sources[] = {first + operand % width, lane - operand, lane + operand, lane ^ operand};
    int source = sources[mode];
    if (source >= first + width || (mode == UP && source < first)) source = lane;
    Exchange exchange = {0, 0, source};
    memcpy(&exchange.given, value, size);
    meet(mask, &exchange, [](void** offers) {
        for (int lane = 0; lane < 32; lane++) {
            Exchange* own = (Exchange*)offers[lane];
            if (!own) continue;
            if (!offers[own->source]) fail("divergence: lane %d reads lane %d, which takes no part", lane, own->source);
            own->taken = ((Exchange*)offers[own->source])->given;
        }
    });
    memcpy(value, &exchange.taken, size);
}

void sim_move_matrix(Fragment f, void* memory, unsigned stride, bool by_columns, bool store) {
    NOTE_PLACE();
    int size = f.fraction ? 2 : 4;
    if (uint64_t(memory) % 32) fail("misaligned: a tensor-core matrix must start at a multiple of 32 bytes");
    if (stride * size % 32) fail("misaligned: a tensor-core matrix's stride must be a multiple of 32 bytes");
    Move move = {memory, stride};
    meet(~0u, &move, [](void** offers) {
        require_whole_warp(offers);
        Move** moves = (Move**)offers;
        for (int lane = 1; lane < 32; lane++)
            if (moves[lane]->memory != moves[0]->memory || moves[lane]->stride != moves[0]->stride)
                fail("divergence: lanes 0 and %d name different matrices", lane);
    });
    for (int i = 0; i < count(f); i++) {
        int at = position(f, schedule.thread % 32, i);
        uint64_t row = at / f.columns, column = at % f.columns;
        char* address = (char*)memory + (by_columns ? column * stride + row : row * stride + column) * size;
        char* element = (char*)f.elements + i * size;
        check(address, size, size, store ? WRITE : READ);
        memcpy(store ? address : element, store ? element : address, size);
    }
}

void sim_multiply(Fragment d, Fragment a, Fragment b, Fragment c) {
    NOTE_PLACE();
    Product product = {d, a, b, c};
    meet(~0u, &product, multiply);
}

}  // extern "C"
}  // namespace sim
