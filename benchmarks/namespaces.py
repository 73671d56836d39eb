"""A small internet of network namespaces: hosts on one switch, and homes behind NAT routers. It needs root."""

import os
import secrets
import shutil
import subprocess
from typing import Self

from benchmarks.cluster import Machine

_NAT = """
table ip home {
    chain postrouting { type nat hook postrouting priority 100; oifname "wan" masquerade random; }
    chain input { type filter hook input priority 0; iifname "wan" ct state new drop; }
    chain forward { type filter hook forward priority 0; iifname "wan" ct state != established drop; }
}
"""


def why_unavailable() -> str | None:
    if os.geteuid() != 0:
        return "network namespaces need root"
    missing = [program for program in ("ip", "tc", "nft") if shutil.which(program) is None]
    return f"network namespaces need {', '.join(missing)} (iproute2 and nftables)" if missing else None


class Internet:
    """Nothing is added to the machine's own namespace, so no packet can leave these."""

    def __init__(self) -> None:
        self._tag = f"swarm-{secrets.token_hex(3)}"
        self._namespaces: list[str] = []

    def __enter__(self) -> Self:
        self._switch = self._namespace()
        _ip(self._switch, "link add switch up type bridge")
        return self

    def __exit__(self, *_: object) -> None:
        for namespace in self._namespaces:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def host(self) -> Machine:
        """A machine that every other can reach."""
        namespace, number = self._namespace(), len(self._namespaces)
        _ip(self._switch, f"link add port{number} up master switch type veth peer name wan netns {namespace}")
        _ip(namespace, f"address add 198.51.100.{number}/24 dev wan", "link set wan up")
        return Machine(f"198.51.100.{number}", ("ip", "netns", "exec", namespace))

    def shape(self, machine: Machine, bits_per_s: int) -> None:
        """Cap a host's upload, with the deep queue of a cheap home router."""
        rule = f"qdisc replace dev wan root tbf rate {bits_per_s} burst 4kb latency 2s"
        subprocess.run([*machine.prefix, "tc", *rule.split()], check=True)

    def home(self) -> Machine:
        """A machine behind a router of its own, which lets in nothing but replies."""
        router, inside = self.host().prefix, self._namespace()
        lan = f"192.168.{len(self._namespaces)}"
        _ip(router[-1], f"link add lan up type veth peer name eth netns {inside}", f"address add {lan}.1/24 dev lan")
        _ip(inside, f"address add {lan}.2/24 dev eth", "link set eth up", f"route add default via {lan}.1")
        subprocess.run([*router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)
        subprocess.run([*router, "nft", "-f", "-"], input=_NAT, text=True, check=True)
        return Machine(f"{lan}.2", ("ip", "netns", "exec", inside))

    def _namespace(self) -> str:
        name = f"{self._tag}-{len(self._namespaces)}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self._namespaces.append(name)
        _ip(name, "link set lo up")
        return name


def _ip(namespace: str, *commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", "-n", namespace, *command.split()], check=True)
