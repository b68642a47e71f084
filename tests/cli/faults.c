// Preloaded into eagerpipe by tests, to make a disk or a link misbehave.
//   FAULT       kill, full, descriptors or slow: what happens at a read, write, flush, renaming or removal
//   FAULT_PATH  only paths that contain this count
//   FAULT_AT    the number of the call, or message, that is hit; from 1
//   FAULT_LOG   a file that gets a line for each such call
//   FAULT_BYTES messages of this size count, and one gets a flipped bit
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function)*)dlsym(RTLD_NEXT, #function))

static const char* Setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

static int IsHit(void) {
  static atomic_int calls;
  return ++calls == atoi(Setting("FAULT_AT"));
}

static int FailsOn(const char* call, const char* path) {
  if (!getenv("FAULT_PATH") || !strstr(path, Setting("FAULT_PATH"))) return 0;
  FILE* log = fopen(Setting("FAULT_LOG"), "a");
  if (log) {
    fprintf(log, "%s %s\n", call, path);
    fclose(log);
  }
  if (!IsHit()) return 0;
  if (!strcmp(Setting("FAULT"), "kill")) raise(SIGKILL);
  if (!strcmp(Setting("FAULT"), "slow")) return (int)sleep(3);
  errno = strcmp(Setting("FAULT"), "descriptors") ? ENOSPC : EMFILE;
  return 1;
}

static int FailsOnOpen(const char* call, int descriptor) {
  char link[64], path[PATH_MAX] = "";
  snprintf(link, sizeof(link), "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof(path) - 1) > 0 && FailsOn(call, path);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return FailsOnOpen("write", descriptor) ? -1 : REAL(pwrite)(descriptor, bytes, count, offset);
}

int fsync(int descriptor) { return FailsOnOpen("flush", descriptor) ? -1 : REAL(fsync)(descriptor); }

int rename(const char* from, const char* to) { return FailsOn("rename", from) ? -1 : REAL(rename)(from, to); }

int unlinkat(int folder, const char* name, int flags) {
  return FailsOnOpen("remove", folder) ? -1 : REAL(unlinkat)(folder, name, flags);
}

FILE* fopen64(const char* path, const char* mode) {
  return mode[0] == 'r' && FailsOn("read", path) ? NULL : REAL(fopen64)(path, mode);
}

// Handles are passed on as words, whichever MPI defines them.
int MPI_Isend(char* bytes, int count, long type, int peer, int tag, long communicator, void* request) {
  if (getenv("FAULT_BYTES") && count == atoi(Setting("FAULT_BYTES")) && IsHit()) bytes[count / 2 + 2] ^= 64;
  return REAL(MPI_Isend)(bytes, count, type, peer, tag, communicator, request);
}
