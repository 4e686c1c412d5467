/*
 * old-kernel COMMAND [ARG...]
 *
 * Runs COMMAND, and all that it starts, with ENOSYS for every system call newer than Linux 4.18.
 * Newer flags of older calls still work. It needs root: anyone else would have to give up
 * set-user-id programs, and the tests use sudo.
 */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* On these, calls are numbered in the order of their arrival, and rseq was 4.18's last. */
#if !defined(__x86_64__) && !defined(__aarch64__)
#error "only x86-64 and arm64 are known"
#endif

int main(int argc, char **argv)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, SYS_rseq, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};

    if (argc < 2)
        errx(2, "usage: old-kernel COMMAND [ARG...]");
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        err(1, "cannot install the filter (it needs root)");
    if (syscall(SYS_pidfd_open, getpid(), 0) >= 0 || errno != ENOSYS)
        errx(1, "the filter lets a call of Linux 5.3 through");
    execvp(argv[1], argv + 1);
    err(127, "cannot run %s", argv[1]);
}
