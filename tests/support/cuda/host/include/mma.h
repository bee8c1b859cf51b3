// Tensor cores. As on a GPU, a fragment is spread over its warp in a way that a kernel cannot rely on.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool by_columns = false; };
struct col_major { static constexpr bool by_columns = true; };
enum layout_t { mem_row_major, mem_col_major };

template <int Rows, int Columns, class T> struct part {
    typedef T element_type;
    static constexpr int num_elements = Rows * Columns / 32;
    T x[num_elements];

    SIM_INLINE sim::Fragment described() const {
        if constexpr (sizeof(T) == 2) return {(void*)x, Rows, Columns, T::fraction};
        else return {(void*)x, Rows, Columns, 0};
    }
};

template <int M, int N, int K> constexpr bool exists = K == 16 && M * N == 256 && M >= 8 && N >= 8;

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment;
template <int M, int N, int K, class T, class Layout> struct fragment<matrix_a, M, N, K, T, Layout> : part<M, K, T> {
    static_assert(exists<M, N, K> && sizeof(T) == 2);
};
template <int M, int N, int K, class T, class Layout> struct fragment<matrix_b, M, N, K, T, Layout> : part<K, N, T> {
    static_assert(exists<M, N, K> && sizeof(T) == 2);
};
template <int M, int N, int K, class T> struct fragment<accumulator, M, N, K, T> : part<M, N, T> {
    static_assert(exists<M, N, K> && sizeof(T) <= 4);
};

template <class F> SIM_INLINE void fill_fragment(F& f, typename F::element_type value) {
    for (int i = 0; i < F::num_elements; i++) f.x[i] = value;
}

template <class Use, int M, int N, int K, class T, class Layout>
SIM_INLINE void load_matrix_sync(fragment<Use, M, N, K, T, Layout>& f, const T* memory, unsigned stride) {
    sim_move_matrix(f.described(), (void*)memory, stride, Layout::by_columns, false);
}

template <int M, int N, int K, class T>
SIM_INLINE void load_matrix_sync(fragment<accumulator, M, N, K, T>& f, const T* memory, unsigned stride, layout_t l) {
    sim_move_matrix(f.described(), (void*)memory, stride, l == mem_col_major, false);
}

template <int M, int N, int K, class T>
SIM_INLINE void store_matrix_sync(T* memory, const fragment<accumulator, M, N, K, T>& f, unsigned stride, layout_t l) {
    sim_move_matrix(f.described(), memory, stride, l == mem_col_major, true);
}

template <int M, int N, int K, class T, class Sum, class A, class B>
SIM_INLINE void mma_sync(fragment<accumulator, M, N, K, Sum>& d, const fragment<matrix_a, M, N, K, T, A>& a,
                         const fragment<matrix_b, M, N, K, T, B>& b, const fragment<accumulator, M, N, K, Sum>& c) {
    sim_multiply(d.described(), a.described(), b.described(), c.described());
}

}  // namespace nvcuda::wmma
