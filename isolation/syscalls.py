"""Which system calls a sandbox may make. Names that an architecture lacks are skipped."""

ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek
    tee vmsplice copy_file_range open openat openat2 creat close close_range dup dup2 dup3 fcntl
    flock pipe pipe2 fsync fdatasync sync_file_range fallocate truncate ftruncate fadvise64
    readahead sendfile splice

    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents
    getdents64 getcwd chdir fchdir chroot mkdir mkdirat rmdir mknod mknodat rename renameat
    renameat2 link linkat symlink symlinkat readlink readlinkat unlink unlinkat umask chmod fchmod
    fchmodat fchmodat2 chown fchown lchown fchownat utime utimes utimensat futimesat
    getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr
    removexattr lremovexattr fremovexattr name_to_handle_at
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch

    brk mmap munmap mremap mprotect msync mincore mlock mlock2 munlock mlockall munlockall
    remap_file_pages memfd_create membarrier pkey_alloc pkey_free pkey_mprotect mseal
    map_shadow_stack get_mempolicy riscv_flush_icache riscv_hwprobe

    fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp
    setpgid getsid setsid set_tid_address set_robust_list get_robust_list rseq arch_prctl
    set_thread_area get_thread_area ptrace process_vm_readv process_vm_writev pidfd_open
    pidfd_send_signal landlock_create_ruleset landlock_add_rule landlock_restrict_self
    getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid setregid
    setresuid setresgid setfsuid setfsgid setgroups capget capset
    getrlimit getrusage getpriority setpriority ioprio_get ioprio_set
    sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam
    sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_get_priority_max
    sched_get_priority_min sched_rr_get_interval getcpu uname sysinfo getrandom

    kill tkill tgkill rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait
    rt_sigqueueinfo rt_tgsigqueueinfo rt_sigsuspend sigaltstack signalfd signalfd4 pause
    restart_syscall futex futex_waitv futex_wait futex_wake futex_requeue

    time times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep alarm getitimer
    setitimer timer_create timer_delete timer_gettime timer_settime timer_getoverrun
    timerfd_create timerfd_gettime timerfd_settime adjtimex clock_adjtime

    select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 eventfd eventfd2 io_setup io_destroy io_submit io_cancel io_getevents
    io_pgetevents

    bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
    sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg

    shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
    mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
""".split()  # noqa: SIM905

# What i386 has in place of some of those.
ALLOWED_ON_I386 = """
    _llseek _newselect mmap2 fcntl64 stat64 fstat64 lstat64 fstatat64 statfs64 fstatfs64 truncate64
    ftruncate64 fadvise64_64 chown32 fchown32 lchown32 getuid32 geteuid32 getgid32 getegid32
    getresuid32 getresgid32 getgroups32 setuid32 setgid32 setreuid32 setregid32 setresuid32
    setresgid32 setfsuid32 setfsgid32 setgroups32 ugetrlimit waitpid nice sigreturn sigaction
    sigprocmask sigpending sigsuspend signal send recv ipc

    clock_gettime64 clock_getres_time64 clock_nanosleep_time64 clock_adjtime64 futex_time64
    timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64 utimensat_time64
    pselect6_time64 ppoll_time64 io_pgetevents_time64 recvmmsg_time64 mq_timedsend_time64
    mq_timedreceive_time64 semtimedop_time64 rt_sigtimedwait_time64 sched_rr_get_interval_time64
""".split()  # noqa: SIM905

# These give EPERM, as they would to an unprivileged user. All others give ENOSYS, on which
# programs fall back to older calls.
FORBIDDEN = """
    setdomainname acct syslog quotactl settimeofday clock_settime vhangup perf_event_open
    userfaultfd fanotify_init add_key request_key keyctl mbind set_mempolicy migrate_pages
    move_pages
""".split()  # noqa: SIM905

# These are forbidden too. Ordinary programs do not try these, so each try is an event.
DANGEROUS = """
    fsopen fsconfig fsmount fspick reboot swapon swapoff init_module finit_module delete_module
    kexec_load kexec_file_load iopl ioperm open_by_handle_at bpf
""".split()  # noqa: SIM905

# Ioctls go by the low half of their number. These two are those of lsattr and chattr.
GET_FILE_FLAGS, SET_FILE_FLAGS = 0x6601, 0x6602

# These swap what files hold.
DANGEROUS_IOCTLS = {
    0x660F: "EXT4_IOC_MOVE_EXT",
    0x6611: "EXT4_IOC_SWAP_BOOT",
    0x586D: "XFS_IOC_SWAPEXT",
    0x5881: "XFS_IOC_EXCHANGE_RANGE",
    0x5883: "XFS_IOC_COMMIT_RANGE",
    0xF509: "F2FS_IOC_MOVE_RANGE",
}

# These are as dangerous, but the launcher and aether may make them: see `_native/common/keyed.h`.
KEYED = """
    mount umount2 pivot_root open_tree move_mount mount_setattr sethostname unshare setns clone3
""".split()  # noqa: SIM905
