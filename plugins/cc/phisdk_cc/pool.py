"""The threads that run a kernel's work items. OpenMP's would hang in a forked child."""

from __future__ import annotations

import os
import sys

SOURCE = r"""
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum { MOST_THREADS = 256, SPIN_NANOSECONDS = 300000, STACK_BYTES = 8 << 20 };

typedef long long i64;
typedef void Kernel(i64 item, void *const *pointers, const void *arguments);
/* The kernel's arguments follow the last pointer. */
typedef struct { Kernel *kernel; i64 count, items, threads; void *pointers[]; } Launch;
/* Each thread starts on a share of its own, whose data may still be in its cache. */
typedef struct { _Alignas(64) _Atomic i64 next; i64 end; } Share;

static struct {
  pthread_mutex_t owner, lock;
  pthread_cond_t wake;
  int workers;
  _Alignas(64) _Atomic unsigned generation;  /* Odd while a launch is open to workers. */
  _Atomic int sleeping;
  const Launch *launch;
  int threads;
  _Alignas(64) _Atomic int working;
  Share shares[MOST_THREADS];
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void run_item(const Launch *launch, i64 item) {
  launch->kernel(item, launch->pointers, launch->pointers + launch->count);
}

static void take_items(int thread) {
  for (int i = 0; i < pool.threads; i++) {
    Share *share = &pool.shares[(thread + i) % pool.threads];
    for (i64 item; (item = atomic_fetch_add(&share->next, 1)) < share->end;)
      run_item(pool.launch, item);
  }
}

static i64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* The next kernel of a model comes sooner than a sleeping thread could wake. */
static unsigned wait_for_change(unsigned seen, int spins) {
  for (i64 end = now() + spins * SPIN_NANOSECONDS; now() < end; sched_yield())
    for (int i = 0; i < 2000; i++)
      if (pool.generation != seen) return pool.generation;
  pthread_mutex_lock(&pool.lock);
  pool.sleeping++;
  while (pool.generation == seen) pthread_cond_wait(&pool.wake, &pool.lock);
  pool.sleeping--;
  pthread_mutex_unlock(&pool.lock);
  return pool.generation;
}

static void *work(void *number) {
  int thread = (int)(long)number, is_wanted = 1;
  for (unsigned seen = 0;;) {
    seen = wait_for_change(seen, is_wanted);
    if (!(seen & 1)) continue;
    pool.working++;
    if (pool.generation == seen && (is_wanted = thread < pool.threads)) take_items(thread);
    pool.working--;
  }
}

static void add_workers(int wanted) {
  pthread_attr_t attributes;
  sigset_t all, before;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigfillset(&all);  /* Signals belong to Python's threads. */
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < wanted; pool.workers++)
    if (pthread_create(&thread, &attributes, work, (void *)(long)(pool.workers + 1))) break;
  pthread_sigmask(SIG_SETMASK, &before, 0);
  pthread_attr_destroy(&attributes);
}

void phi_launch(const Launch *launch) {
  i64 items = launch->items, threads = launch->threads < items ? launch->threads : items;
  /* While another caller has the pool, this one works alone. */
  if (threads < 2 || pthread_mutex_trylock(&pool.owner)) {
    for (i64 item = 0; item < items; item++) run_item(launch, item);
    return;
  }
  pool.launch = launch;
  pool.threads = threads = threads < MOST_THREADS ? threads : MOST_THREADS;
  if (pool.workers < threads - 1) add_workers(threads - 1);
  for (int i = 0; i < threads; i++) {
    pool.shares[i].next = items * i / threads;
    pool.shares[i].end = items * (i + 1) / threads;
  }
  pool.generation++;
  if (pool.sleeping) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
  }
  take_items(0);
  pool.generation++;
  for (int i = 1; pool.working; i++)
    if (i % 2000 == 0) sched_yield();
  pthread_mutex_unlock(&pool.owner);
}

/* A forked child has none of the threads, and starts its own. */
static void forget_workers(void) {
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.owner, 0);
  pthread_mutex_init(&pool.lock, 0);
  pthread_cond_init(&pool.wake, 0);
}

__attribute__((constructor)) static void start(void) { pthread_atfork(0, 0, forget_workers); }
"""


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def default_threads() -> int:
    """As PyTorch would choose, for a program that has not imported it."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(int(wanted), 1) if wanted.isdecimal() else core_count()
