/* A relay on loopback that makes a server seem far away.
 *
 *   delay PORT SERVER_PORT MILLISECONDS
 *
 * A new connection waits that long, and so does the first thing that its client says after each
 * answer. So every handshake and request takes a round trip, and bandwidth is not limited. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PIPE_BYTES = 1 << 20 };

struct connection {
    int client, server;
    atomic_bool is_answered;
};

static int server_port, delay_us;

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
}

/* The bytes pass through a pipe, so that the relay takes little CPU from what is measured. */
static void pass_on(struct connection *both, int from, int to) {
    int ends[2], on = 1;
    if (pipe(ends) == 0) {
        fcntl(ends[1], F_SETPIPE_SZ, PIPE_BYTES);
        setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        ssize_t left, sent = 1;
        while (sent > 0 && (left = splice(from, NULL, ends[1], NULL, PIPE_BYTES, 0)) > 0) {
            if (from == both->server)
                both->is_answered = 1;
            else if (atomic_exchange(&both->is_answered, 0))
                usleep(delay_us);
            while (left > 0 && (sent = splice(ends[0], NULL, to, NULL, left, 0)) > 0)
                left -= sent;
        }
        close(ends[0]);
        close(ends[1]);
    }
    shutdown(to, SHUT_WR);
}

static void *pass_answers(void *argument) {
    struct connection *both = argument;
    pass_on(both, both->server, both->client);
    return NULL;
}

static void *serve(void *client) {
    struct connection both = {(long)client, socket(AF_INET, SOCK_STREAM, 0), 1};
    struct sockaddr_in address = loopback(server_port);
    pthread_t answers;
    usleep(delay_us);
    if (connect(both.server, (void *)&address, sizeof address) == 0 &&
        pthread_create(&answers, NULL, pass_answers, &both) == 0) {
        pass_on(&both, both.client, both.server);
        pthread_join(answers, NULL);
    }
    close(both.client);
    close(both.server);
    return NULL;
}

int main(int count, char **words) {
    if (count != 4) {
        fputs("usage: delay PORT SERVER_PORT MILLISECONDS\n", stderr);
        return 2;
    }
    struct sockaddr_in address = loopback(atoi(words[1]));
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    server_port = atoi(words[2]);
    delay_us = 1000 * atoi(words[3]);
    signal(SIGPIPE, SIG_IGN);
    if (bind(listener, (void *)&address, sizeof address) != 0 || listen(listener, 4096) != 0) {
        perror("delay: cannot listen");
        return 1;
    }
    for (long client; (client = accept(listener, NULL, NULL)) >= 0;) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, (void *)client) == 0)
            pthread_detach(thread);
        else
            close(client);
    }
    perror("delay: cannot accept");
    return 1;
}
