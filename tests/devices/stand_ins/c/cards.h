/* A stand-in library's devices, and its failures, are read at each call from files that a test writes:
   $STAND_IN/<card>/<figure> holds a number, and $STAND_IN/<card>/<function> an error code or HANG. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HANG 424242
#define MIB (1ULL << 20)
#define LIBRARY -1 /* in place of a card */

static long long figure(long card, const char *name) {
    char path[4096];
    long long value = 0;
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("STAND_IN"), card, name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%lld", &value) != 1) abort();
        fclose(file);
    }
    return value;
}

static int failure(long card, const char *function) {
    char path[4096];
    snprintf(path, sizeof path, "%s/calls", getenv("STAND_IN"));
    FILE *log = fopen(path, "a");
    fprintf(log, "%s\n", function);
    fclose(log);
    usleep(figure(LIBRARY, "delay_us"));
    while (figure(card, function) == HANG) usleep(20000);
    return figure(card, function);
}

/* As some real libraries do, it writes its answer even when it then returns an error. */
#define ANSWER(card, statements) { statements; return failure(card, __func__); }
#define CARD(handle) ((long)(handle) - 1)
#define HANDLE(card) ((void *)((long)(card) + 1))
#define UUID_FORMAT "%02llxc0ffee-1111-2222-3333-444455556666"
