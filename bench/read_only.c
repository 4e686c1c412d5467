/* The limit for any copy: reads the ranges listed on standard input ("OFFSET LENGTH PATH" a line)
 * with many threads, past the page cache. It lists no directory and writes nothing. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 64, BLOCK = 4096, CHUNK = 1 << 20 };

static void *read_ranges(void *unused)
{
    char path[4096], *buffer = aligned_alloc(BLOCK, CHUNK);
    long offset, left;
    while (scanf("%ld %ld %4095s", &offset, &left, path) == 3) {
        int fd = open(path, O_RDONLY | O_DIRECT);
        if (fd < 0)
            err(1, "%s", path);
        for (long got; left > 0; offset += got, left -= got) {
            long wanted = left < CHUNK ? (left + BLOCK - 1) / BLOCK * BLOCK : CHUNK;
            if ((got = pread(fd, buffer, wanted, offset)) <= 0)
                err(1, "%s", path);
        }
        close(fd);
    }
    return unused;
}

int main(void)
{
    pthread_t threads[THREADS];
    close(fcntl(0, F_DUPFD, 2 * THREADS)); /* growing the table later would stall every thread */
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, read_ranges, NULL))
            errx(1, "cannot start a thread");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}
