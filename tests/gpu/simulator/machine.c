/* Who holds how much of each GPU, across processes.
 *
 * A GPU is an empty file. A process that holds N bytes of it has a record lock of length N there, at an offset
 * made from its PID. So the kernel frees the memory of a process that dies, and a forked child inherits none.
 */
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OFFSET_OF(pid) ((off_t)(pid) << 40)
enum { PID_LIMIT = 1 << 22 };

static struct {
    int file;
    size_t held; /* by this process, to which F_GETLK does not show its own locks */
} cards[MAX_CARDS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static const char *variable(const char *name) {
    if (!getenv(name)) fprintf(stderr, "the GPU simulator needs %s\n", name), abort();
    return getenv(name);
}

int card_count(void) { return atoi(variable("SIMULATED_GPUS")); }
size_t card_size(void) { return atoll(variable("SIMULATED_GPU_BYTES")); }
void card_uuid(int card, char out[41]) { snprintf(out, 41, "GPU-%02x000000-0000-0000-0000-000000000000", (card + 1) & 255); }

static struct flock lock(int card, int command, int type, off_t start, off_t length) {
    if (!cards[card].file) {
        char path[4096];
        snprintf(path, sizeof path, "%s/gpu-%d", variable("SIMULATED_GPU_FOLDER"), card);
        cards[card].file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    }
    struct flock range = {.l_type = type, .l_start = start, .l_len = length};
    if (TEMP_FAILURE_RETRY(fcntl(cards[card].file, command, &range))) perror("the GPU simulator's lock"), abort();
    return range;
}

/* Byte 0 belongs to no PID. Locking it keeps two processes from taking the same free memory. */
static void enter(int card) {
    pthread_mutex_lock(&mutex);
    lock(card, F_SETLKW, F_WRLCK, 0, 1);
}

static void leave(int card) {
    lock(card, F_SETLK, F_UNLCK, 0, 1);
    pthread_mutex_unlock(&mutex);
}

/* F_GETLK names any one lock in a range, so the PIDs on both sides of it are searched next. */
static int search(int card, int first, int end, struct tenant *out, int found) {
    if (first >= end || found == MAX_TENANTS) return found;
    struct flock other = lock(card, F_GETLK, F_WRLCK, OFFSET_OF(first), OFFSET_OF(end - first));
    if (other.l_type == F_UNLCK) return found;
    int pid = other.l_start / OFFSET_OF(1);
    out[found] = (struct tenant){pid, other.l_len};
    return search(card, pid + 1, end, out, search(card, first, pid, out, found + 1));
}

static int tenants(int card, struct tenant *out) {
    out[0] = (struct tenant){getpid(), cards[card].held};
    return search(card, 1, PID_LIMIT, out, cards[card].held > 0);
}

static size_t unheld(int card) {
    struct tenant all[MAX_TENANTS];
    size_t bytes = card_size();
    for (int n = tenants(card, all); n--;) bytes -= all[n].bytes;
    return bytes;
}

int card_tenants(int card, struct tenant out[MAX_TENANTS]) {
    enter(card);
    int found = tenants(card, out);
    leave(card);
    return found;
}

size_t card_free(int card) {
    enter(card);
    size_t bytes = unheld(card);
    leave(card);
    return bytes;
}

int card_take(int card, size_t bytes) {
    enter(card);
    int fits = bytes <= unheld(card);
    if (fits) lock(card, F_SETLK, F_WRLCK, OFFSET_OF(getpid()), cards[card].held += bytes);
    leave(card);
    return fits;
}

void card_give_back(int card, size_t bytes) {
    enter(card);
    lock(card, F_SETLK, F_UNLCK, OFFSET_OF(getpid()) + (cards[card].held -= bytes), bytes);
    leave(card);
}

static void forget(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (int card = 0; card < MAX_CARDS; card++) cards[card].held = 0;
}

__attribute__((constructor)) static void forget_after_fork(void) { pthread_atfork(NULL, NULL, forget); }
