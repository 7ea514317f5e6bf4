/* The simulated machine, as machine.c keeps it for cuda.c and nvml.c. A `card` is NVML's number for a GPU. */
#include <stddef.h>

enum { MAX_CARDS = 8, MAX_TENANTS = 256 };

struct tenant {
    int pid;
    size_t bytes;
};

int card_count(void);
size_t card_size(void);
size_t card_free(int card);
void card_uuid(int card, char out[41]);

/* Fills `out` with the processes that hold memory on the card, and returns their number. */
int card_tenants(int card, struct tenant out[MAX_TENANTS]);

/* Whether there was room. */
int card_take(int card, size_t bytes);
void card_give_back(int card, size_t bytes);
