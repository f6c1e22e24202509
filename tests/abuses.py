"""What a user's own program might send to a daemon. Each returns whether it was refused."""

import socket
import sys

import msgspec

import supple
from supple.client.submission import build_submission
from supple.protocol import calls
from supple.protocol.channel import HEADER, MAX_MESSAGE_BYTES, VERSION

cluster = supple.connect()


def dial():
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(cluster.home.entrances()[0].socket)
    return sock


def framed(body):
    return HEADER.pack(VERSION, len(body)) + body


def long_names():
    return "the limit is 4095" in cluster.submit(["true"], name="n" * 1000, output="%x" * 2000).wait().reason


def many_sizes():
    submission = build_submission(["true"], {})
    submission.request = msgspec.structs.replace(submission.request, choices=(1,) * 1_000_000)
    try:
        cluster.send(submission)
    except supple.UsageError as error:
        return "must ascend" in str(error)


def deep_call():
    answers = []
    for depth in range(960, 1000):
        with dial() as sock:
            sock.sendall(framed(b"\x91" * depth + b"\xc0"))
            answers.append(sock.recv(4096))
    return all(b"could not be read" in answer for answer in answers)


def unread_answers():
    job = cluster.submit(["true", *["x" * 100_000] * 19], hold=True, env={})
    show, hold = (framed(msgspec.msgpack.encode(call)) for call in (calls.Show(job.id), calls.Hold(job.id, True)))
    return fails_in_the_end(lambda sock: (sock.sendall(show), cluster.status()), 200) and fails_in_the_end(
        lambda sock: sock.sendall(hold + show), 100_000
    )


def endless_calls():
    kept = []
    unfinished = HEADER.pack(VERSION, MAX_MESSAGE_BYTES) + bytes(30_000_000)
    return fails_in_the_end(lambda _: (kept.append(dial()), kept[-1].sendall(unfinished)), 10)


def fails_in_the_end(step, times):
    with dial() as sock:
        try:
            for _ in range(times):
                step(sock)
        except ConnectionError:
            return True
    return False


print("refused" if globals()[sys.argv[1]]() else "accepted")
