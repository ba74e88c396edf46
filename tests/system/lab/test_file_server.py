# SPDX-License-Identifier: GPL-2.0-or-later
"""Requests to pvrdma-files that only a hostile guest's kernel would send."""

import ctypes
import errno
import os
import random
import struct

import pytest
from pvrdma_lab.host import CHECKOUT, run

LOOKUP, SETATTR, SYMLINK, MKDIR, UNLINK, RENAME, LINK, OPEN, CREATE = (
    1, 4, 6, 9, 10, 12, 13, 14, 35)
INIT, DESTROY, TOP = 26, 38, 1


class Share(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("fd", ctypes.c_int),
                ("writable", ctypes.c_bool)]


class Shares(ctypes.Structure):
    """This is how glib lays an array out."""
    _fields_ = [("data", ctypes.POINTER(Share)), ("len", ctypes.c_uint)]


class Server:
    """All of it but the virtqueues, as a library."""

    def __init__(self, folder):
        sources = [CHECKOUT / f"tools/file-server/{name}.c"
                   for name in ("node", "names", "locks", "mappings", "handles",
                                "request")]
        glib = run(["pkg-config", "--cflags", "--libs", "glib-2.0"]).split()
        run(["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", *sources, *glib,
             "-o", folder / "server.so"])
        self.library = ctypes.CDLL(str(folder / "server.so"))
        self.shares = Shares((Share * 2)(*(
            Share(name.encode(), os.open(folder / name, os.O_PATH),
                  name == "rw") for name in ("rw", "ro"))), 2)
        self.library.nodes_init(ctypes.byref(self.shares))
        self.library.handles_init()
        self.library.mappings_init(bytes(folder / "rw/mappings"))
        self.reply = ctypes.create_string_buffer(1 << 20)

    def ask(self, code, node, arguments):
        """Return the errno, or else the first word of the reply."""
        message = struct.pack("IIQQ16x", 0, code, 1, node) + arguments
        self.library.request_serve(message, ctypes.c_size_t(len(message)),
                                   self.reply)
        _, error, _, word = struct.unpack_from("IiQQ", self.reply)
        return error or word

    def find(self, *names):
        node = TOP
        for name in names:
            node = self.ask(LOOKUP, node, name + b"\0")
        return node


def state_of(folder):
    return {path: path.lstat().st_ctime_ns for path in folder.rglob("*")
            if not path.is_relative_to(folder / "rw")}


@pytest.fixture
def server(tmp_path):
    for name in "rw", "ro", "outside":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    (tmp_path / "rw/folder-link").symlink_to("../outside")
    (tmp_path / "rw/file-link").symlink_to("../outside/file")
    server = Server(tmp_path)
    before = state_of(tmp_path)
    yield server
    server.library.session_end()
    assert state_of(tmp_path) == before


def test_no_name_or_link_leads_out(server):
    rw, ro = server.find(b"rw"), server.find(b"ro")
    for name in b"..", b"../outside", b"/etc", b"folder-link/file":
        assert server.find(b"rw", name) == -errno.EINVAL
        assert server.ask(MKDIR, rw, bytes(8) + name + b"\0") == -errno.EINVAL
    assert server.find(b"rw", b"folder-link", b"file") == -errno.ENOTDIR
    link = server.find(b"rw", b"file-link")
    assert server.ask(OPEN, link, struct.pack("Q", os.O_RDWR)) == -errno.EACCES
    assert server.ask(CREATE, rw, struct.pack("I12x", os.O_RDWR | os.O_TRUNC)
                      + b"file-link\0") < 0
    # These are the bits for the mode, the size, the owner and the time.
    for valid in 1, 8, 2, 32:
        server.ask(SETATTR, link, struct.pack("I84x", valid))

    file = server.find(b"ro", b"file")
    assert server.ask(OPEN, file, struct.pack("Q", os.O_RDWR)) == -errno.EROFS
    assert server.ask(UNLINK, ro, b"file\0") == -errno.EROFS
    assert server.ask(LINK, rw, struct.pack("Q", file) + b"a\0") == -errno.EXDEV
    assert server.ask(RENAME, rw, struct.pack("Q", ro) + b"file\0a\0") == (
        -errno.EXDEV)


@pytest.mark.parametrize("seed", range(3))
def test_random_requests(server, seed):
    chance = random.Random(seed)
    names = [b"rw", b"ro", b"file", b"file-link", b"folder-link", b"a", b"..",
             b"../outside/file", b"", b"new"]
    sizes = {SETATTR: 88, MKDIR: 8, RENAME: 8, LINK: 8, CREATE: 16, LOOKUP: 0,
             SYMLINK: 0, UNLINK: 0}
    codes = [code for code in range(50) if code not in (INIT, DESTROY)]
    nodes = [TOP]
    succeeded = set()
    for step in range(20000):
        # Otherwise every name would soon be taken.
        names[-1] = b"new%d" % (step // 200)
        code = chance.choice(codes + [*sizes] * 10)
        some = [server.find(b"rw"), server.find(b"rw", chance.choice(names)),
                server.find(b"ro"), chance.choice(nodes)]
        some = [node for node in some if node > 0]
        words = b"".join(
            struct.pack("Q", chance.choice([0, 2, 8, 0o777, *some]))
            for _ in range(sizes.get(code, chance.randrange(64)) // 8))
        answer = server.ask(code, chance.choice(some), words + b"".join(
            name + b"\0" for name in chance.choices(names, k=2)))
        if answer >= 0:
            succeeded.add(code)
            if code == LOOKUP and answer not in nodes:
                nodes.append(answer)
    assert {*sizes, OPEN} - succeeded == set()
