/*
 * The guest's side of a VM: a microVM's first process, or a service in a full VM. It runs the
 * daemon's plans, one of which starts aether, and relays between the daemon and aether.
 */
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/kernel.h"
#include "common/protocol.h"
#include "common/scope.h"
#include "launcher/plan.h"
#include "port.h"

static int load_module(const char *path)
{
    scoped_fd fd = open(path, O_RDONLY | O_CLOEXEC);
    TRY(fd);
    TRY(syscall(SYS_finit_module, fd, "", 0));
    return unlink(path);
}

/* As PID 1 of a microVM, mount the kernel's file systems and load the modules. */
static int boot(void)
{
    const char *mounts[][2] = {{"devtmpfs", "/dev"}, {"proc", "/proc"}, {"sysfs", "/sys"}};
    for (size_t i = 0; i < COUNT(mounts); i++) {
        mkdir(mounts[i][1], 0755);
        TRY(mount(mounts[i][0], mounts[i][1], mounts[i][0], MS_NOSUID, NULL));
    }
    glob_t modules = {0};
    glob("/modules/*", 0, NULL, &modules);
    for (size_t i = 0; i < modules.gl_pathc; i++)
        if (load_module(modules.gl_pathv[i]) < 0) /* it may be for another processor */
            perror(modules.gl_pathv[i]);
    globfree(&modules);
    return 0;
}

/*
 * Run a plan, and answer it. The child of a `fork` action comes back here only if a later action
 * has failed, and reports that on its channel.
 */
static void run_plan(const char *text, size_t size)
{
    static struct plan plan;
    int status = plan_parse(&plan, text, size);
    uint32_t done = status < 0 ? (uint32_t)plan.count : 0;
    while (status == 0 && done < plan.count) {
        status = plan.actions[done].type->run(plan.actions[done].arguments);
        done += status >= 0;
    }
    uint32_t answer[] = {done, status < 0 ? (uint32_t)-status : 0};
    if (is_child) {
        struct frame_header header = {.size = sizeof answer, .type = FRAME_ACTION_FAILED};
        write_all(REPORT_FD, &header, sizeof header);
        write_all(REPORT_FD, answer, sizeof answer);
        _exit(1);
    }
    close_from_to(FIRST_FIXED_FD, ~0U);
    output_flush();
    port_send(PACKET_ANSWER, answer, sizeof answer);
}

static void handle_packet(enum packet_kind kind, const char *payload, size_t size)
{
    if (kind == PACKET_DATA) {
        write_all(aether, payload, size); /* if aether has gone, the next read finds that out */
    } else if (kind == PACKET_PLAN) {
        run_plan(payload, size);
    } else if (kind == PACKET_SYNC) {
        close_fd(&aether);
        port_send(PACKET_SYNC, payload, size);
    }
}

/* Pass on what aether has sent, or report that it has hung up. */
static int relay_from_aether(void)
{
    static char data[PACKET_MAX_PAYLOAD];
    ssize_t size = read(aether, data, sizeof data);
    if (size > 0)
        return port_send(PACKET_DATA, data, (size_t)size);
    close_fd(&aether);
    int32_t status = -1;
    for (int tries = 0; tries < 100 && waitpid(-1, &status, WNOHANG) == 0; tries++)
        usleep(1000);
    return port_send(PACKET_GONE, &status, sizeof status);
}

static int serve(void)
{
    if (getpid() == 1)
        PASS(boot());
    PASS(port_open());
    PASS(port_send(PACKET_SYNC, (const char[PACKET_NONCE_SIZE]){0}, PACKET_NONCE_SIZE));
    for (;;) {
        struct pollfd ends[] = {{port, POLLIN, 0}, {is_quiesced ? -1 : aether, POLLIN, 0}};
        if (poll(ends, COUNT(ends), -1) <= 0)
            continue;
        if (ends[1].revents)
            PASS(relay_from_aether());
        if (ends[0].revents)
            PASS(port_receive(handle_packet));
    }
}

int main(void)
{
    umask(0);
    signal(SIGPIPE, SIG_IGN);
    fprintf(stderr, "dsec-guest: %s\n", strerror(-serve()));
    return 1;
}
