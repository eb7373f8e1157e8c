/*
 * The fork server's loop. As a library it is linked to nothing, and takes the few functions that it
 * calls from the image's libc.
 */
#include "forks.h"

#include <sched.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "common/kernel.h"

/*
 * Move the new child into the jail's other namespaces, and drop its capabilities. Only its parent
 * could put it in the pid namespace, since setns(2) on one affects just later children.
 */
static bool enter_jail(const int descriptors[CALL_DESCRIPTORS])
{
    /* If there is a second thread, which would keep its capabilities, the first setns fails. */
    for (int kind = MOUNT_NAMESPACE; kind < NAMESPACE_COUNT; kind++)
        if (setns(descriptors[CALL_NAMESPACES + kind], 0) < 0)
            return false;
    for (int fd = 0; fd < CALL_SOCKET; fd++)
        if (dup2(descriptors[fd], fd) < 0)
            return false;
    return !set_capabilities(0, 0, 0) && setsid() > 0 && !chdir(WORK_DIRECTORY) &&
           !close(SERVER_CHANNEL);
}

int fork_calls(void)
{
    for (struct fork_report report = {0};;) {
        union rights rights;
        if (write(SERVER_CHANNEL, &report, sizeof report) < 0 ||
            recvmsg(SERVER_CHANNEL, &MESSAGE_WITH(rights), MSG_CMSG_CLOEXEC) <= 0)
            _exit(1);
        const int *descriptors = (const void *)CMSG_DATA(&rights.header);
        pid_t pid = setns(descriptors[CALL_NAMESPACES + PID_NAMESPACE], 0) ?: fork();
        if (pid < 0 || (pid == 0 && !enter_jail(descriptors)))
            _exit(1);
        for (int i = 0; i < CALL_DESCRIPTORS; i++)
            if (pid || i != CALL_SOCKET)
                close(descriptors[i]);
        if (pid == 0)
            return descriptors[CALL_SOCKET];
        int status;
        struct rusage usage;
        if (wait4(pid, &status, 0, &usage) < 0)
            _exit(1);
        report = (struct fork_report){(uint32_t)status, 0, (uint64_t)usage.ru_maxrss};
    }
}
