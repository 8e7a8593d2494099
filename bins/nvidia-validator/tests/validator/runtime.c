/* Stands in for a container runtime. For each SIGHUP it adds a byte to its output. With a path it then makes its
 * socket anew, as containerd does. Without one its input is the socket, as systemd gives it to Docker. */
#define _GNU_SOURCE
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static void note(int signal) { write(1, "x", 1); }

int main(int count, char **arguments) {
    sigset_t blocked, none;
    sigemptyset(&none);
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGHUP);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGHUP, note);
    signal(SIGPIPE, SIG_IGN);
    for (;;) {
        if (count > 1) {
            struct sockaddr_un address = {AF_UNIX};
            strncpy(address.sun_path, arguments[1], sizeof address.sun_path - 1);
            close(0);
            unlink(arguments[1]);
            /* Longer than a tick of the files' clock. */
            usleep(20000);
            bind(socket(AF_UNIX, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address);
            listen(0, 16);
        }
        /* With a connection waiting, the first call leaves a signal pending. The second takes it. */
        while (ppoll(&(struct pollfd){0, POLLIN}, 1, NULL, &none) > 0 && ppoll(NULL, 0, &(struct timespec){0}, &none) == 0) {
            char request[64];
            int connection = accept(0, NULL, NULL);
            write(connection, "hello", 5);
            read(connection, request, sizeof request);
            close(connection);
        }
    }
}
