"""Hosts on one machine, each with a network, a name and mounts of its own, joined by a bridge.

The bridge lies in a namespace too, so nothing changes in the machine's own network. The hosts share the users below.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from harness import ROOT, kill_family

SUBNET = "10.77.0"
USERS = {"ann": 61001, "bob": 61002, "boss": 61003}
GROUPS = {"lab": (61500, "ann"), "operators": (61501, "boss")}


class Namespace:
    """It lasts as long as a process that waits for its input to end."""

    def __init__(self, within, directory):
        command = [*within, "unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.prefix = [
            "nsenter",
            f"--target={self.holder.pid}",
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            str(directory),
        ]

    def sh(self, line, *arguments):
        command = [*self.prefix, "sh", "-ec", line, "sh", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Host(Namespace):
    def __init__(self, network, name, number):
        super().__init__(network.switch.prefix, network.site.work)
        self.name, self.address, self.agent = name, f"{SUBNET}.{number}", None
        self._network, self._port = network, f"port{number}"
        network.switch.sh(
            "ip link add $1 master bridge0 up type veth peer name eth0 netns $2", self._port, self.holder.pid
        )
        self.sh("ip address add $1/24 dev eth0; ip link set eth0 up; ip link set lo up", self.address)

    def join(self, *options, **details):
        self.agent = self._network.site.join(self.name, *options, prefix=self.prefix, **details)
        return self

    def reboot(self):
        """Its processes and its /tmp are gone, and it has a new boot id."""
        kill_family(psutil.Process(self.agent.pid))
        for note in self.agent.home.glob("agents/*/*.json"):
            shutil.rmtree(json.loads(note.read_text())["runtime"])
        self.sh("cat /proc/sys/kernel/random/uuid > boot; mount --bind boot /proc/sys/kernel/random/boot_id")

    def cut(self):
        """Its packets vanish, and nothing tells it so."""
        self._network.switch.sh("ip link set $1 nomaster", self._port)

    def heal(self):
        self._network.switch.sh("ip link set $1 master bridge0", self._port)

    def drop(self, match):
        """Of the packets that arrive, those that an nftables expression matches."""
        chain = "add table inet test; add chain inet test arriving { type filter hook input priority 0; }"
        self.sh('nft "$1"', f"{chain}; add rule inet test arriving {match} counter drop")

    def dropped(self):
        rules = [item["rule"] for item in json.loads(self.sh("nft --json list ruleset"))["nftables"] if "rule" in item]
        return sum(part["counter"]["packets"] for rule in rules for part in rule["expr"] if "counter" in part)

    def bytes_sent(self):
        return json.loads(self.sh("ip -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]


class Network:
    def __init__(self, site):
        self.site, self.hosts = site, {}
        self.switch = Namespace([], site.work)
        self.switch.sh("ip link add bridge0 up type bridge")
        self._add_users()
        self._uncover({Path(sys.base_prefix).resolve(), ROOT})
        self.head = self.hosts["head"] = Host(self, "head", 1)  # it keeps this machine's name
        site.prefix = self.head.prefix

    def up(self, **settings):
        return self.site.up(**{"nodes": 0, "listen": self.head.address} | settings)

    def host(self, name):
        host = self.hosts[name] = Host(self, name, len(self.hosts) + 1)
        host.sh("echo $1 > /proc/sys/kernel/hostname", name)
        return host

    def join(self, count, **details):
        """Nodes n1 and on, one after the other, so that the tree is always the same."""
        return [self.host(f"n{number}").join(**details) for number in range(1, count + 1)]

    def user(self, name, host=None):
        """The site as that user has it, on the first host or on another."""
        view, uid = copy.copy(self.site), USERS[name]
        view.work = self.site.work.with_name(name)
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups", "env", "-C", str(view.work)]
        view.prefix = [*(host or self.head).prefix, *become]
        view.env = self.site.env | {"HOME": str(view.work)} | ({"SUPPLE_HOME": str(host.agent.home)} if host else {})
        return view

    def close(self):
        for each in [*self.hosts.values(), self.switch]:
            each.holder.communicate()

    def _add_users(self):
        directory = self.site.work.parent
        users = [f"{name}:x:{uid}:{uid}::{directory / name}:/bin/sh\n" for name, uid in USERS.items()]
        groups = [f"{name}:x:{uid}:\n" for name, uid in USERS.items()]
        groups += [f"{name}:x:{gid}:{member}\n" for name, (gid, member) in GROUPS.items()]
        for name, lines in (("passwd", users), ("group", groups)):
            (directory / name).write_text(Path("/etc", name).read_text() + "".join(lines))
            self.switch.sh('mount --bind "$1" /etc/$2', directory / name, name)
        for name, uid in USERS.items():
            (directory / name).mkdir(0o700)
            os.chown(directory / name, uid, uid)

    def _uncover(self, needed):
        """Python may be installed where only root can go. Such a directory is replaced by one that holds only that."""
        closed = {next((up for up in reversed(path.parents) if not up.stat().st_mode & 1), None) for path in needed}
        for directory in closed - {None}:
            stage = self.site.work.with_name("stage")
            self.switch.sh('mkdir -p "$1"; mount -t tmpfs -o mode=755 tmpfs "$1"', stage)
            for path in (path for path in needed if directory in path.parents):
                self.switch.sh('mkdir -p "$2"; mount --bind "$1" "$2"', path, stage / path.relative_to(directory))
            self.switch.sh('mount --move "$1" "$2"', stage, directory)
