"""Ports and process trees on a busy machine, where either can go between two calls."""

import contextlib
import random
import socket

import psutil

# Above Ray's worker ports and below those that the kernel hands out, so nothing takes one while a server starts.
_QUIET_PORTS = range(20_000, 32_000)


def free_port():
    for port in random.SystemRandom().sample(_QUIET_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def read_each(processes, read):
    """`read(process)` for each process that is still there."""
    values = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # the second, while it exits
            values[process] = read(process)
    return values


def commands(processes):
    return read_each(processes, lambda process: " ".join(process.cmdline()))


def alive(processes):
    running = read_each(processes, lambda process: process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return [process for process in running if running[process]]


def kill_all(processes):
    read_each(processes, psutil.Process.kill)
