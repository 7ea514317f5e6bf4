/* A stand-in keeps nothing: each call reads small files under $STAND_IN_STATE, which a test may change. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static FILE *open_state(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("STAND_IN_STATE"), folder, name);
    return fopen(path, "r");
}

/* Whether the file exists. */
static int text(const char *folder, const char *name, char *out, size_t size) {
    FILE *file = open_state(folder, name);
    out[file ? fread(out, 1, size - 1, file) : 0] = 0;
    if (file) fclose(file);
    return file != NULL;
}

static unsigned long long number(const char *folder, const char *name) {
    char digits[32];
    text(folder, name, digits, sizeof digits);
    return strtoull(digits, NULL, 10);
}

/* Hangs for good, crashes, or returns the error code in the folder's `fault`. */
static int fault(const char *folder) {
    char word[32];
    text(folder, "fault", word, sizeof word);
    if (!strcmp(word, "crash")) raise(SIGSEGV);
    while (!strcmp(word, "hang")) pause();
    return atoi(word);
}

/* A handle is a device and one of its parts. Part -1 is the whole device. */
#define HANDLE(device, part) ((void *)(size_t)(((device) + 1) * 256 + (part) + 1))
#define DEVICE(handle) ((int)((size_t)(handle) / 256) - 1)
#define PART(handle) ((int)((size_t)(handle) % 256) - 1)

static const char *folder_of(void *handle) {
    static char folder[32];
    snprintf(folder, sizeof folder, PART(handle) < 0 ? "%d" : "%d.%d", DEVICE(handle), PART(handle));
    return folder;
}

static int exists(void *handle) {
    char total[32];
    return text(folder_of(handle), "total", total, sizeof total);
}
