/* accept_tracer THREAD [PID...]
 *
 * Follows a thread of a test's own server, and its children, until one of them has accepted a connection. Before that
 * one runs another instruction, it kills the processes, or with none given, the one that has accepted. It prints a line
 * once it is watching and one after the kills, and lets a survivor go on at the end of its input. */

#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t wait_for_accept(void) {
    pid_t accepting = 0;
    for (int is_watching = 0;; is_watching = 1) {
        int status, signal = 0;
        pid_t task = waitpid(-1, &status, __WALL);
        if (task < 0) err(1, "nothing is left to follow");
        if (!WIFSTOPPED(status)) continue;
        if (WSTOPSIG(status) == (SIGTRAP | 0x80)) {
            struct __ptrace_syscall_info call;
            if (ptrace(PTRACE_GET_SYSCALL_INFO, task, sizeof call, &call) < 0) err(1, "cannot see the call");
            if (call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr == SYS_accept4) accepting = task;
            if (call.op == PTRACE_SYSCALL_INFO_EXIT && task == accepting) {
                if (!call.exit.is_error) return task;
                accepting = 0;
            }
        } else if (status >> 16 == 0) {
            signal = WSTOPSIG(status);
        }
        ptrace(PTRACE_SYSCALL, task, 0, signal);
        if (!is_watching) dprintf(STDOUT_FILENO, "watching\n");
    }
}

int main(int count, char** arguments) {
    pid_t thread = atoi(arguments[1]);
    if (ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEVFORK) < 0) err(1, "cannot trace");
    ptrace(PTRACE_INTERRUPT, thread, 0, 0);
    pid_t accepter = wait_for_accept();
    if (count == 2) kill(accepter, SIGKILL);
    for (int index = 2; index < count; index++) kill(atoi(arguments[index]), SIGKILL);
    dprintf(STDOUT_FILENO, "killed\n");
    while (getchar() != EOF) {
    }
}
