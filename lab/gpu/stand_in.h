/* A stand-in for the CUDA runtime and NCCL, under which torch's real CUDA wheel runs without a GPU. */
#include <stdlib.h>

/* The device works through one queue of NCCL operations. A mark is a place in that queue. */
long queue_mark(void);
int queue_has_reached(long mark);
void queue_spin_until(long mark);

/* While a graph is captured, operations go into it and not into the queue. */
void *graph_begin(void);
void graph_end(void);
void graph_launch(void *graph);

static inline long number_from_environment(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

int device_in_use(void);
