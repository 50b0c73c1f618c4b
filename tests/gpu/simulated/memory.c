/* Device memory: who holds how much of each GPU, and the host memory that stands in for it.
 *
 * A process's share is the size of a sparse file, used/GPU-PID, which counts while it is locked.
 * So it is freed as on a real GPU: when the process and all of its forks have gone.
 */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpus.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int share_fds[MAX_GPUS];
static long long held_bytes[MAX_GPUS];

size_t total_bytes(void) { return (size_t)state_number("total_mb") * MB; }

size_t used_bytes(int gpu) {
    size_t sum = state_number("foreign_mb-%d", gpu) * MB;
    DIR *folder = fdopendir(state_open(O_DIRECTORY, "used"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        int its_gpu, pid;
        if (sscanf(entry->d_name, "%d-%d", &its_gpu, &pid) != 2 || its_gpu != gpu) continue;
        int fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        struct stat status;
        if (fstat(fd, &status) == 0 && flock(fd, LOCK_SH | LOCK_NB))
            sum += status.st_size;
        else if (fd >= 0 && status.st_size) /* An empty one may be just about to be locked. */
            unlinkat(dirfd(folder), entry->d_name, 0);
        close(fd);
    }
    closedir(folder);
    return sum;
}

static void hold(int gpu, long long change_bytes) {
    if (!share_fds[gpu]) {
        share_fds[gpu] = state_open(O_WRONLY | O_CREAT, "used/%d-%d", gpu, getpid());
        flock(share_fds[gpu], LOCK_EX);
    }
    if (ftruncate(share_fds[gpu], held_bytes[gpu] += change_bytes)) abort();
}

/* Processes share no lock, since tests freeze them. Each takes first, and looks afterwards. */
int charge(int gpu, long long change_bytes) {
    if (change_bytes > 0 && used_bytes(gpu) + change_bytes > total_bytes()) return OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    hold(gpu, change_bytes);
    bool is_overfull = change_bytes > 0 && used_bytes(gpu) > total_bytes();
    if (is_overfull) hold(gpu, -change_bytes);
    pthread_mutex_unlock(&lock);
    return is_overfull ? OUT_OF_MEMORY : 0;
}

/* A file's pages, because those do not count as the process's own host memory. But writing to one
 * can wait for a busy disk, which a worker's probe must not, so the smallest pieces are no file's. */
void *map_device_memory(void *address, size_t size) {
    int access = PROT_READ | PROT_WRITE, placement = address ? MAP_FIXED : 0;
    if (size < 3 * MB) return mmap(address, size, access, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/memory-XXXXXX", getenv("SIMULATED_GPUS"));
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0 || unlink(path) || ftruncate(fd, size)) abort();
    void *memory = mmap(address, size, access, MAP_SHARED | placement, fd, 0);
    if (memory == MAP_FAILED) abort();
    close(fd);
    return memory;
}
