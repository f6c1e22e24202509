"""A job's program that calls the test which submitted it, and evaluates what the test sends."""

import json
import os
import signal
import socket
import subprocess
import sys


def escape(ignore=signal.SIGTERM):
    """Leave a process behind that has forked twice, has its own session and no environment, and ignores a signal."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        signal.signal(ignore, signal.SIG_IGN)
        if os.fork() == 0:
            os.write(write, str(os.getpid()).encode())
            os.execve("/bin/sleep", ["sleep", "600"], {})
        os._exit(0)
    os.waitpid(child, 0)
    os.close(write)
    with open(read) as pipe:
        return int(pipe.read())


def shell(line):
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def me():
    import supple

    return supple.current_job()


def say(value):
    print(json.dumps(value, default=repr), file=lines, flush=True)


sock = socket.socket(socket.AF_UNIX)
sock.connect(sys.argv[1])
lines = sock.makefile("rw")
say({"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[2:]})
for line in lines:
    try:
        say({"value": eval(line)})
    except Exception as error:
        say({"error": f"{type(error).__name__}: {error}"})
