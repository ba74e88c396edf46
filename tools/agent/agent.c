/*
 * pvrdma-agent: the first process of a lab's guest, which runs the lab's jobs
 *
 * It reads lines of the form "ID KEEPS SHELL SCRIPT" from its standard input,
 * with \\ and \n in the script for a backslash and a line's end. It answers in
 * frames. Output goes to the host as it comes, and nothing is kept in a file,
 * so a guest whose memory is full cannot make a job seem to have run.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include "folder-locks.h"

#define HOST        STDIN_FILENO
#define SCRIPT_FD   3
#define MAX_JOBS    4096
#define PIECE       (32 * 1024)
#define CANNOT_RUN  126
/* The boot is reported as the end of this job. */
#define BOOT        0

/* The value is a process's ID, a count of bytes that follow, or a status. */
typedef struct Frame {
    char magic[3];
    char kind;
    uint32_t job;
    uint32_t value;
} Frame;

enum { STARTED = 's', OUTPUT = '1', ERRORS = '2', ENDED = 'e' };

/* It lasts until its process has ended and both of its pipes are closed. */
typedef struct Job {
    uint32_t id;
    pid_t process;      /* 0 once that has ended */
    bool keeps;         /* whether the host wants what is written afterwards */
    int pipes[2];
} Job;

static Job jobs[MAX_JOBS];
static int num_jobs;

static struct {
    Frame frame;
    char data[PIECE];
} out;

static void tell(uint32_t job, char kind, uint32_t value)
{
    bool has_data = kind == OUTPUT || kind == ERRORS;
    size_t size = sizeof(Frame) + (has_data ? value : 0);

    out.frame = (Frame) { { 'j', 'o', 'b' }, kind, job, value };
    for (size_t done = 0; done < size;) {
        ssize_t length = write(HOST, (char *)&out + done, size - done);

        if (length < 0) {
            err(EXIT_FAILURE, "cannot reach the lab");
        }
        done += length;
    }
}

/* Returns how many bytes the pipe gave. */
static int pass_on(Job *job, int stream)
{
    int length = read(job->pipes[stream], out.data, sizeof(out.data));

    if (length <= 0) {
        close(job->pipes[stream]);
        job->pipes[stream] = -1;
        return 0;
    }
    if (job->process || job->keeps) {
        tell(job->id, stream ? ERRORS : OUTPUT, length);
    }
    return length;
}

/* What it has left running may write for ever, so take only what is there. */
static void job_end(Job *job, int status)
{
    for (int stream = 0; stream < 2; stream++) {
        int left = 0;

        ioctl(job->pipes[stream], FIONREAD, &left);
        while (left > 0 && job->pipes[stream] >= 0) {
            left -= pass_on(job, stream);
        }
    }
    job->process = 0;
    tell(job->id, ENDED, WIFEXITED(status) ? WEXITSTATUS(status)
                                           : 128 + WTERMSIG(status));
}

static void reap(void)
{
    pid_t process;
    int status;

    while ((process = waitpid(-1, &status, WNOHANG)) > 0) {
        for (int i = 0; i < num_jobs; i++) {
            if (jobs[i].process == process) {
                job_end(&jobs[i], status);
            }
        }
    }
}

static size_t unescape(char *script)
{
    size_t length = 0;

    for (char *at = script; *at; at++) {
        bool is_escape = *at == '\\' && at[1];

        at += is_escape;
        script[length++] = is_escape && *at == 'n' ? '\n' : *at;
    }
    return length;
}

/* A job has a session of its own, so that all of its processes can be ended. */
static void become_job(const char *shell, char *script, int output, int errors)
{
    size_t length = unescape(script);
    sigset_t none;
    int file;

    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    dup2(output, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    close(STDIN_FILENO);
    close(SCRIPT_FD);
    /* These two take the descriptors that have just been closed. */
    if (open("/dev/null", O_RDONLY) < 0) {
        err(CANNOT_RUN, "/dev/null");
    }
    file = memfd_create("script", 0);
    if (dprintf(file, "exec %d<&-; ", SCRIPT_FD) < 0 ||
        write(file, script, length) != length) {
        err(CANNOT_RUN, "cannot store the script");
    }
    execl(shell, shell, "-e", "/proc/self/fd/3", NULL);
    err(CANNOT_RUN, "%s", shell);
}

static void job_start(Job job, const char *shell, char *script)
{
    int output[2] = { -1, -1 }, errors[2] = { -1, -1 };

    job.process = -1;
    if (num_jobs < MAX_JOBS && !pipe2(output, O_CLOEXEC) &&
        !pipe2(errors, O_CLOEXEC)) {
        job.process = fork();
    }
    if (!job.process) {
        become_job(shell, script, output[1], errors[1]);
    }
    if (job.process < 0) {
        tell(job.id, ERRORS, snprintf(out.data, sizeof(out.data),
                                      "the guest cannot start more jobs\n"));
        tell(job.id, ENDED, CANNOT_RUN);
        close(output[0]);
        close(errors[0]);
    } else {
        job.pipes[0] = output[0];
        job.pipes[1] = errors[0];
        jobs[num_jobs++] = job;
        tell(job.id, STARTED, job.process);
    }
    close(output[1]);
    close(errors[1]);
}

/* What comes before the first "begin" was meant for an earlier boot. */
static void take_line(char *line)
{
    static bool has_begun;
    int keeps, script = 0;
    char shell[64];
    Job job = {};

    if (!has_begun) {
        has_begun = !strcmp(line, "begin");
        if (has_begun) {
            tell(BOOT, ENDED, 0);
        }
    } else if (sscanf(line, "%u %d %63s%n", &job.id, &keeps, shell,
                      &script) == 3) {
        job.keeps = keeps;
        job_start(job, shell, line + script);
    }
}

static void take_requests(void)
{
    static char *text;
    static size_t size;
    ssize_t length;
    char *end;

    text = realloc(text, size + PIECE);
    if (!text) {
        err(EXIT_FAILURE, "cannot take the lab's request");
    }
    length = read(HOST, text + size, PIECE);
    if (length <= 0) {
        reboot(RB_POWER_OFF);
    }
    end = memchr(text + size, '\n', length);
    size += length;
    while (end) {
        *end = '\0';
        take_line(text);
        size -= end + 1 - text;
        memmove(text, end + 1, size);
        end = memchr(text, '\n', size);
    }
}

static void wake(int signal)
{
}

int main(void)
{
    static struct pollfd watched[2 + 2 * MAX_JOBS];
    struct pollfd *requests = watched, *locks = watched + 1;
    struct pollfd *pipes = watched + 2;
    sigset_t children, none;

    sigemptyset(&none);
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_BLOCK, &children, NULL);
    sigaction(SIGCHLD, &(struct sigaction) { .sa_handler = wake }, NULL);
    *requests = (struct pollfd) { HOST, POLLIN };
    *locks = (struct pollfd) { folder_locks_watch(), POLLIN };
    for (;;) {
        for (int i = 0; i < 2 * num_jobs; i++) {
            pipes[i] = (struct pollfd) { jobs[i / 2].pipes[i % 2], POLLIN };
        }
        if (ppoll(watched, 2 + 2 * num_jobs, NULL, &none) < 0) {
            reap();
            continue;
        }
        if (locks->revents) {
            folder_locks_answer(locks->fd);
        }
        for (int i = 0; i < 2 * num_jobs; i++) {
            if (pipes[i].revents) {
                pass_on(&jobs[i / 2], i % 2);
            }
        }
        reap();
        for (int i = num_jobs - 1; i >= 0; i--) {
            if (!jobs[i].process && jobs[i].pipes[0] < 0 &&
                jobs[i].pipes[1] < 0) {
                jobs[i] = jobs[--num_jobs];
            }
        }
        if (requests->revents) {
            take_requests();
        }
    }
}
