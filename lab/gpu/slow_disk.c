/* With STAND_IN_SLOW_FILES=SUFFIX, the files whose names end so are read at 4 MB/s. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PIECE (1 << 16)

static int is_slow(int file) {
  const char *suffix = getenv("STAND_IN_SLOW_FILES");
  char link[64], path[4096];
  if (!suffix) return 0;
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  long start = readlink(link, path, sizeof path) - (long)strlen(suffix);
  return start > 0 && !memcmp(path + start, suffix, strlen(suffix));
}

ssize_t read(int file, void *buffer, size_t wanted) {
  if (!is_slow(file)) return syscall(SYS_read, file, buffer, wanted);
  size_t done = 0;
  while (done < wanted) {
    long got = syscall(SYS_read, file, (char *)buffer + done, wanted - done < PIECE ? wanted - done : PIECE);
    if (got <= 0) return done ? done : got;
    done += got;
    usleep(got / 4);
  }
  return done;
}
