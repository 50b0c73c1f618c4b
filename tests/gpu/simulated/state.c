/* Reading the folder through which tests describe the GPUs and give them faults. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "gpus.h"

#define FORMAT_PATH(path, name)                                                \
    char path[PATH_MAX];                                                       \
    va_list arguments;                                                         \
    va_start(arguments, name);                                                 \
    int length = snprintf(path, sizeof path, "%s/", getenv("SIMULATED_GPUS")); \
    vsnprintf(path + length, sizeof path - length, name, arguments);           \
    va_end(arguments)

static long read_number(const char *path) {
    char text[32] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    long number = read(fd, text, sizeof text - 1) > 0 ? atol(text) : 0;
    close(fd);
    return number;
}

int state_open(int flags, const char *name, ...) {
    FORMAT_PATH(path, name);
    return open(path, flags | O_CLOEXEC, 0666);
}

bool state_has(const char *name, ...) {
    FORMAT_PATH(path, name);
    return access(path, F_OK) == 0;
}

long state_number(const char *name, ...) {
    FORMAT_PATH(path, name);
    return read_number(path);
}

long state_take_number(const char *name, ...) {
    FORMAT_PATH(path, name);
    long number = read_number(path);
    if (number) unlink(path);
    return number;
}

/* As in a real call to the driver, Python cannot run a signal's handler meanwhile. */
void sleep_through_signals(double seconds) {
    struct timespec left = {seconds, (seconds - (long)seconds) * 1e9};
    while (nanosleep(&left, &left)) {}
}

static void *idle(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    pause();
    return NULL;
}

/* The real libraries leave a native thread and descriptors, which must not pass for a handler's. */
void start_driver_thread(void) {
    pthread_t thread;
    int ends[2];
    if (eventfd(0, EFD_CLOEXEC) < 0 || pipe2(ends, O_CLOEXEC)) abort();
    pthread_create(&thread, NULL, idle, NULL);
    pthread_setname_np(thread, "cuda-EvtHandlr");
}
