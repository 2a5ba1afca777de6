"""The script of a sandboxed process: it gives up its own rights for good, and only then runs the program.

`supervisor.py` starts it in a bare interpreter, so it imports nothing of Draftline. Four mechanisms confine it:
resource limits, the loss of root's capabilities, Landlock for files, and seccomp for everything else.
"""

import _socket  # the `socket` module takes longer to import than most programs take to run
import ctypes
import errno
import marshal
import os
import random
import resource
import site
import struct
import sys

_SIGKILL = 9
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_CAPABILITY_VERSION_3 = 0x20080522

# From linux/landlock.h. The system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = 1 << 1, 1 << 2, 1 << 3, 1 << 4, 1 << 5
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
_RIGHTS_OF_VERSION = {1: (1 << 13) - 1, 2: (1 << 14) - 1, 3: (1 << 15) - 1}
_SCRATCH_RIGHTS = _WRITE_FILE | _READ_FILE | _READ_DIR | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER

# From seccomp.h.
_ALLOW, _ASK_SUPERVISOR, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_NOT_EQUAL, _EQUAL, _MASKED_EQUAL = 1, 4, 7
_CLONE_THREAD = 0x10000

# These act only on the process itself, on files that it has open, or on paths that Landlock guards.
_HARMLESS_CALLS = """
    read write readv writev pread64 pwrite64 lseek close dup dup2 dup3 pipe pipe2 fsync fdatasync ftruncate
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir fchdir
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 umask
    brk mmap munmap mremap mprotect madvise msync mbind futex set_robust_list set_tid_address rseq sched_yield
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall
    nanosleep clock_nanosleep pause alarm setitimer getitimer clock_gettime clock_getres gettimeofday time times
    select pselect6 poll ppoll epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendto recvfrom getsockname getpeername getsockopt shutdown
    getpid getppid gettid getuid geteuid getgid getegid getrusage getrlimit setrlimit getrandom getcpu
    sched_getaffinity uname sysinfo exit exit_group
"""
# Landlock does not guard a file's mode or times. These succeed and do nothing, so that `shutil.copy` still works.
_IGNORED_CALLS = "chmod fchmod fchmodat utimensat"
_FCNTL_COMMANDS = (0, 1, 2, 3, 4, 5, 6, 7, 1030)  # copying a descriptor, its flags, and locks; but not F_SETOWN
_IOCTL_COMMANDS = (0x5401, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONBIO, FIONCLEX and FIOCLEX

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(f"{what} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def _landlock(call: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (call, *arguments)]
    return _checked(_libc.syscall(*words), "Landlock")


def _limit_resources(limits: dict[str, int]) -> None:
    for kind, value in {
        resource.RLIMIT_CPU: limits["cpu_s"],
        resource.RLIMIT_AS: limits["memory_bytes"],
        resource.RLIMIT_FSIZE: limits["scratch_bytes"],
        resource.RLIMIT_NOFILE: limits["open_files"],
        resource.RLIMIT_CORE: 0,
    }.items():
        resource.setrlimit(kind, (value, value))


def _drop_privileges(supervisor: int) -> None:
    """Without its capabilities, root cannot raise a limit again. The process also dies with its supervisor."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _checked(_libc.capset(header, bytes(24)), "dropping capabilities")
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != supervisor:
        os._exit(1)


def _restrict_files(readable: list[str]) -> None:
    """Leaves the right to read `readable`, and to write in the current folder."""
    handled = _RIGHTS_OF_VERSION[min(_landlock(_CREATE_RULESET, None, 0, 1), 3)]
    ruleset = _landlock(_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    rights = {path: _READ_FILE | (_READ_DIR if os.path.isdir(path) else 0) for path in readable}
    rights |= {os.devnull: _READ_FILE | _WRITE_FILE | _TRUNCATE, ".": _SCRATCH_RIGHTS | _TRUNCATE}
    for path, allowed in rights.items():
        descriptor = os.open(path, os.O_PATH)
        _landlock(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed & handled, descriptor), 0)
        os.close(descriptor)
    _landlock(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class _Filter:
    """A seccomp filter, built by libseccomp. A call made for another architecture kills the thread."""

    def __init__(self, library: ctypes.CDLL, default: int) -> None:
        library.seccomp_init.restype = ctypes.c_void_p
        self._library = library
        self.handle = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default)))

    def add(self, action: int, calls: str, *conditions: tuple[int, int, int, int]) -> None:
        """A condition is an argument's position, a comparison and its two operands."""
        packed = b"".join(struct.pack("IIQQ", *condition) for condition in conditions)
        for call in calls.split():
            if (number := self._library.seccomp_syscall_resolve_name(call.encode())) >= 0:  # this architecture has it
                rule = ctypes.c_uint32(action), number, len(conditions), packed
                self._checked(self._library.seccomp_rule_add_array(self.handle, *rule))

    def load(self) -> None:
        self._checked(self._library.seccomp_load(self.handle))

    def _checked(self, result: int) -> None:
        if result < 0:
            raise OSError(f"seccomp failed: {os.strerror(-result)}")


def _let_supervisor_count(library: ctypes.CDLL, control: _socket.socket) -> None:
    """Makes each new thread or folder wait for the supervisor's consent. RLIMIT_NPROC would not hold for root."""
    counted = _Filter(library, _ALLOW)
    counted.add(_ASK_SUPERVISOR, "clone mkdir mkdirat")
    counted.load()
    listener = library.seccomp_notify_fd(counted.handle)
    clone = struct.pack("i", library.seccomp_syscall_resolve_name(b"clone"))
    control.sendmsg([clone], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
    os.close(listener)


def _restrict_calls(library: ctypes.CDLL) -> None:
    """Fails every system call that is not named here, such as those that open a socket or start a process."""
    calls = _Filter(library, _FAIL_WITH | errno.EPERM)
    calls.add(_ALLOW, _HARMLESS_CALLS)
    calls.add(_FAIL_WITH | 0, _IGNORED_CALLS)
    calls.add(_FAIL_WITH | errno.ENOSYS, "clone3")  # its flags cannot be checked, and the C library then uses clone
    calls.add(_ALLOW, "clone", (0, _MASKED_EQUAL, _CLONE_THREAD, _CLONE_THREAD))
    calls.add(_ALLOW, "prlimit64", (0, _EQUAL, 0, 0))
    # Signals go only to the process itself. SIGKILL is left out, so that it always means a kill from outside.
    calls.add(_ALLOW, "kill", (0, _EQUAL, os.getpid(), 0), (1, _NOT_EQUAL, _SIGKILL, 0))
    calls.add(_ALLOW, "tgkill", (0, _EQUAL, os.getpid(), 0), (2, _NOT_EQUAL, _SIGKILL, 0))
    # asyncio needs a pair of connected sockets. As streams, they can reach only each other.
    calls.add(_ALLOW, "socketpair", (0, _EQUAL, _socket.AF_UNIX, 0), (1, _MASKED_EQUAL, 0xF, _socket.SOCK_STREAM))
    for name, commands in (("fcntl", _FCNTL_COMMANDS), ("ioctl", _IOCTL_COMMANDS)):
        for command in commands:
            calls.add(_ALLOW, name, (1, _EQUAL, command, 0))
    # Before Linux 6.2, Landlock would let O_TRUNC empty a file that is opened only for reading.
    for name, flags in (("open", 1), ("openat", 2)):
        for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
            calls.add(_ALLOW, name, (flags, _MASKED_EQUAL, mask, value))
    calls.load()


def _run(code: str) -> bool:
    """Runs the program as the main module, and says whether it reached its end."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        exec(compile(code, "<program>", "exec"), vars(module))
    except SystemExit as error:
        print(f"The program exited before its end, with status {error.code!r}.", file=sys.__stderr__)
        return False
    except BaseException as error:
        import linecache
        import traceback

        linecache.cache["<program>"] = len(code), None, code.splitlines(keepends=True), "<program>"
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function's own
        traceback.print_exception(type(error), error, frames, file=sys.__stderr__)
        return False
    return True


def main() -> None:
    job = marshal.loads(sys.stdin.buffer.read())
    control = _socket.socket(fileno=job["control"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.clear()
    os.putenv("OMP_NUM_THREADS", "1")  # or numpy would start a thread, with its memory, for each core
    sys.argv[:] = ["<program>"]
    sys.path += job["packages"]
    site.setquit()
    random.seed(0)  # so that tests on random inputs give the same verdict each time

    library = ctypes.CDLL("libseccomp.so.2")
    _limit_resources(job["limits"])
    _drop_privileges(job["supervisor"])
    _restrict_files(job["readable"])
    _let_supervisor_count(library, control)
    _restrict_calls(library)
    control.send(job["confined"])

    if _run(job["code"]):
        control.send(job["finished"])


if __name__ == "__main__":
    _script = sys.modules["__main__"]  # keeps this module alive once the program has taken its name
    main()
