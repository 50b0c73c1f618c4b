/* Kernels that take time, and the errors that they leave behind.
 *
 * Each GPU has a thread in each process, which runs that process's kernels in order. A kernel holds
 * the GPU's file lock while it runs, so other processes queue behind it, until it ends or is killed.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "gpus.h"

static struct {
    int ends[2]; /* A pipe of durations. */
    atomic_int length;
} queues[MAX_GPUS];

static atomic_int pending_error, sticky;

static void *run_kernels(void *number) {
    int gpu = (long)number;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (double seconds; read(queues[gpu].ends[0], &seconds, sizeof seconds) > 0;) {
        int turn = state_open(O_RDONLY | O_CREAT, "turn-%d", gpu);
        flock(turn, LOCK_EX);
        sleep_through_signals(seconds);
        close(turn);
        queues[gpu].length--;
    }
    return NULL;
}

void open_queue(int gpu) {
    pthread_t thread;
    if (pipe2(queues[gpu].ends, O_CLOEXEC)) abort();
    pthread_create(&thread, NULL, run_kernels, (void *)(long)gpu);
}

void queue_kernel(int gpu, double seconds) {
    queues[gpu].length++;
    if (write(queues[gpu].ends[1], &seconds, sizeof seconds) < 0) abort();
}

bool has_queued_kernels(int gpu) { return queues[gpu].length > 0; }

/* A kernel's failure shows only once the host waits for the GPU. From then on every call fails. */
int wait_for_kernels(int gpu) {
    while (has_queued_kernels(gpu) || state_has("wedged-%d", getpid())) usleep(100);
    if (state_has("poisoned-%d", getpid())) break_context(DEVICE_ASSERT);
    if (!sticky) sticky = pending_error;
    return sticky;
}

void break_context(int error) { pending_error = error; }

int sticky_error(void) { return sticky; }
