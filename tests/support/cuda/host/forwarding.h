// The stand-in libcuda.so.1: FORWARD(name) defines a function that passes its arguments on to stand_in.py.
#pragma once

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);

int (*stand_in_call)(const char* name, const long* words);
int stand_in_idle = 100;  // the answer while there is nobody to call: CUDA_ERROR_NO_DEVICE
}

static int forward(const char* name, const long* words) {
    if (!stand_in_call) return stand_in_idle;
    // pycuda frees its objects while exceptions are on their way, and Python code cannot run then.
    void *type, *value, *traceback;
    int lock = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    int status = stand_in_call(name, words);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(lock);
    return status;
}

// cuLaunchKernel has the most arguments. Those that a caller did not pass hold anything.
#define FORWARD(name)                                                                                             \
    extern "C" int name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k) { \
        const long words[] = {a, b, c, d, e, f, g, h, i, j, k};                                                   \
        return forward(#name, words);                                                                             \
    }
