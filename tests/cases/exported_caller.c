/* Calls several exported kernels; it is both C and C++. The first argument chooses what it does. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "chain.h"
#include "layer.h"
#include "layer.h"
#include "layer_grad.h"
#include "take.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d failed\n", __LINE__), exit(1)))
enum { N = 256, K = 192, M = 160, LONG = 1 << 20 };

static float X[N * K], W[K * M], gain, d_Y[N * M], Y[N * M], d_X[N * K], d_W[K * M], d_gain;

static int count_threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = -2; /* . and .. */
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

static void both_passes(void) {
  CHECK(layer(X, W, &gain, Y) == TCDSL_OK);
  CHECK(layer_grad(X, W, &gain, d_Y, d_X, d_W, &d_gain) == TCDSL_OK);
}

static void *repeat(void *unused) {
  float *mine = (float *)malloc(sizeof Y), *my_d_X = (float *)malloc(sizeof d_X), *my_d_W = (float *)malloc(sizeof d_W);
  for (int k = 0; k < 20; k++) {
    float my_d_gain;
    memset(mine, 0xff, sizeof Y);
    CHECK(layer(X, W, &gain, mine) == TCDSL_OK && !memcmp(mine, Y, sizeof Y));
    CHECK(layer_grad(X, W, &gain, d_Y, my_d_X, my_d_W, &my_d_gain) == TCDSL_OK && my_d_gain == d_gain);
    CHECK(!memcmp(my_d_X, d_X, sizeof d_X) && !memcmp(my_d_W, d_W, sizeof d_W));
  }
  free(mine), free(my_d_X), free(my_d_W);
  return unused;
}

/* Forks while other threads are inside the pool. */
static void crowd(void) {
  pthread_t threads[6];
  both_passes();
  for (int k = 0; k < 6; k++) CHECK(!pthread_create(&threads[k], NULL, repeat, NULL));
  for (int k = 0; k < 3; k++) {
    int status;
    if (fork() == 0) {
      repeat(NULL);
      _exit(count_threads() != atoi(getenv("TCDSL_NUM_THREADS")));
    }
    CHECK(wait(&status) > 0 && status == 0);
  }
  for (int k = 0; k < 6; k++) pthread_join(threads[k], NULL);
}

static void failures(void) {
  const float table[4] = {10, 11, 12, 13};
  int32_t places[3] = {6, 2, 0}, divisors[3] = {2, 1, 1};
  float taken[3];
  CHECK(take(table, places, divisors, taken) == TCDSL_OK && taken[0] == 13 && taken[1] == 12 && taken[2] == 10);
  places[1] = 4;
  CHECK(take(table, places, divisors, taken) == TCDSL_ERROR_BOUNDS);
  divisors[0] = 0;
  CHECK(take(table, places, divisors, taken) == TCDSL_ERROR_DIVISION);
  CHECK(take(NULL, places, divisors, taken) == TCDSL_ERROR_POINTER);
  CHECK(take(table, places, divisors, NULL) == TCDSL_ERROR_POINTER);
  CHECK(take((const float *)((uintptr_t)X + 1), places, divisors, taken) == TCDSL_ERROR_POINTER);
  divisors[0] = 2, places[1] = 1;
  CHECK(take(X, places, divisors, X + 3) == TCDSL_ERROR_POINTER && take(X + 2, places, divisors, X) == TCDSL_ERROR_POINTER);
  CHECK(take(X, places, divisors, X + 4) == TCDSL_OK && take(X + 3, places, divisors, X) == TCDSL_OK);
  CHECK(take(table, divisors, divisors, taken) == TCDSL_OK && taken[0] == 11); /* inputs may overlap */
  CHECK(layer_grad(X, W, &gain, d_Y, d_X, d_X, &d_gain) == TCDSL_ERROR_POINTER);
}

static float signal_in[LONG], signal_out[LONG];
static int32_t order[LONG];

static void *call_chain(void *unused) {
  CHECK(chain(signal_in, order, signal_out) == TCDSL_OK);
  return unused;
}

static size_t allocated(void) { return mallinfo2().hblkhd + mallinfo2().uordblks; }

static void memory(void) {
  struct rlimit usual, none;
  getrlimit(RLIMIT_AS, &usual);
  none = usual, none.rlim_cur = 0;
  setrlimit(RLIMIT_AS, &none);
  const int status = chain(signal_in, order, signal_out);
  setrlimit(RLIMIT_AS, &usual);
  CHECK(status == TCDSL_ERROR_MEMORY);
  call_chain(NULL);
  const size_t kept = allocated();
  CHECK(kept >= sizeof signal_in);
  for (int k = 0; k < 4; k++) {
    pthread_t thread;
    call_chain(NULL);
    CHECK(!pthread_create(&thread, NULL, call_chain, NULL) && !pthread_join(thread, NULL));
  }
  CHECK(allocated() < kept + sizeof signal_in / 2);
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  CHECK(fread(X, sizeof X, 1, stdin) && fread(W, sizeof W, 1, stdin) && fread(&gain, sizeof gain, 1, stdin));
  CHECK(fread(d_Y, sizeof d_Y, 1, stdin));
  if (!strcmp(arguments[1], "one-core")) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(sched_getcpu(), &cores);
    CHECK(!sched_setaffinity(0, sizeof cores, &cores));
  }
  if (!strcmp(arguments[1], "values")) {
    both_passes();
    fwrite(Y, sizeof Y, 1, stdout), fwrite(d_X, sizeof d_X, 1, stdout), fwrite(d_W, sizeof d_W, 1, stdout);
    fwrite(&d_gain, sizeof d_gain, 1, stdout);
  } else if (!strcmp(arguments[1], "crowd")) {
    crowd();
  } else if (!strcmp(arguments[1], "failures")) {
    failures();
  } else if (!strcmp(arguments[1], "memory")) {
    memory();
  } else if (layer(X, W, &gain, Y) == TCDSL_ERROR_THREADS) {
    printf("refused");
  } else {
    both_passes();
    printf("%d", count_threads());
  }
  return 0;
}
