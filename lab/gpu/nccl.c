/* NCCL, with any number of communicators, which the ranks share through the file STAND_IN_FILE.

   No data moves. A collective ends once every member's device has reached the same call with the same size,
   and a send or a receive once its peer has reached the other half. A device reaches an operation when every
   collective before it has ended, and reaches a collective only when the sends and receives before it have too.

   With STAND_IN_BROKEN_LINK=N, the Nth collective of each communicator never ends on any rank.
   With STAND_IN_BROKEN_DEVICE=N in one rank, it never ends there, though it does for the others.
   With STAND_IN_BROKEN_GPU=N, no collective ends in which that GPU takes part.
   STAND_IN_INIT_SECONDS is the time that a communicator takes to start.
   STAND_IN_GRAPH_MILLISECONDS is the time for which each replay of a graph keeps the device busy. */
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#define MAX_RANKS 16
#define MAX_COMMUNICATORS 64
#define RING 4096

enum Kind { SEND, RECEIVE, ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, COMPUTE };

typedef struct { int number; char unused[124]; } ncclUniqueId;

typedef struct {
  _Atomic int joined, is_broken;
  _Atomic long reached[MAX_RANKS];                 /* each rank's count of collectives */
  _Atomic long signature[MAX_RANKS][RING];         /* their kinds and sizes */
  _Atomic long halves[2][MAX_RANKS][MAX_RANKS];    /* sends and receives, by rank and peer */
  _Atomic int splits[MAX_RANKS], colour[MAX_RANKS][MAX_COMMUNICATORS], child[MAX_RANKS][MAX_COMMUNICATORS];
} Shared;

typedef struct {
  _Atomic int count;
  Shared communicators[MAX_COMMUNICATORS];
} Job;

typedef struct {
  Shared *shared;
  int rank, size, is_aborted;
} Communicator;

typedef struct {
  Communicator *communicator;
  enum Kind kind;
  long size, number; /* `number` is 0 until the device has reached it */
  int peer, has_ended;
} Operation;

typedef struct {
  int count;
  Operation operations[64];
} Graph;

static Graph *capturing;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Operation queue[RING];
static _Atomic long issued, ended;

static Job *job(void) {
  static Job *mapped;
  if (!mapped) {
    int file = open(getenv("STAND_IN_FILE"), O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Job))) abort();
    mapped = mmap(NULL, sizeof(Job), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  return mapped;
}

static int is_collective(Operation *operation) { return operation->kind > RECEIVE; }

static long milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void reach(Operation *operation) {
  if (operation->kind == COMPUTE) {
    operation->number = milliseconds();
    return;
  }
  Shared *shared = operation->communicator->shared;
  int rank = operation->communicator->rank;
  if (is_collective(operation)) {
    operation->number = shared->reached[rank] + 1;
    shared->signature[rank][operation->number % RING] = operation->size * 16 + operation->kind;
    shared->reached[rank] = operation->number;
  } else {
    operation->number = ++shared->halves[operation->kind][rank][operation->peer];
  }
}

static int can_end(Operation *operation) {
  Communicator *own = operation->communicator;
  long number = operation->number;
  if (operation->kind == COMPUTE) return milliseconds() - number >= operation->size;
  if (own->is_aborted) return 1;
  if (own->shared->is_broken) return 0;
  if (!is_collective(operation)) return own->shared->halves[!operation->kind][operation->peer][own->rank] >= number;
  if (number == number_from_environment("STAND_IN_BROKEN_LINK", 0)) return 0;
  if (number == number_from_environment("STAND_IN_BROKEN_DEVICE", 0)) return 0;
  for (int rank = 0; rank < own->size; rank++) {
    if (own->shared->reached[rank] < number) return 0;
    if (own->shared->signature[rank][number % RING] != own->shared->signature[own->rank][number % RING]) return 0;
  }
  return 1;
}

static void advance(void) {
  pthread_mutex_lock(&lock);
  for (long place = ended; place < issued; place++) {
    Operation *operation = &queue[place % RING];
    if (is_collective(operation) && place > ended) break;
    if (!operation->number) reach(operation);
    operation->has_ended = operation->has_ended || can_end(operation);
    if (operation->has_ended && place == ended) ended++;
    if (!operation->has_ended && is_collective(operation)) break;
  }
  pthread_mutex_unlock(&lock);
}

static void *run_device(void *unused) {
  for (;; usleep(5000)) advance();
}

static void start_device(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, run_device, NULL);
}

long queue_mark(void) { return issued; }
int queue_has_reached(long mark) { return ended >= mark; }

/* CUDA spins on a whole core. A quarter looks as busy, and leaves room for more ranks than cores. */
void queue_spin_until(long mark) {
  while (!queue_has_reached(mark)) {
    for (clock_t began = clock(); clock() - began < CLOCKS_PER_SEC / 1000;) advance();
    if (!queue_has_reached(mark)) usleep(3000);
  }
}

static int issue(Communicator *communicator, enum Kind kind, long size, int peer) {
  Operation operation = {.communicator = communicator, .kind = kind, .size = size, .peer = peer};
  if (capturing) {
    capturing->operations[capturing->count++] = operation;
    return 0;
  }
  queue_spin_until(issued - RING + 1);
  pthread_mutex_lock(&lock);
  queue[issued % RING] = operation;
  issued++;
  pthread_mutex_unlock(&lock);
  advance();
  return 0;
}

void *graph_begin(void) { return capturing = calloc(1, sizeof(Graph)); }
void graph_end(void) { capturing = NULL; }

void graph_launch(void *handle) {
  Graph *graph = handle;
  issue(NULL, COMPUTE, number_from_environment("STAND_IN_GRAPH_MILLISECONDS", 0), 0);
  for (Operation *each = graph->operations; each < graph->operations + graph->count; each++)
    issue(each->communicator, each->kind, each->size, each->peer);
}

static long bytes(size_t count, int type) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * sizes[type];
}

int ncclGetUniqueId(ncclUniqueId *id) {
  *id = (ncclUniqueId){.number = job()->count++};
  return 0;
}

int ncclCommInitRank(Communicator **made, int size, ncclUniqueId id, int rank) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_device);
  Shared *shared = &job()->communicators[id.number];
  *made = malloc(sizeof **made);
  **made = (Communicator){.shared = shared, .rank = rank, .size = size};
  if (device_in_use() == number_from_environment("STAND_IN_BROKEN_GPU", -1)) shared->is_broken = 1;
  sleep(number_from_environment("STAND_IN_INIT_SECONDS", 0));
  for (shared->joined++; shared->joined < size;) usleep(1000);
  return 0;
}

int ncclCommInitRankConfig(Communicator **made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRank(made, size, id, rank);
}

/* Ranks keep their order, whatever the key. */
int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **made) {
  Shared *shared = parent->shared;
  int split = shared->splits[parent->rank], size = 0, rank = 0, first = -1;
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  shared->colour[parent->rank][split] = colour;
  shared->child[parent->rank][split] = id.number;
  shared->splits[parent->rank]++;
  for (int other = 0; other < parent->size; other++) {
    while (shared->splits[other] <= split) usleep(1000);
    if (shared->colour[other][split] != colour) continue;
    if (first < 0) first = other;
    if (other == parent->rank) rank = size;
    size++;
  }
  *made = NULL;
  id.number = shared->child[first][split];
  return colour < 0 ? 0 : ncclCommInitRank(made, size, id, rank);
}

int ncclCommAbort(Communicator *communicator) {
  if (communicator) communicator->is_aborted = 1;
  return 0;
}

int ncclCommGetAsyncError(Communicator *communicator, int *error) { return *error = 0; }

int ncclCommCount(Communicator *communicator, int *count) {
  *count = communicator->size;
  return 0;
}

int ncclCommUserRank(Communicator *communicator, int *rank) {
  *rank = communicator->rank;
  return 0;
}

int ncclSend(void *from, size_t count, int type, int peer, Communicator *own) { return issue(own, SEND, 0, peer); }
int ncclRecv(void *to, size_t count, int type, int peer, Communicator *own) { return issue(own, RECEIVE, 0, peer); }

int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, Communicator *own) {
  return issue(own, ALL_REDUCE, bytes(count, type), 0);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Communicator *own) {
  return issue(own, BROADCAST, bytes(count, type), 0);
}

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *own) {
  return issue(own, BROADCAST, bytes(count, type), 0);
}

int ncclReduce(void *from, void *to, size_t count, int type, int operation, int root, Communicator *own) {
  return issue(own, REDUCE, bytes(count, type), 0);
}

int ncclReduceScatter(void *from, void *to, size_t count, int type, int operation, Communicator *own) {
  return issue(own, REDUCE_SCATTER, bytes(count, type), 0);
}

int ncclAlltoAll(void *from, void *to, size_t count, int type, Communicator *own) {
  return issue(own, ALL_TO_ALL, bytes(count, type), 0);
}

int ncclGather(void *from, void *to, size_t count, int type, int root, Communicator *own) {
  return issue(own, GATHER, bytes(count, type), 0);
}

/* Every rank seems to have sent what this one did, which is what DDP's check of the model wants to see. */
int ncclAllGather(void *from, char *to, size_t count, int type, Communicator *own) {
  for (int rank = 0; rank < own->size; rank++) memmove(to + rank * bytes(count, type), from, bytes(count, type));
  return issue(own, ALL_GATHER, bytes(count, type), 0);
}

/* Newer NCCL has each call again, with a last argument for settings. */
#define WITH_SETTINGS(name) int name##Config() __attribute__((alias(#name)))
WITH_SETTINGS(ncclAllReduce);
WITH_SETTINGS(ncclBroadcast);
WITH_SETTINGS(ncclReduce);
WITH_SETTINGS(ncclReduceScatter);
WITH_SETTINGS(ncclAlltoAll);
WITH_SETTINGS(ncclGather);
WITH_SETTINGS(ncclAllGather);
