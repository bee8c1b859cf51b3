// What a warp does together: shuffles, votes and tensor-core operations. Only __syncwarp orders memory.
#include <cmath>
#include <cstdarg>
#include <cstring>

#include "runtime.h"

namespace sim {
namespace {

struct Exchange { uint64_t given, taken; int source; };
struct Rows { const char* row; bool transposed; uint32_t words[4]; };
struct Product { Factor type; int words; uint32_t a[4], b[2]; float* totals[4]; };  // a row has 4 or 8 words

void require_whole_warp(void** offers) {
    for (int lane = 0; lane < 32; lane++)
        if (!offers[lane]) fail("divergence: lane %d takes no part in this tensor-core operation", lane);
}

// Hardware would only be slower for a conflict, but no kernel is meant to have one.
void deal_rows(void** offers) {
    require_whole_warp(offers);
    Rows** lanes = (Rows**)offers;
    for (int matrix = 0; matrix < 4; matrix++) {
        uint16_t values[8][8];
        unsigned banks = 0;
        for (int row = 0; row < 8; row++) {
            memcpy(values[row], lanes[8 * matrix + row]->row, 16);
            banks |= 1 << uint64_t(lanes[8 * matrix + row]->row) / 16 % 8;
        }
        if (banks != 0xff) fail("bank conflict: rows of matrix %d lie in the same banks", matrix);
        for (int lane = 0; lane < 32; lane++) {
            auto at = [&](int r, int c) -> uint32_t { return lanes[lane]->transposed ? values[c][r] : values[r][c]; };
            lanes[lane]->words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
        }
    }
}

// TF32 has no more than the first 19 bits: what a kernel does not round is cut off.
void unpack(Factor type, uint32_t word, float* values) {
    if (type == tf32) word &= 0xffffe000, memcpy(values, &word, 4);
    else for (int half = 0; half < 2; half++) values[half] = sim_widen(word >> 16 * half, type == f16 ? 10 : 7);
}

// By the layouts that the PTX manual gives for mma.m16n8k8 and mma.m16n8k16.
void multiply(void** offers) {
    require_whole_warp(offers);
    Product** lanes = (Product**)offers;
    const Factor type = lanes[0]->type;
    const int each = type == tf32 ? 1 : 2, words = lanes[0]->words;
    float a[16][16], b[8][16];
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane / 4, member = lane % 4;
        for (int i = 0; i < words / 2; i++)
            unpack(type, lanes[lane]->a[i], &a[group + i % 2 * 8][(member + i / 2 * 4) * each]);
        for (int i = 0; i < words / 4; i++) unpack(type, lanes[lane]->b[i], &b[group][(member + i * 4) * each]);
    }
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < words * each; k++)
                *lanes[lane]->totals[i] += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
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

void sim_load_matrices(unsigned* x0, unsigned* x1, unsigned* x2, unsigned* x3, unsigned shared, bool transposed) {
    NOTE_PLACE();
    Rows rows = {shared_pointer(shared), transposed};
    check(rows.row, 16, 16, READ);
    meet(~0u, &rows, deal_rows);
    *x0 = rows.words[0], *x1 = rows.words[1], *x2 = rows.words[2], *x3 = rows.words[3];
}

void sim_multiply(Factor type, int depth, float* d0, float* d1, float* d2, float* d3, ...) {
    NOTE_PLACE();
    Product product = {type, type == tf32 ? depth : depth / 2, {}, {}, {d0, d1, d2, d3}};
    va_list words;
    va_start(words, d3);
    for (int i = 0; i < product.words / 2; i++) product.a[i] = va_arg(words, unsigned);
    for (int i = 0; i < product.words / 4; i++) product.b[i] = va_arg(words, unsigned);
    va_end(words);
    meet(~0u, &product, multiply);
}

// To nearest, and a tie to even.
unsigned sim_round_tf32(float x) {
    uint32_t word;
    memcpy(&word, &x, 4);
    return std::isnan(x) ? 0x7fffe000 : (word + 0xfff + (word >> 13 & 1)) & 0xffffe000;
}

}  // extern "C"
}  // namespace sim
