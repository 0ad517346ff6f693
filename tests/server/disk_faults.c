/* Preloaded into a test's own server. Files in the folder $FAULTS say what goes wrong:
 *
 *   stall-write, stall-sync   That call blocks on the spool for as long as the file is there.
 *   fail-sync                 A sync of the spool fails.
 *   synced                    If it is there, it is kept as what a power cut would leave of the spool.
 *
 * With $CRASH_ON, a process aborts when it frees memory that has this text. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void __libc_free(void* memory);

static const char *folder, *poison;

__attribute__((constructor)) static void read_environment(void) {
    folder = getenv("FAULTS");
    poison = getenv("CRASH_ON");
}

static int is_spool(int file) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return folder && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/usage.spool");
}

static int open_fault(const char* name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, O_WRONLY | O_CLOEXEC);
}

static int has_fault(const char* name) {
    int file = open_fault(name);
    return file >= 0 && close(file) == 0;
}

ssize_t pwrite64(int file, const void* bytes, size_t length, off64_t offset) {
    while (is_spool(file) && has_fault("stall-write")) usleep(5000);
    return syscall(SYS_pwrite64, file, bytes, length, offset);
}

static int sync_file(long call, int file) {
    if (!is_spool(file)) return syscall(call, file);
    while (has_fault("stall-sync")) usleep(5000);
    if (has_fault("fail-sync")) return errno = EIO, -1;
    int copy = open_fault("synced");
    if (copy >= 0) {
        /* A slow disk, so that a reply that does not wait is ahead of it. */
        usleep(50000);
        off64_t offset = 0;
        while (copy_file_range(file, &offset, copy, NULL, 1 << 20, 0) > 0) {
        }
        close(copy);
    }
    return syscall(call, file);
}

int fdatasync(int file) { return sync_file(SYS_fdatasync, file); }

int fsync(int file) { return sync_file(SYS_fsync, file); }

void free(void* memory) {
    size_t length = poison && memory ? malloc_usable_size(memory) : 0;
    /* Not in a copy of the environment. */
    char* found = length ? memmem(memory, length, poison, strlen(poison)) : NULL;
    if (found && memmem(memory, length, "\"choices\"", 9)) abort();
    __libc_free(memory);
}
